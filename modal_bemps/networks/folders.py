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
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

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


def write(
    committee: Any, folder: Path, version: int, content: Manifest, tensors: dict[str, Tensor]
) -> None:
    """Write the folder. A ``Pretrained`` anywhere in ``content`` becomes the name of its copy."""
    scratch = folder / f"partial-{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    names: list[str] = []

    def plain(value: Pretrained | np.ndarray | np.generic) -> Any:
        if not isinstance(value, Pretrained):
            return value.tolist()
        names.append(_write_model(value, folder, scratch))
        return names[-1]

    try:
        save_file(tensors, scratch / "members")
        names.append(members := _members_name(scratch / "members"))
        (scratch / "members").rename(scratch / members)
        manifest = {"format_version": version, "kind": _kind(committee), "members": members}
        (scratch / _MANIFEST).write_text(json.dumps(manifest | content, indent=1, default=plain))
        for file in filter(Path.is_file, scratch.rglob("*")):
            sync(file)
        for name in (*names, _MANIFEST):
            if (scratch / name).exists():
                (scratch / name).replace(folder / name)
    except SafetensorError as error:
        raise OSError(f"Could not save the committee in {folder}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    for old in folder.iterdir():
        if _OUR_NAMES.fullmatch(old.name) and old.name not in names:
            shutil.rmtree(old) if old.is_dir() else old.unlink()


def read(
    committee: Any,
    folder: Path,
    latest_version: int,
    restore: Callable[[Manifest, dict[str, Tensor]], None],
) -> None:
    """Call ``restore`` with the folder's manifest and tensors, and explain what goes wrong."""
    if not (folder / _MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} holds no saved committee: it has no {_MANIFEST}.")
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        version, kind = manifest["format_version"], manifest.get("kind", "TextCommittee")
        if version in range(1, latest_version + 1) and kind == _kind(committee):
            restore(manifest, load_file(_unchanged(folder, manifest["members"], _members_name)))
            return
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The committee in {folder} is damaged or incomplete: {type(error).__name__}: {error}"
        ) from error
    if kind != _kind(committee):
        raise ValueError(
            f"The committee in {folder} is of the class {kind!r}, not a {_kind(committee)}. "
            "Call that class's load."
        )
    raise ValueError(
        f"The committee in {folder} has format version {version!r}, and this modal_bemps reads "
        f"up to version {latest_version}. Upgrade modal_bemps."
    )


def read_model(folder: Path, copy: str, name: str, modality: Modality) -> Pretrained:
    """Return the folder's ``copy`` of a pretrained model, under the model's own ``name``."""
    return replace(Pretrained.find(_unchanged(folder, copy, _model_name), modality), name=name)


def plain_seed(random_state: Seed) -> int | None:
    """Return a ``random_state`` that JSON can hold."""
    if random_state is None:
        return None
    return int(random_state) if isinstance(random_state, Integral) else peek_seed(random_state)


def _write_model(model: Pretrained, folder: Path, scratch: Path) -> str:
    """Copy the pretrained model, unless an earlier save has, and return the copy's name."""

    def is_written(name: str) -> bool:
        copies = filter(Path.is_dir, (folder / name, scratch / name))
        return any(_model_name(copy) == name for copy in copies)

    if is_written(name := f"model-{model.revision}"):
        return name
    draft = scratch / uuid.uuid4().hex
    draft.mkdir()
    model.copy_to(draft)  # Pickled weights become safetensors, which changes the digest.
    if not is_written(name := _model_name(draft)):
        shutil.rmtree(folder / name, ignore_errors=True)  # Damaged, if it is there.
        draft.rename(scratch / name)
    return name


def _unchanged(folder: Path, name: str, name_by_content: Callable[[Path], str]) -> Path:
    if not (_OUR_NAMES.fullmatch(name) and (folder / name).exists()):
        raise FileNotFoundError(f"there is no {name} in it")
    if name != name_by_content(folder / name):
        raise ValueError(f"{name} has changed since it was saved")
    return folder / name


def _model_name(copy: Path) -> str:
    return f"model-{revision_of(copy)}"


def _members_name(file: Path) -> str:
    with file.open("rb") as stream:
        return f"members-{hashlib.file_digest(stream, 'sha256').hexdigest()[:32]}.safetensors"


def _kind(committee: Any) -> str:
    """Return the name of our class that this committee is, or is derived from."""
    ours = (kind for kind in type(committee).__mro__ if kind.__module__.startswith("modal_bemps."))
    return next(ours).__name__
