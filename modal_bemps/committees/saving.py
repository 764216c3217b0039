"""A neural committee as a folder of JSON and safetensors.

    committee.json             the format version, the parameters, and the names of the other two
    members-DIGEST.safetensors the trained weights, named "MEMBER.PARAMETER", and the pixels of
                               validation images that are not files, named "validation.POSITION"
    model-DIGEST/              the pretrained model, and its tokenizer or image processor

A save writes under new names and replaces committee.json last, so the folder always holds one
whole committee. The digests find damage at loading.
"""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.inputs import images
from modal_bemps.inputs.labels import check_labels
from modal_bemps.networks.backbones.base import Backbone
from modal_bemps.networks.model_files import revision_of
from modal_bemps.networks.modes import choose_mode
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.training import new_net
from modal_bemps.runtime.files import sync
from modal_bemps.runtime.seeds import peek_seed, torch_seed

FORMAT_VERSION = 1

_MANIFEST = "committee.json"
_OUR_NAMES = re.compile(r"members-[0-9a-f]{32}\.safetensors|(model|partial)-[0-9a-f]{24,32}")
_NOT_SAVED = ("device", "cache_dir", "n_jobs")


def save(committee: Any, folder: Path) -> None:
    """Write a fitted committee into ``folder``."""
    encoder: Backbone = committee._mode.encoder
    weights = {
        f"{index}.{name}": weight.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for index, net in enumerate(committee.members_)
        for name, weight in net.module_.state_dict().items()
    }
    manifest = {
        "format_version": FORMAT_VERSION,
        "kind": _kind(committee),
        "parameters": _parameters(committee, weights),
        "classes": committee.classes_.tolist(),
        "seen": committee._seen.tolist(),
        "mask_seeds": committee._mask_seeds,
        "trainable_layers": committee._mode.layers,
        **{name: getattr(encoder, name) for name in committee._encoder_options},
    }
    scratch = folder / f"partial-{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    try:
        manifest["model"] = _write_model(encoder.model, folder, scratch)
        save_file(weights, scratch / "members")
        manifest["members"] = _members_name(scratch / "members")
        (scratch / "members").rename(scratch / manifest["members"])
        (scratch / _MANIFEST).write_text(json.dumps(manifest, indent=1, default=_plain))
        for file in filter(Path.is_file, scratch.rglob("*")):
            sync(file)
        for name in (manifest["model"], manifest["members"], _MANIFEST):
            if (scratch / name).exists():
                (scratch / name).replace(folder / name)
    except SafetensorError as error:
        raise OSError(f"Could not save the committee in {folder}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    for old in folder.iterdir():
        if _OUR_NAMES.fullmatch(old.name) and old.name not in manifest.values():
            shutil.rmtree(old) if old.is_dir() else old.unlink()


def _write_model(model: Pretrained, folder: Path, scratch: Path) -> str:
    """Copy the pretrained model, unless an earlier save has, and return the copy's name."""
    name = f"model-{model.revision}"
    if (folder / name).is_dir() and revision_of(folder / name) == model.revision:
        return name
    (scratch / "model").mkdir()
    model.copy_to(scratch / "model")
    name = f"model-{revision_of(scratch / 'model')}"
    if (folder / name).is_dir():
        if name == f"model-{revision_of(folder / name)}":
            return name
        shutil.rmtree(folder / name)  # Damaged.
    (scratch / "model").rename(scratch / name)
    return name


def _members_name(file: Path) -> str:
    with file.open("rb") as stream:
        return f"members-{hashlib.file_digest(stream, 'sha256').hexdigest()[:32]}.safetensors"


def restore(committee: Any, folder: Path, device: torch.device) -> None:
    """Give a new committee the parameters and the fitted state that ``folder`` holds."""
    if not (folder / _MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} holds no saved committee: it has no {_MANIFEST}.")
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        version, kind = manifest["format_version"], manifest.get("kind", "TextCommittee")
        if version == FORMAT_VERSION and kind == _kind(committee):
            _restore(committee, folder, manifest, device)
            return
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The committee in {folder} is damaged or incomplete: {type(error).__name__}: {error}"
        ) from error
    if version == FORMAT_VERSION:
        raise ValueError(
            f"The committee in {folder} is of the class {kind!r}, not a {_kind(committee)}. "
            "Call that class's load."
        )
    raise ValueError(
        f"The committee in {folder} has format version {version!r}, and this modal_bemps reads "
        f"version {FORMAT_VERSION}. Upgrade modal_bemps."
    )


