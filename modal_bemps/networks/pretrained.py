"""Downloading and loading Hugging Face models. No model's own code is ever run."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from modal_bemps.networks.model_files import (
    TEXT,
    Modality,
    cached_folder,
    check_complete,
    check_config,
    check_not_static,
    missing_part,
    model_files,
    read_config,
    revision_of,
)
from modal_bemps.runtime.seeds import torch_seed

# By default transformers fetches GPU kernels from the hub, which is remote code too.
_NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}


@dataclass(frozen=True)
class Pretrained:
    """One revision of a model. It holds no weights, so it is cheap to copy and to pickle."""

    name: str
    modality: Modality
    folder: Path
    revision: str
    """A digest of the model's files: the same for a hub model and for any copy of it."""

    @classmethod
    def find(cls, model: str | os.PathLike[str], modality: Modality = TEXT) -> "Pretrained":
        """Locate a folder or a hub name, downloading only what has never been downloaded."""
        if not isinstance(model, str | os.PathLike):
            raise TypeError(
                f"model must be a Hugging Face name or a folder, got {type(model).__name__}. Write "
                f"a loaded model and its {modality.preprocessor} there with save_pretrained."
            )
        name = os.fspath(model)
        folder = Path(name).expanduser().absolute()
        if not folder.is_dir():
            folder = _downloaded(name, modality) or _download(name, modality)
        check_complete(name, folder, modality)
        check_config(name, read_config(folder), modality)
        return cls(name, modality, folder, revision_of(folder))

    def config(self) -> dict[str, Any]:
        """Return the contents of config.json."""
        return read_config(self.checked_folder())

    def preprocessor(self) -> Any:
        """Return the tokenizer or the image processor, loaded once per process."""
        return _preprocessor(self)

    def encoder(self, device: torch.device) -> Any:
        """Return the encoder, loaded once per process. Copy any part before training it."""
        return _weights(self, "AutoModel", device)

    def masked_language_model(self, device: torch.device) -> Any:
        """Return the model with its pretrained vocabulary head, loaded once per process."""
        return _weights(self, "AutoModelForMaskedLM", device)

    def token_classifier(self, device: torch.device) -> Any:
        """Return the model with its trained head for tags, loaded once per process."""
        return _weights(self, "AutoModelForTokenClassification", device)

    def tags(self) -> list[str]:
        """Return the tags that a token-classification model gives. Other models have none."""
        config = self.config()
        architectures = config.get("architectures") or []
        if not any(name.endswith("ForTokenClassification") for name in architectures):
            return []
        names = config.get("id2label", {})
        return [names[number] for number in sorted(names, key=int)]

    def copy_to(self, target: Path) -> None:
        """Fill an empty folder with this model, its weights as safetensors."""
        files = model_files(self.checked_folder())
        pickled = [file for file in files if ".bin" in file.suffixes]
        for file in set(files) - set(pickled):
            shutil.copyfile(file, target / file.name)
        if pickled:
            load = self.token_classifier if self.tags() else self.encoder
            with _quiet():
                load(torch.device("cpu")).save_pretrained(target)

    def checked_folder(self) -> Path:
        """Return the model's folder, unless its files have changed."""
        folder = self.folder
        if not folder.is_dir():  # As after a pickle has travelled to another machine.
            folder = self.find(self.name, self.modality).folder
        if revision_of(folder) != self.revision:
            raise OSError(f"model={self.name!r} has changed since the fit. Fit again.")
        return folder


def _downloaded(name: str, modality: Modality) -> Path | None:
    """Return the folder of a hub model whose download is complete."""
    folder = cached_folder(name)
    return folder if folder and not missing_part(folder, modality) else None


def _download(name: str, modality: Modality) -> Path:
    from transformers import AutoModel

    try:
        with _quiet(bars=True), torch_seed(0):
            _load_preprocessor(name, modality)
            AutoModel.from_pretrained(name, **_NO_REMOTE_CODE)
        folder = _downloaded(name, modality)
        if folder:
            return folder
        raise OSError(f"its weights or its {modality.preprocessor} are missing")
    except ImportError:
        raise
    except Exception as error:  # The hub client's network errors share no narrower base.
        folder = cached_folder(name)
        if folder:
            check_not_static(name)
            check_config(name, read_config(folder), modality)
        raise OSError(
            f"model={name!r} is not a folder and could not be downloaded from the Hugging Face "
            f"hub as a model for {modality.name}. Check the spelling and the network; offline, "
            f"pass a folder written by save_pretrained. The cause: {error}"
        ) from error


@lru_cache(maxsize=4)
def _preprocessor(model: Pretrained) -> Any:
    with _quiet():
        return _load_preprocessor(model.checked_folder(), model.modality)


def _load_preprocessor(source: str | Path, modality: Modality) -> Any:
    from transformers import AutoImageProcessor, AutoTokenizer

    if modality != TEXT:
        # Always Pillow's resizing: installing torchvision must not change the features.
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, backend="pil")
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (ValueError, ImportError) as error:
        # transformers goes on to try the file as tiktoken's, and reports only that failure.
        folder = source if isinstance(source, Path) else cached_folder(source)
        if folder and any(folder.glob("*.model")) and not find_spec("sentencepiece"):
            raise ImportError(
                f"The tokenizer of {source} needs SentencePiece. Run "
                "`pip install sentencepiece protobuf`."
            ) from error
        raise


@lru_cache(maxsize=3)
def _weights(model: Pretrained, kind: str, device: torch.device) -> Any:
    import transformers

    with _quiet(), torch_seed(0), torch.inference_mode(False):
        try:
            network, report = getattr(transformers, kind).from_pretrained(
                model.checked_folder(),
                dtype=torch.float32,
                output_loading_info=True,
                **_NO_REMOTE_CODE,
            )
        except Exception as error:  # safetensors, torch and transformers each have their own.
            raise OSError(f"model={model.name!r} does not load as an {kind}: {error}") from error
        # transformers fills missing weights at random. Only the pooler, unused here, may be.
        missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
        if missing:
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
