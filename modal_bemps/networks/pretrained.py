"""Finding, identifying and loading Hugging Face models. No model's own code is ever run."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from modal_bemps.runtime.seeds import torch_seed

DEFAULT_TEXT_MODEL = "distilbert/distilbert-base-uncased"
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_SETTINGS = ("config.json", "tokenizer_config.json", "*_tokens*.json", "merges.txt", "bpe.codes")


class Medium(NamedTuple):
    """What a model reads, and what prepares that for it."""

    name: str
    reader: str
    files: tuple[str, ...]


TEXT = Medium("text", "tokenizer", ("tokenizer.json", "vocab.*", "*.model"))
IMAGES = Medium("images", "image processor", ("preprocessor_config.json",))


@dataclass(frozen=True)
class Pretrained:
    """One revision of a model. It holds no weights, so it is cheap to copy and to pickle."""

    name: str
    medium: Medium
    folder: Path
    revision: str
    """A digest of the model's files: the same for a hub model and for any copy of it."""

    @classmethod
    def find(cls, model: str | os.PathLike[str], medium: Medium = TEXT) -> "Pretrained":
        """Locate a folder or a hub name, downloading only what has never been downloaded."""
        if not isinstance(model, str | os.PathLike):
            raise TypeError(
                f"model must be a Hugging Face name or a folder, got {type(model).__name__}. "
                f"Write a loaded model and its {medium.reader} to a folder with save_pretrained."
            )
        name = os.fspath(model)
        folder = Path(name).expanduser().absolute()
        if not folder.is_dir():
            folder = _downloaded(name, medium) or _download(name, medium)
        if lacking := _lacks(folder, medium):
            raise OSError(
                f"model={name!r} has no {lacking} in {folder}. Write both the model and its "
                f"{medium.reader} there with save_pretrained."
            )
        return cls(name, medium, folder, revision_of(folder))

    def config(self) -> dict[str, Any]:
        """Read the configuration without importing transformers, which takes seconds."""
        return dict(json.loads((self._checked_folder() / "config.json").read_bytes()))

    def reader(self) -> Any:
        """Return the tokenizer or the image processor, loaded once per process."""
        return _reader(self)

    def encoder(self, device: torch.device) -> Any:
        """Return the encoder, loaded once per process. Copy any part before training it."""
        return _weights(self, "AutoModel", device)

    def masked_language_model(self, device: torch.device) -> Any:
        """Return the model with its pretrained vocabulary head, loaded once per process."""
        return _weights(self, "AutoModelForMaskedLM", device)

    def copy_to(self, target: Path) -> None:
        """Fill an empty folder with this model, its weights as safetensors."""
        files = _files(self._checked_folder())
        pickled = [file for file in files if ".bin" in file.suffixes]
        for file in set(files) - set(pickled):
            shutil.copyfile(file, target / file.name)
        if pickled:
            with _quiet():
                self.encoder(torch.device("cpu")).save_pretrained(target)

    def _checked_folder(self) -> Path:
        # The folder is gone after a pickle has travelled to another machine.
        folder = self.folder if self.folder.is_dir() else self.find(self.name, self.medium).folder
        if revision_of(folder) != self.revision:
            raise OSError(f"model={self.name!r} has changed since the fit. Fit again.")
        return folder


def _lacks(folder: Path, medium: Medium) -> str | None:
    needed = {"config.json": ("config.json",), "weights": _WEIGHTS, medium.reader: medium.files}
    for part, patterns in needed.items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            return part
    return None


def _downloaded(name: str, medium: Medium) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # Not a valid hub name.
        return None
    if isinstance(config, str) and not _lacks(Path(config).parent, medium):
        return Path(config).parent
    return None


def _download(name: str, medium: Medium) -> Path:
    from transformers import AutoModel

    try:
        with _quiet(bars=True), torch_seed(0):
            _load_reader(name, medium)
            AutoModel.from_pretrained(name, trust_remote_code=False)
        if folder := _downloaded(name, medium):
            return folder
        raise OSError(f"its weights or its {medium.reader} are missing")
    except Exception as error:  # The hub client's network errors share no narrower base.
        raise OSError(
            f"model={name!r} is not a folder and could not be downloaded from the Hugging Face "
            f"hub as a model for {medium.name}. Check the spelling and the network; offline, pass "
            f"a folder written by save_pretrained. The cause: {error}"
        ) from error


def _files(folder: Path) -> list[Path]:
    """List what transformers reads. Other files may come and go."""
    weights = list(folder.glob(_WEIGHTS[0])) or list(folder.glob(_WEIGHTS[1]))
    patterns = TEXT.files + IMAGES.files + _SETTINGS
    others = [file for pattern in patterns for file in folder.glob(pattern)]
    # File managers leave hidden files beside the real ones.
    files = {file for file in weights + others if not file.name.startswith(".")}
    return sorted(files, key=lambda file: file.name)


def revision_of(folder: Path) -> str:
    """Digest a model's files. Saved committees record this, so the method must not change."""
    stats = {file: file.stat() for file in _files(folder)}
    return _digest(tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()))


@lru_cache
def _digest(stamped_files: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for file, _size, _time in stamped_files:
        with file.open("rb") as stream:
            digest.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:24]


@lru_cache(maxsize=4)
def _reader(model: Pretrained) -> Any:
    with _quiet():
        return _load_reader(model._checked_folder(), model.medium)


def _load_reader(source: str | Path, medium: Medium) -> Any:
    from transformers import AutoImageProcessor, AutoTokenizer

    if medium == TEXT:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Always Pillow's resizing: installing torchvision must not change the features.
    return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, backend="pil")


@lru_cache(maxsize=3)
def _weights(model: Pretrained, kind: str, device: torch.device) -> Any:
    import transformers

    with _quiet(), torch_seed(0), torch.inference_mode(False):
        try:
            network, report = getattr(transformers, kind).from_pretrained(
                model._checked_folder(),
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # safetensors, torch and transformers each have their own.
            raise OSError(f"model={model.name!r} does not load as an {kind}: {error}") from error
        # transformers fills missing weights at random. Only the pooler, unused here, may be.
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise OSError(
                f"model={model.name!r} lacks pretrained weights that an {kind} needs, such as "
                f"{missing[0]}."
            )
        return network.to(device).eval().requires_grad_(False)


@contextmanager
def _quiet(*, bars: bool = False) -> Iterator[None]:
    """Hide transformers' report on unused weights, which is expected here."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hide_bars = not bars and logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()
