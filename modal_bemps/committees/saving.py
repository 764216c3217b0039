"""A neural committee in a saved folder.

Its tensors are the trained weights, named "MEMBER.PARAMETER", and the pixels of validation images
that are not files, named "validation.POSITION".
"""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.labels.arrays import check_labels
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.networks import folders
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.image import ImageBackbone
from modal_bemps.networks.modes import choose_mode
from modal_bemps.networks.objectives import objective_for
from modal_bemps.networks.training import new_net
from modal_bemps.rows import pixels
from modal_bemps.runtime.seeds import torch_seed

FORMAT_VERSION = 1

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
        "model": encoder.model,
        "allows_cpu_bf16": encoder.allows_cpu_bf16,
        "parameters": _parameters(committee, weights),
        "classes": committee.classes_.tolist(),
        "seen": committee._seen.tolist(),
        "mask_seeds": committee._mask_seeds,
        "trainable_layers": committee._mode.layers,
        **{name: getattr(encoder, name) for name in committee._encoder_options},
    }
    if isinstance(encoder, ImageBackbone):
        manifest["scales_12_bits"] = encoder.scales_12_bits
    if isinstance(committee.label_kind, MultiLabel):
        manifest["label_sets"] = asdict(committee.label_kind)
    folders.write(committee, folder, FORMAT_VERSION, manifest, weights)


def restore(committee: Any, folder: Path, device: torch.device) -> None:
    """Give a new committee the parameters and the fitted state that ``folder`` holds."""
    folders.read(committee, folder, FORMAT_VERSION, partial(_restore, committee, folder, device))


def _restore(
    committee: Any,
    folder: Path,
    device: torch.device,
    manifest: folders.Manifest,
    weights: dict[str, Tensor],
) -> None:
    parameters = manifest["parameters"]
    if data := parameters["validation_data"]:
        data[0] = [
            weights[f"validation.{at}"].numpy().copy() if row is None else row
            for at, row in enumerate(data[0])
        ]
    if isinstance(parameters.get("class_weight"), list):
        parameters["class_weight"] = dict(parameters["class_weight"])
    committee.set_params(**parameters)
    kind = committee._encoder_type
    model = folders.read_model(folder, manifest["model"], committee.model, kind.modality)
    options = {name: manifest[name] for name in committee._encoder_options}
    options["allows_cpu_bf16"] = manifest.get("allows_cpu_bf16", False)  # Release 0.1 lacks it.
    if kind is ImageBackbone:
        options["scales_12_bits"] = manifest.get("scales_12_bits", False)
    encoder = kind(model, committee.cache_dir, device, **options)
    mode = choose_mode(encoder, manifest["trainable_layers"])
    committee._saved_model, committee._mode, committee.trainable_layers_ = model, mode, mode.layers
    committee.classes_ = check_labels(manifest["classes"])
    committee._seen = np.arange(len(committee.classes_))[manifest["seen"]]
    committee._mask_seeds = manifest["mask_seeds"]
    committee._n_votes = sum(map(len, manifest["mask_seeds"]))
    n_nets = 1 if mode.shares_one_net else len(manifest["mask_seeds"])
    if "label_sets" in manifest:
        committee._label_kind = MultiLabel(**manifest["label_sets"])
    is_trained = any(name.startswith("0.") for name in weights)
    committee.members_ = [_net(committee, weights, f"{at}.") for at in range(n_nets * is_trained)]


def _net(committee: Any, weights: dict[str, Tensor], prefix: str) -> NeuralNet:
    """Load on the CPU: a GPU's errors then come at the first vote, and don't look like damage."""
    own = {name[len(prefix) :]: value for name, value in weights.items() if name.startswith(prefix)}
    module = committee._mode.saved_module(own, len(committee._seen))
    with torch_seed(0):
        net = new_net(module, objective_for(committee.label_kind), torch.device("cpu")).initialize()
    net.module_.eval().load_state_dict(own)
    return net


def _parameters(committee: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the parameters for JSON. Pixels go into ``tensors``, and leave None in their place."""
    parameters = {k: v for k, v in committee.get_params().items() if k not in _NOT_SAVED}
    parameters["model"] = committee._mode.encoder.model.name
    parameters["random_state"] = folders.plain_seed(committee.random_state)
    if committee.classes is not None:
        parameters["classes"] = check_labels(list(committee.classes))
    if isinstance(committee.class_weight, Mapping):  # JSON's keys are strings, labels may not be.
        parameters["class_weight"] = list(committee.class_weight.items())
    if committee.validation_data is not None:
        rows, labels = committee.validation_data
        rows = committee.check_rows(rows)
        for at, row in enumerate(rows):
            if isinstance(row, Path):
                rows[at] = str(row)
            elif not isinstance(row, str | list):
                tensors[f"validation.{at}"] = torch.from_numpy(np.array(pixels.load(row)))
                rows[at] = None
        labels = committee.label_kind.check(labels, len(rows)).tolist()
        parameters["validation_data"] = rows, [list(y) if isinstance(y, set) else y for y in labels]
    return parameters
