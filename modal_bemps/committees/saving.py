"""A neural committee in a saved folder.

Its tensors are the trained weights, named "MEMBER.PARAMETER", and the pixels of validation images
that are not files, named "validation.POSITION".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.labels.arrays import Labels, check_labels
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.networks import folders
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.modes import Mode, choose_mode
from modal_bemps.networks.recipes import objective_for
from modal_bemps.networks.training import new_net
from modal_bemps.rows import images
from modal_bemps.rows.containers import Positions
from modal_bemps.runtime.devices import resolve_device
from modal_bemps.runtime.seeds import torch_seed

FORMAT_VERSION = 1

_NOT_SAVED = ("device", "cache_dir", "n_jobs")


@dataclass(frozen=True)
class NeuralState:
    """Everything that a fit gives a neural committee."""

    mode: Mode
    label_kind: ClassLabel
    classes: Labels
    seen: Positions
    """The classes that had an example, which are all that the nets have outputs for."""
    mask_seeds: list[list[int | None]]
    """A seed for each member's each vote, or None for one without dropout."""
    nets: list[NeuralNet]
    """There are none where the labels gave nothing to learn."""


def save(committee: Any, state: NeuralState, encoder_keys: Sequence[str], folder: Path) -> None:
    """Write a committee's parameters and state. ``encoder_keys`` name its encoder's settings."""
    encoder = state.mode.encoder
    tensors = _weights(state.nets)
    manifest = {
        "model": encoder.model,
        "parameters": _plain_parameters(committee, tensors) | {"model": encoder.model.name},
        "classes": state.classes.tolist(),
        "seen": state.seen.tolist(),
        "mask_seeds": state.mask_seeds,
        "trainable_layers": state.mode.layers,
    }
    manifest |= {key: getattr(encoder, key) for key in encoder_keys}
    if isinstance(state.label_kind, MultiLabel):
        label_kind = state.label_kind
        manifest["label_sets"] = {"form": label_kind.form, "threshold": label_kind.threshold}
    folders.write(committee, folder, FORMAT_VERSION, manifest, tensors)


def load(
    committee: Any, encoder_type: type[Backbone], encoder_keys: Sequence[str], folder: Path
) -> NeuralState:
    """Give a new committee the parameters that ``folder`` holds, and return the state there."""
    device = resolve_device(committee.device)
    states = []

    def restore(stored: folders.Manifest, tensors: dict[str, Tensor]) -> None:
        manifest = _upgraded(stored)
        committee.set_params(**_read_parameters(manifest["parameters"], tensors))
        name = committee.model
        model = folders.read_model(folder, manifest["model"], name, encoder_type.modality)
        settings = {key: manifest[key] for key in encoder_keys}
        encoder = encoder_type(model, committee.cache_dir, device, **settings)
        states.append(_read_state(manifest, tensors, encoder, committee.label_kind))

    folders.read(committee, folder, FORMAT_VERSION, restore)
    return states[0]


def _upgraded(manifest: folders.Manifest) -> folders.Manifest:
    """Add the encoder settings that releases 0.1 and 0.2 left out, with the values they ran by."""
    return {"allows_cpu_bf16": False, "scales_12_bits": False} | manifest


def _weights(nets: list[NeuralNet]) -> dict[str, Tensor]:
    weights = {}
    for member, net in enumerate(nets):
        for name, weight in net.module_.state_dict().items():
            copy = weight.to("cpu", copy=True, memory_format=torch.contiguous_format)
            weights[f"{member}.{name}"] = copy
    return weights


def _plain_parameters(committee: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the parameters for JSON. Pixels go into ``tensors``, and leave None in their place."""
    parameters = {k: v for k, v in committee.get_params().items() if k not in _NOT_SAVED}
    parameters["random_state"] = folders.plain_seed(committee.random_state)
    if committee.classes is not None:
        parameters["classes"] = check_labels(list(committee.classes))
    if isinstance(committee.class_weight, Mapping):  # JSON's keys are strings, labels may not be.
        parameters["class_weight"] = list(committee.class_weight.items())
    if committee.validation_data is not None:
        X, y = committee.validation_data
        rows = _plain_rows(committee.check_rows(X), tensors)
        labels = committee.label_kind.check(y, len(rows)).tolist()
        labels = [list(label) if isinstance(label, set) else label for label in labels]
        parameters["validation_data"] = rows, labels
    return parameters


def _plain_rows(rows: list[Any], tensors: dict[str, Tensor]) -> list[Any]:
    plain: list[Any] = []
    for position, row in enumerate(rows):
        if isinstance(row, str | list):
            plain.append(row)
        elif isinstance(row, Path):
            plain.append(str(row))
        else:
            tensors[f"validation.{position}"] = torch.from_numpy(np.array(images.load(row)))
            plain.append(None)
    return plain


def _read_parameters(stored: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    parameters = dict(stored)
    if stored["validation_data"]:
        rows, labels = stored["validation_data"]
        rows = [
            tensors[f"validation.{position}"].numpy().copy() if row is None else row
            for position, row in enumerate(rows)
        ]
        parameters["validation_data"] = [rows, labels]
    if isinstance(stored.get("class_weight"), list):
        parameters["class_weight"] = dict(stored["class_weight"])
    return parameters


def _read_state(
    manifest: folders.Manifest,
    tensors: dict[str, Tensor],
    encoder: Backbone,
    label_kind: ClassLabel,
) -> NeuralState:
    """Return the state. ``label_kind`` holds unless the manifest has several labels per row."""
    if "label_sets" in manifest:
        label_kind = MultiLabel(manifest["label_sets"]["form"], manifest["label_sets"]["threshold"])
    mode = choose_mode(encoder, manifest["trainable_layers"])
    classes = check_labels(manifest["classes"])
    seen = np.arange(len(classes))[manifest["seen"]]
    mask_seeds = manifest["mask_seeds"]
    nets = []
    if _weights_of(0, tensors):
        n_nets = 1 if mode.shares_one_net else len(mask_seeds)
        for member in range(n_nets):
            nets.append(_read_net(_weights_of(member, tensors), mode, label_kind, len(seen)))
    return NeuralState(mode, label_kind, classes, seen, mask_seeds, nets)


def _weights_of(member: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{member}."
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors[name] for name in names}


def _read_net(
    weights: dict[str, Tensor], mode: Mode, label_kind: ClassLabel, n_outputs: int
) -> NeuralNet:
    """Return the net, on the CPU: a GPU's errors then come at the first vote, and not as damage."""
    module = mode.saved_module(weights, n_outputs)
    with torch_seed(0):
        net = new_net(module, objective_for(label_kind), torch.device("cpu")).initialize()
    net.module_.eval().load_state_dict(weights)
    return net
