"""A saved committee's folder of JSON and safetensors.

    committee.json             the format version, the parameters, and the names of the others
    members-DIGEST.safetensors the fitted numbers
    model-DIGEST/              each pretrained model, with its tokenizer or image processor

A save writes under new names and replaces committee.json last, so the folder always holds one
whole committee. The digests find damage at loading.
"""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from modal_bemps.networks.model_files import Modality, revision_of
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.runtime.files import sync
from modal_bemps.runtime.seeds import Seed, peek_seed

Manifest: TypeAlias = dict[str, Any]

_MANIFEST = "committee.json"
_OUR_NAMES = re.compile(r"members-[0-9a-f]{32}\.safetensors|(model|partial)-[0-9a-f]{24,32}")
_DAMAGE = (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError)


class Savable(Protocol):
    """A model that is saved in such a folder."""

    saved_as: ClassVar[str]
    """The kind that its manifest names. A user's subclass inherits it."""


def write(
    committee: Savable, folder: Path, version: int, content: Manifest, tensors: dict[str, Tensor]
) -> None:
    """Write the folder. A ``Pretrained`` anywhere in ``content`` becomes the name of its copy."""
    scratch = folder / f"partial-{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    manifest = {"format_version": version, "kind": committee.saved_as} | content
    try:
        names = _write_files(folder, scratch, manifest, tensors)
        for file in filter(Path.is_file, scratch.rglob("*")):
            sync(file)
        for name in (*names, _MANIFEST):
            if (scratch / name).exists():
                (scratch / name).replace(folder / name)
    except SafetensorError as error:
        raise OSError(f"Could not save the committee in {folder}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _remove_earlier_saves(folder, keep=names)


def read(
    committee: Savable,
    folder: Path,
    latest_version: int,
    restore: Callable[[Manifest, dict[str, Tensor]], None],
) -> None:
    """Call ``restore`` with the folder's manifest and tensors, and explain what goes wrong."""
    if not (folder / _MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} holds no saved committee: it has no {_MANIFEST}.")
    with _explaining_damage(folder):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        version = manifest["format_version"]
        kind = manifest["kind"]
    if kind != committee.saved_as:
        raise ValueError(
            f"The committee in {folder} is of the class {kind!r}, not a "
            f"{committee.saved_as}. Call that class's load."
        )
    if version not in range(1, latest_version + 1):
        raise ValueError(
            f"The committee in {folder} has format version {version!r}, and this modal_bemps reads "
            f"up to version {latest_version}. Upgrade modal_bemps."
        )
    with _explaining_damage(folder):
        members = _checked_path(folder, manifest["members"], _members_name)
        restore(manifest, load_file(members))


def read_model(folder: Path, copy: str, name: str, modality: Modality) -> Pretrained:
    """Return the folder's ``copy`` of a pretrained model, under the model's own ``name``."""
    model = Pretrained.find(_checked_path(folder, copy, _model_name), modality)
    return replace(model, name=name)


def plain_seed(random_state: Seed) -> int | None:
    """Return a ``random_state`` that JSON can hold."""
    if random_state is None:
        return None
    return int(random_state) if isinstance(random_state, Integral) else peek_seed(random_state)


def _write_files(
    folder: Path, scratch: Path, manifest: Manifest, tensors: dict[str, Tensor]
) -> list[str]:
    """Write into ``scratch`` what ``folder`` lacks, and return the names that the manifest uses."""
    save_file(tensors, scratch / "members")
    members = _members_name(scratch / "members")
    (scratch / "members").rename(scratch / members)
    names = [members]

    def to_json(value: Pretrained | np.ndarray | np.generic) -> Any:
        if not isinstance(value, Pretrained):
            return value.tolist()
        name = _write_model(value, folder, scratch)
        names.append(name)
        return name

    text = json.dumps(manifest | {"members": members}, indent=1, default=to_json)
    (scratch / _MANIFEST).write_text(text)
    return names


def _write_model(model: Pretrained, folder: Path, scratch: Path) -> str:
    """Copy the pretrained model, unless an earlier save has, and return the copy's name."""

    def is_written(name: str) -> bool:
        copies = filter(Path.is_dir, (folder / name, scratch / name))
        return any(_model_name(copy) == name for copy in copies)

    name = f"model-{model.revision}"
    if is_written(name):
        return name
    draft = scratch / uuid.uuid4().hex
    draft.mkdir()
    model.copy_to(draft)
    name = _model_name(draft)  # Pickled weights became safetensors, which changes the digest.
    if not is_written(name):
        shutil.rmtree(folder / name, ignore_errors=True)  # Damaged, if it is there.
        draft.rename(scratch / name)
    return name


def _remove_earlier_saves(folder: Path, keep: list[str]) -> None:
    for path in folder.iterdir():
        if path.name in keep or not _OUR_NAMES.fullmatch(path.name):
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def _explaining_damage(folder: Path) -> Iterator[None]:
    """Turn whatever a damaged folder makes the block raise into one plain error."""
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"The committee in {folder} is damaged or incomplete: {type(error).__name__}: {error}"
        ) from error


def _checked_path(folder: Path, name: str, name_by_content: Callable[[Path], str]) -> Path:
    """Return ``folder / name``, if its content still has the digest that is in its name."""
    if not (_OUR_NAMES.fullmatch(name) and (folder / name).exists()):
        raise FileNotFoundError(f"there is no {name} in it")
    if name != name_by_content(folder / name):
        raise ValueError(f"{name} has changed since it was saved")
    return folder / name


def _model_name(copy: Path) -> str:
    return f"model-{revision_of(copy)}"


def _members_name(file: Path) -> str:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return f"members-{digest[:32]}.safetensors"