def _restore(committee: Any, folder: Path, manifest: dict[str, Any], device: torch.device) -> None:
    for name in (manifest["model"], manifest["members"]):
        if not (_OUR_NAMES.fullmatch(name) and (folder / name).exists()):
            raise FileNotFoundError(f"there is no {name} in it")
    if manifest["members"] != _members_name(folder / manifest["members"]):
        raise ValueError(f"{manifest['members']} has changed since it was saved")
    if manifest["model"] != f"model-{revision_of(folder / manifest['model'])}":
        raise ValueError(f"{manifest['model']} has changed since it was saved")
    weights, parameters = load_file(folder / manifest["members"]), manifest["parameters"]
    if data := parameters["validation_data"]:
        data[0] = [
            weights[f"validation.{at}"].numpy().copy() if row is None else row
            for at, row in enumerate(data[0])
        ]
    if isinstance(parameters.get("class_weight"), list):
        parameters["class_weight"] = dict(parameters["class_weight"])
    committee.set_params(**parameters)
    kind = committee._encoder_type
    model = replace(
        Pretrained.find(folder / manifest["model"], kind.modality), name=committee.model
    )
    options = {name: manifest[name] for name in committee._encoder_options}
    encoder = kind(model, committee.cache_dir, device, **options)
    mode = choose_mode(encoder, manifest["trainable_layers"])
    committee._saved_model, committee._mode, committee.trainable_layers_ = model, mode, mode.layers
    committee.classes_ = check_labels(manifest["classes"])
    committee._seen = np.arange(len(committee.classes_))[manifest["seen"]]
    committee._mask_seeds = manifest["mask_seeds"]
    committee._n_votes = sum(map(len, manifest["mask_seeds"]))
    n_nets = 1 if mode.shares_one_net else len(manifest["mask_seeds"])
    is_trained = len(manifest["seen"]) > 1
    committee.members_ = [_net(committee, weights, f"{at}.") for at in range(n_nets * is_trained)]


def _net(committee: Any, weights: dict[str, Tensor], prefix: str) -> NeuralNet:
    """Load on the CPU: a GPU's errors then come at the first vote, and don't look like damage."""
    own = {name[len(prefix) :]: value for name, value in weights.items() if name.startswith(prefix)}
    module = committee._mode.saved_module(own, len(committee._seen))
    with torch_seed(0):
        net = new_net(module, committee.target, torch.device("cpu")).initialize()
    net.module_.eval().load_state_dict(own)
    return net


def _kind(committee: Any) -> str:
    """Return the name of our class that this committee is, or is derived from."""
    ours = (kind for kind in type(committee).__mro__ if kind.__module__.startswith("modal_bemps."))
    return next(ours).__name__


def _parameters(committee: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the parameters for JSON. Pixels go into ``tensors``, and leave None in their place."""
    parameters = {k: v for k, v in committee.get_params().items() if k not in _NOT_SAVED}
    parameters["model"] = committee._mode.encoder.model.name
    if not isinstance(committee.random_state, Integral | None):
        parameters["random_state"] = peek_seed(committee.random_state)
    if committee.classes is not None:
        parameters["classes"] = check_labels(committee.classes)
    if isinstance(committee.class_weight, Mapping):  # JSON's keys are strings, labels may not be.
        parameters["class_weight"] = list(committee.class_weight.items())
    if committee.validation_data is not None:
        rows, labels = committee.validation_data
        rows = committee.check_rows(rows)
        for at, row in enumerate(rows):
            if isinstance(row, Path):
                rows[at] = str(row)
            elif not isinstance(row, str | list):
                tensors[f"validation.{at}"] = torch.from_numpy(np.array(images.load(row)))
                rows[at] = None
        parameters["validation_data"] = rows, committee.target.check(labels, len(rows))
    return parameters


def _plain(value: np.ndarray | np.generic) -> Any:
    return value.tolist()
