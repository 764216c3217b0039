"""A few-shot model in a saved folder.

The fit is a tree of dataclasses, written as JSON with each array replaced by its name among the
tensors. ``_PARTS`` lists the keys, which are the format.
"""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.fewshot.classes import ClassReadout
from modal_bemps.fewshot.features import Features
from modal_bemps.fewshot.linear import WordModel
from modal_bemps.fewshot.multi_label import Keywords, LabelSetReadout, NameScores
from modal_bemps.fewshot.names import NamePrior
from modal_bemps.fewshot.numbers import NumberReadout
from modal_bemps.fewshot.posterior import FewShotState, Posterior
from modal_bemps.fewshot.readers import Embeddings, Neighbourhood, NGrams, Numbers, Ranks
from modal_bemps.labels.arrays import check_labels
from modal_bemps.labels.classes import SingleLabel
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.networks import folders
from modal_bemps.networks.encoders import ImageEncoder, TextEncoder
from modal_bemps.networks.image import ImageBackbone
from modal_bemps.networks.model_files import IMAGES, TEXT
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.sentence import SentenceBackbone
from modal_bemps.networks.sentence_head import SentenceHead, Step
from modal_bemps.runtime.devices import resolve_device

FORMAT_VERSION = 2
"""Version 1 lacks some parts, and the fields that default to None. It is read as it stands."""


class _Part(NamedTuple):
    """How one kind of object is stored."""

    type: Any
    keys: str
    """The stored keys, separated by spaces. They never change."""
    attributes: Mapping[str, str] = {}
    """The attribute that holds a key's value, where it has another name."""

    def attribute(self, key: str) -> str:
        return self.attributes.get(key, key)


_PARTS = {
    "fit": _Part(
        FewShotState,
        "kind target classes n_labels is_trained posterior n_members seed",
        {"kind": "row_kind", "target": "label_kind"},
    ),
    "posterior": _Part(
        Posterior, "readers inducing view_weights noise explained temperature readout"
    ),
    "features": _Part(Features, "views"),
    "classes": _Part(SingleLabel, ""),
    "label sets": _Part(MultiLabel, "form threshold"),
    "number": _Part(NumericLabel, ""),
    "class readout": _Part(
        ClassReadout, "kernel_weights feature_weights prior prior_weights bias words word_weights"
    ),
    "label set readout": _Part(LabelSetReadout, "kernel_weights names keywords weights bias"),
    "number readout": _Part(NumberReadout, "kernel_weights bias"),
    "name prior": _Part(NamePrior, "views vectors bias"),
    "name scores": _Part(NameScores, "views vectors mean words_view words"),
    "keywords": _Part(Keywords, "view n_rows n_with_label"),
    "embeddings": _Part(Embeddings, "backbone widths mean scale"),
    "n-grams": _Part(NGrams, "unit weights"),
    "numbers": _Part(Numbers, "transformer mean scale limits ranks"),
    "ranks": _Part(Ranks, "quantiles mean scale"),
    "neighbourhood": _Part(Neighbourhood, "views axes rows"),
    "word model": _Part(WordModel, "weights bias"),
    "text model": _Part(SentenceBackbone, "model max_length head layers allows_cpu_bf16"),
    "image model": _Part(ImageBackbone, "model scales_12_bits allows_cpu_bf16"),
    "sentence head": _Part(
        SentenceHead, "is_trained prompt pools_prompt lower_case window poolings steps"
    ),
    "step": _Part(Step, "weight bias activation width"),
    "TextEncoder": _Part(TextEncoder, "model prompt layers max_length"),
    "ImageEncoder": _Part(ImageEncoder, "model"),
}
_MODALITIES = {each.name: each for each in (TEXT, IMAGES)}
_WHERE_IT_RUNS = ("device", "cache_dir")
_INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_")


def save(committee: Any, fit: FewShotState | None, folder: Path) -> None:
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
        committee.state_ = attributes["_fit"]
        for name in attributes.keys() & _INPUT_ATTRIBUTES:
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
            if type(value) is part.type:
                content = {key: getattr(value, part.attribute(key)) for key in part.keys.split()}
                return {kind: self.fields(content)}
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
        where = {name: self.where[name] for name in _WHERE_IT_RUNS if name in _arguments(part.type)}
        if part.type is ImageBackbone:  # Version 1 lacks it.
            content = {"scales_12_bits": False} | content
        values = {part.attribute(key): value for key, value in self.fields(content).items()}
        return part.type(**values, **where)

    def _array(self, name: str) -> np.ndarray:
        return self.tensors[name].numpy().copy()


def _arguments(part: type) -> list[str]:
    return list(inspect.signature(part).parameters)
