"""Reading images, before any model sees them."""

import io
import os
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

from modal_bemps.rows import images

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def read(row):
    return np.asarray(images.load(*images.check_images([row])))


def saved(image, file, **options):
    image.save(file, **options)
    return file


@pytest.mark.parametrize(
    "row",
    [
        RGB,
        RGB.tolist(),
        RGB / 255,
        RGB.astype(np.uint16) * 257,
        RGB.transpose(2, 0, 1),
        torch.tensor(RGB).permute(2, 0, 1) / 255,
        Image.fromarray(RGB),
        Image.fromarray(RGB).convert("RGBA"),
        Image.fromarray(RGB).convert("CMYK"),
    ],
    ids=lambda row: type(row).__name__,
)
def test_every_form_of_a_colour_image_is_the_same_image(row):
    np.testing.assert_array_equal(read(row), RGB)
    assert images.digest(*images.check_images([row])) == images.digest(RGB)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (Image.fromarray(GREY), "grey.png"),
        (Image.fromarray(GREY).convert("LA"), "alpha.png"),
        (Image.fromarray(GREY).convert("P"), "palette.gif"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "deep.png"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "deep.pgm"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "float.tiff"),
        (Image.fromarray(GREY).convert("CMYK"), "print.tiff"),
        (Image.fromarray(GREY), "naïve 图.bmp"),
    ],
)
def test_grey_files_keep_their_shades(image, name, tmp_path):
    file = saved(image, tmp_path / name)
    for row in (file, str(file), GREY, GREY[..., None]):
        np.testing.assert_array_equal(read(row), np.dstack([GREY] * 3))


def test_what_is_transparent_is_white(tmp_path):
    ink = np.zeros((2, 2, 4), dtype=np.uint8)
    ink[0, :, 3] = 255
    palette = saved(Image.fromarray(ink).quantize(2), tmp_path / "ink.png")
    for row in (ink[:, [0, 1] * 3], palette):
        assert read(row)[:, 0].tolist() == [[0] * 3, [255] * 3]


def test_exif_rotation_is_applied_and_the_users_image_is_not_touched(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(Image.fromarray(np.rot90(RGB)), tmp_path / "phone.png", exif=exif)
    with Image.open(file) as image:
        for row in (file, image, image):
            np.testing.assert_array_equal(read(row), RGB)
        assert image.size == (6, 8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.jpg"])
def test_every_orientation_is_pillows(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(file := saved(Image.fromarray(RGB), tmp_path / name, exif=exif)) as image:
        np.testing.assert_array_equal(read(file), ImageOps.exif_transpose(image))


def test_odd_exif_names_and_dark_shades_are_no_obstacle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("~$odd.png", exif=b"Exif\0\0junk")
    np.testing.assert_array_equal(read("~$odd.png"), RGB)
    dark = saved(Image.fromarray(np.full((2, 2), 250, np.uint16)), tmp_path / "dark.pgm")
    assert read(dark).max() == 16  # Of 12 bits.


def png_claiming(width, height):
    stream = io.BytesIO()
    Image.new("L", (1, 1)).save(stream, "PNG")
    content = stream.getvalue()
    header = content[12:16] + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.unlink(), "does not exist"),
        (lambda file: file.unlink() or file.mkdir(), "folder"),
        (lambda file: file.write_bytes(b""), "damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:100]), "truncated"),
        (lambda file: Image.fromarray(RGB).save(file, "EPS"), "none of the formats"),
        (lambda file: file.write_bytes(png_claiming(12_000, 12_000)), "12,000 x 12,000"),
        (lambda file: file.write_bytes(png_claiming(10**5, 10**5)), "pixels"),
        (lambda file: file.write_bytes(png_claiming(1, 10**5)), "Crop it"),
        (lambda file: os.truncate(file, 2 * 10**9), "2,000,000,000 bytes"),
    ],
)
def test_a_bad_file_is_named(spoil, cause, tmp_path):
    spoil(saved(Image.fromarray(RGB), tmp_path / "cat.png"))
    with pytest.raises((OSError, ValueError), match=rf"cat\.png.*{cause}"):
        read(tmp_path / "cat.png")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([RGB, None], "position 1"),
        (["a.png", float("nan")], "position 1"),
        ([RGB, RGB.astype(float)], "position 1.*between 0 and 1"),
        ([GREY - 300 * np.ones(1, int)], "between 0 and 255"),
        ([np.full((5, 5), 40_000, np.uint32)], "between 0 and 255"),
        ([np.full((5, 5), np.nan)], "nan"),
        ([np.ones((5, 5, 5))], "channels"),
        ([RGB[:0]], "0 pixels"),
        (np.ones((10, 64)), "Reshape"),
        (RGB, "single image"),
        (pd.DataFrame({"file": ["a.png"], "label": [1]}), "column alone"),
        ("photos", "one path or image"),
        (Image.fromarray(RGB), "one path or image"),
    ],
)
def test_rows_must_be_images(rows, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        images.check_images(rows)


@pytest.mark.parametrize("settled", [False, True])
def test_a_file_that_changed_has_another_digest(tmp_path, monkeypatch, settled):
    file = saved(Image.fromarray(RGB), tmp_path / "a.bmp")
    if settled:
        monkeypatch.setattr(images, "_CLOCK_TICK_NS", -(10**12))
    before, about = images.digest(file), file.stat()
    while True:  # The same size and modification time, as a copy that keeps times would leave.
        Image.fromarray(RGB[::-1]).save(file)
        os.utime(file, ns=(about.st_atime_ns, about.st_mtime_ns))
        if not settled or file.stat().st_ctime_ns != about.st_ctime_ns:
            break
    assert images.digest(file) != before
