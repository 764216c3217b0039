"""A few-shot model in a saved folder.

The fit is a tree of dataclasses, written as JSON with each array replaced by its name among the
tensors. So the names in ``_PARTS``, and those classes' fields, are part of the format.
"""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.committees import folders
from modal_bemps.committees.few_shot.fit import Fit
from modal_bemps.encoders import ImageEncoder, TextEncoder
from modal_bemps.inputs.labels import check_labels
from modal_bemps.networks.backbones.image import ImageBackbone
from modal_bemps.networks.backbones.sentence import SentenceBackbone
from modal_bemps.networks.model_files import IMAGES, TEXT
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.sentence_head import SentenceHead, Step
from modal_bemps.posterior.classes import ClassReadout
from modal_bemps.posterior.features import Features
from modal_bemps.posterior.keywords import Keywords
from modal_bemps.posterior.label_sets import LabelSetReadout, NameScores
from modal_bemps.posterior.model import Posterior
from modal_bemps.posterior.names import NamePrior
from modal_bemps.posterior.neighbours import Neighbourhood
from modal_bemps.posterior.numbers import NumberReadout
from modal_bemps.posterior.readers import Embeddings, NGrams, Numbers, Ranks
from modal_bemps.posterior.word_model import WordModel
from modal_bemps.runtime.devices import resolve_device
from modal_bemps.targets.classes import ClassTarget
from modal_bemps.targets.label_sets import LabelSetTarget
from modal_bemps.targets.numbers import NumberTarget

FORMAT_VERSION = 2
"""Version 1 lacks some parts, and the fields that default to None. It is read as it stands."""

_PARTS: dict[str, Any] = {
    "fit": Fit,
    "posterior": Posterior,
    "features": Features,
    "classes": ClassTarget,
    "label sets": LabelSetTarget,
    "number": NumberTarget,
    "class readout": ClassReadout,
    "label set readout": LabelSetReadout,
    "number readout": NumberReadout,
    "name prior": NamePrior,
    "name scores": NameScores,
    "keywords": Keywords,
    "embeddings": Embeddings,
    "n-grams": NGrams,
    "numbers": Numbers,
    "ranks": Ranks,
    "neighbourhood": Neighbourhood,
    "word model": WordModel,
    "text model": SentenceBackbone,
    "image model": ImageBackbone,
    "sentence head": SentenceHead,
    "step": Step,
    "TextEncoder": TextEncoder,
    "ImageEncoder": ImageEncoder,
}
_MODALITIES = {each.name: each for each in (TEXT, IMAGES)}
_WHERE_IT_RUNS = ("device", "cache_dir")
_INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_")


def save(committee: Any, fit: Fit | None, folder: Path) -> None:
    """Write the committee's parameters and its fit."""
    tensors: dict[str, Tensor] = {}
    parameters = {
        "encoders": committee.encoders,
        "n_members": committee.n_members,
        "random_state": folders.plain_seed(committee.random_state),
    }
    if "other_class" in committee.get_params(deep=False):
        parameters["other_class"] = committee.other_class
    if (classes := committee.classes) is not None:
        parameters["classes"] = classes if isinstance(classes, Mapping) else list(classes)
    attributes = {name: getattr(committee, name, None) for name in _INPUT_ATTRIBUTES}
    attributes = {name: value for name, value in attributes.items() if value is not None}
    content = {"parameters": parameters, "attributes": attributes | {"_fit": fit}}
    written = {name: _Writer(tensors).fields(values) for name, values in content.items()}
    folders.write(committee, folder, FORMAT_VERSION, written, tensors)


def restore(committee: Any, folder: Path) -> None:
    """Give a new committee the parameters and the fit that ``folder`` holds."""
    where = {"device": resolve_device(committee.device), "cache_dir": committee.cache_dir}

    def from_content(manifest: folders.Manifest, tensors: dict[str, Tensor]) -> None:
        reader = _Reader(folder, tensors, where)
        committee.set_params(**reader.fields(manifest["parameters"]))
        attributes = reader.fields(manifest["attributes"])
        for name in attributes.keys() & {*_INPUT_ATTRIBUTES, "_fit"}:
            setattr(committee, name, attributes[name])

    folders.read(committee, folder, FORMAT_VERSION, from_content)


@dataclass(frozen=True)
class _Writer:
    tensors: dict[str, Tensor]

    def fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in values.items()}

    def value(self, value: Any) -> Any:
        """Return JSON data, in which every object is {its kind: its content}."""
        match value:
            case None | str() | int() | float() | np.generic():
                return value
            case os.PathLike():
                return os.fspath(value)
            case list() | tuple() | range():
                return [self.value(item) for item in value]
            case Mapping():  # JSON's keys are strings, and classes may not be.
                return {"pairs": self.value(list(value.items()))}
            case Tensor():
                return {"tensor": self._keep(value)}
            case np.ndarray() if value.dtype.kind == "f":
                return {"array": self._keep(torch.tensor(value))}
            case np.ndarray():
                return {"objects" if value.dtype == object else "labels": value.tolist()}
            case sparse.csr_matrix():
                arrays = map(torch.tensor, (value.data, value.indices, value.indptr))
                return {"sparse": [list(map(self._keep, arrays)), value.shape]}
            case Pretrained():
                return {"pretrained": [value, value.name, value.modality.name]}
        for kind, part in _PARTS.items():
            if type(value) is part:
                names = [name for name in _arguments(part) if name not in _WHERE_IT_RUNS]
                return {kind: self.fields({name: getattr(value, name) for name in names})}
        raise TypeError(
            f"A {type(value).__name__} can't be saved without pickle. Among the encoders, save "
            "takes model names, 'words', 'characters', TextEncoder and ImageEncoder."
        )

    def _keep(self, tensor: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return name


@dataclass(frozen=True)
class _Reader:
    folder: Path
    tensors: dict[str, Tensor]
    where: dict[str, Any]

    def fields(self, values: Any) -> dict[str, Any]:
        return {name: self.value(value) for name, value in dict(values).items()}

    def value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        match kind:
            case "pairs":
                return dict(content)
            case "tensor":  # A copy, since the file is mapped and a later save deletes it.
                return self.tensors[content].to(self.where["device"], copy=True)
            case "array":
                return self._array(content)
            case "objects":
                return np.array(content, dtype=object)
            case "labels":
                return check_labels(content)
            case "sparse":
                return sparse.csr_matrix(tuple(map(self._array, content[0])), tuple(content[1]))
            case "pretrained":
                copy, name, modality = content
                return folders.read_model(self.folder, copy, name, _MODALITIES[modality])
        part = _PARTS[kind]
        where = {name: self.where[name] for name in _WHERE_IT_RUNS if name in _arguments(part)}
        if part is ImageBackbone:  # Version 1 lacks it.
            content = {"scales_12_bits": False} | content
        return part(**self.fields(content), **where)

    def _array(self, name: str) -> np.ndarray:
        return self.tensors[name].numpy().copy()


def _arguments(part: type) -> list[str]:
    return list(inspect.signature(part).parameters)
