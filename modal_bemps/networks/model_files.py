"""The files of a Hugging Face model: which are needed, where they are, and their digest."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

DEFAULT_TEXT_MODEL = "distilbert/distilbert-base-uncased"
DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SECOND_SENTENCE_MODEL = "intfloat/e5-small-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CASED_TEXT_MODEL = "distilbert/distilbert-base-cased"
MULTILINGUAL_CASED_MODEL = "google-bert/bert-base-multilingual-cased"
DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"

WRAP_IT = "Wrap sentence-transformers' own model in a FunctionTransformer instead."

_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_SETTINGS = ("config.json", "tokenizer_config.json", "*_tokens*.json", "merges.txt", "bpe.codes")
_IMAGE_SETTINGS = {"image_size", "num_channels", "vision_config", "pretrained_cfg"}


class Modality(NamedTuple):
    """What a model reads, and what prepares that for it."""

    name: str
    preprocessor: str
    files: tuple[str, ...]


TEXT = Modality("text", "tokenizer", ("tokenizer.json", "vocab.*", "*.model"))
IMAGES = Modality(
    "images", "image processor", ("preprocessor_config.json", "processor_config.json")
)


def check_model(model: str | os.PathLike[str], modality: Modality = TEXT) -> None:
    """Raise unless this folder or hub name is such an encoder. Only its config is downloaded."""
    name = os.fspath(model)
    local = Path(model).expanduser()
    if local.is_dir():
        check_complete(name, local, modality)
        folder: Path | None = local
    else:
        folder = cached_folder(name) or _download_config(name)
    if folder:
        config = read_config(folder)
        check_config(name, config, modality)
        check_no_own_code(name, config)


def read_config(folder: Path) -> dict[str, Any]:
    """Read the configuration without importing transformers, which takes seconds."""
    return dict(json.loads((folder / "config.json").read_bytes()))


def check_config(name: str, config: dict[str, Any], modality: Modality) -> None:
    """Refuse a model that is no encoder for this kind of row."""
    if config.get("model_type") in ("t5", "mt5", "umt5", "longt5"):
        raise ValueError(
            f"model={name!r} is a T5 encoder-decoder, and its encoder can't be used alone here. "
            f"{WRAP_IT}"
        )
    if config.get("is_encoder_decoder"):
        raise ValueError(
            f"model={name!r} is an encoder-decoder ({config.get('model_type')}). Pass a plain "
            f"encoder for {modality.name}."
        )
    if modality == TEXT and "vocab_size" not in config and _IMAGE_SETTINGS & config.keys():
        raise OSError(f"model={name!r} is a model for images, not for text.")


def check_no_own_code(name: str, config: dict[str, Any]) -> None:
    """Refuse a model with code of its own. It would load as a stock one, with other outputs."""
    if {"AutoModel", "AutoConfig"} & set(config.get("auto_map") or ()):
        raise ValueError(f"model={name!r} needs code of its own, which is never run. {WRAP_IT}")


def check_not_static(name: str, folder: Path | None = None) -> None:
    """Refuse a table of word vectors. With no folder, the hub is asked."""
    modules = b""
    with suppress(Exception):  # Most models have no such file, and other faults are reported later.
        if folder is None:
            from huggingface_hub import hf_hub_download

            folder = Path(hf_hub_download(name, "modules.json")).parent
        modules = (folder / "modules.json").read_bytes()
    if b"StaticEmbedding" in modules or b"WordEmbeddings" in modules:
        raise ValueError(f"model={name!r} has static embeddings and no transformer. {WRAP_IT}")


def check_complete(name: str, folder: Path, modality: Modality) -> None:
    """Refuse a folder that lacks part of a model."""
    check_not_static(name, folder)
    part = missing_part(folder, modality)
    if part:
        raise OSError(
            f"model={name!r} has no {part} in {folder}. Write both a model for {modality.name} "
            f"and its {modality.preprocessor} there with save_pretrained."
        )


def missing_part(folder: Path, modality: Modality) -> str | None:
    """Name the first part of a model that the folder lacks, as after an interrupted download."""
    needed = {
        "config.json": ("config.json",),
        "weights": _WEIGHTS,
        modality.preprocessor: modality.files,
    }
    for part, patterns in needed.items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            return part
    weights = _weight_files(folder)
    indexes = [file for file in weights if file.name.endswith(".index.json")]
    for index in indexes:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        for shard in sorted(set(weight_map.values())):
            if not (folder / shard).is_file():
                return str(shard)
    return None


def cached_folder(name: str) -> Path | None:
    """Return the folder of a hub model whose download has at least begun."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # Not a valid hub name.
        return None
    return Path(config).parent if isinstance(config, str) else None


def model_files(folder: Path) -> list[Path]:
    """List what transformers reads. Other files may come and go."""
    # Only the first of the image processor's files counts, as in the digests that users store.
    processor = [file for name in IMAGES.files for file in folder.glob(name)][:1]
    others = [file for pattern in TEXT.files + _SETTINGS for file in folder.glob(pattern)]
    # File managers leave hidden files beside the real ones.
    files = {f for f in _weight_files(folder) + processor + others if not f.name.startswith(".")}
    return sorted(files, key=lambda file: file.name)


def revision_of(folder: Path) -> str:
    """Digest a model's files. Saved committees record this, so the method must not change."""
    stats = {file: file.stat() for file in model_files(folder)}
    stamped_files = tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items())
    return _digest(stamped_files)


def _weight_files(folder: Path) -> list[Path]:
    return list(folder.glob(_WEIGHTS[0])) or list(folder.glob(_WEIGHTS[1]))


@lru_cache
def _digest(stamped_files: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for file, _size, _time in stamped_files:
        with file.open("rb") as stream:
            digest.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:24]


def _download_config(name: str) -> Path | None:
    """Return the config's folder, or None if the hub can't be reached."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json")).parent
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        # The client reports the hub's refusal and a broken connection with the same class.
        response = getattr(error.__cause__, "response", None)
        is_refused = getattr(response, "status_code", 0) == 403
        if isinstance(error, errors.LocalEntryNotFoundError) and not is_refused:
            logger.warning("The Hugging Face hub can't be reached, so %r was not checked.", name)
            return None
        check_not_static(name)
        raise OSError(
            f"model={name!r} is neither a folder nor a model that the Hugging Face hub offers. "
            "Check the spelling, and for a private model run `hf auth login`."
        ) from error
