"""A few-shot model in a saved folder.

The fitted state is a tree of objects. Each is written to JSON as ``{its kind: its content}``, and
each array as its name among the folder's tensors. ``_PARTS`` is the format: it gives every kind's
keys, which stay as they are when a field is renamed. A new key needs a new version and a migration.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.fewshot.chain import Chain
from modal_bemps.fewshot.classes import ClassReadout, NGramSVM
from modal_bemps.fewshot.features import (
    ColumnExtractor,
    EmbeddingExtractor,
    Features,
    GivenEmbeddings,
    NeighbourSmoother,
    NGramExtractor,
    NumberExtractor,
    RankScaler,
)
from modal_bemps.fewshot.multi_label import Keywords, MultiLabelReadout, NameScores
from modal_bemps.fewshot.names import NamePrior
from modal_bemps.fewshot.numbers import NumberReadout
from modal_bemps.fewshot.posterior import FewShotState, Posterior
from modal_bemps.fewshot.tables import (
    CategoryColumn,
    ColumnEncoder,
    NumberColumn,
    TableLayout,
    columns_named,
)
from modal_bemps.fewshot.tags import Guesser, TaggerState
from modal_bemps.fewshot.weak_labels import (
    Combination,
    Combinations,
    GuessReader,
    GuessSmoother,
    WeakLabelModel,
)
from modal_bemps.labels.arrays import check_labels
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.multi_label import MultiLabel
from modal_bemps.labels.numbers import NumericLabel
from modal_bemps.labels.tags import TagSet
from modal_bemps.networks import folders
from modal_bemps.networks.encoders import ImageEncoder, TextEncoder
from modal_bemps.networks.image import ImageBackbone
from modal_bemps.networks.model_files import IMAGES, TEXT
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.sentence import SentenceBackbone, SentenceHead, Step
from modal_bemps.networks.words import WordBackbone
from modal_bemps.runtime.devices import resolve_device

FORMAT_VERSION = 3

Model = TypeVar("Model", bound=Any)


@dataclass(frozen=True)
class _Part:
    """How the objects of one class are stored."""

    cls: type
    keys: list[str]
    renamed: dict[str, str] = field(default_factory=dict)
    """The attribute, and constructor argument, for each key that isn't named like it."""
    placement: list[str] = field(default_factory=list)
    """The constructor arguments that say where it runs. They come from ``load``, not the folder."""

    def attribute(self, key: str) -> str:
        """Return the name of the attribute that holds a key's value."""
        return self.renamed.get(key, key)


_PARTS = {
    "fit": _Part(
        FewShotState,
        [
            "kind",
            "target",
            "classes",
            "n_labels",
            "is_trained",
            "posterior",
            "n_members",
            "seed",
            "layout",
        ],
        renamed={"kind": "row_kind", "target": "label_kind"},
    ),
    "posterior": _Part(
        Posterior,
        [
            "readers",
            "inducing",
            "view_weights",
            "noise",
            "explained",
            "temperature",
            "readout",
            "weak_labels",
        ],
        renamed={"readers": "extractors"},
    ),
    "features": _Part(Features, ["views"], placement=["device"]),
    # Each kind of label, with its readout and that readout's parts.
    "classes": _Part(ClassLabel, []),
    "class readout": _Part(
        ClassReadout,
        [
            "kernel_weights",
            "feature_weights",
            "prior",
            "prior_weights",
            "bias",
            "words",
            "word_weights",
        ],
        renamed={"words": "svm", "word_weights": "svm_weights"},
    ),
    "name prior": _Part(
        NamePrior, ["views", "vectors", "bias"], renamed={"views": "semantic_views"}
    ),
    "word model": _Part(NGramSVM, ["weights", "bias"]),
    "label sets": _Part(MultiLabel, ["form", "threshold"]),
    "label set readout": _Part(
        MultiLabelReadout,
        ["kernel_weights", "names", "keywords", "weights", "bias"],
        renamed={"weights": "score_weights"},
    ),
    "name scores": _Part(
        NameScores,
        ["views", "vectors", "mean", "words_view", "words"],
        renamed={"views": "semantic_views", "words_view": "ngram_view", "words": "ngrams"},
    ),
    "keywords": _Part(Keywords, ["view", "n_rows", "n_with_label"]),
    "number": _Part(NumericLabel, []),
    "number readout": _Part(NumberReadout, ["kernel_weights", "bias"]),
    "tagger": _Part(
        TaggerState,
        ["tags", "n_labels", "is_trained", "posterior", "guessers", "chain", "n_members", "seed"],
    ),
    "tag set": _Part(TagSet, ["names", "marks_entities"]),
    "guesser": _Part(Guesser, ["backbone", "mapping"]),
    "chain": _Part(Chain, ["weights", "bias", "transitions"]),
    # Feature extractors.
    "embeddings": _Part(EmbeddingExtractor, ["backbone", "widths", "mean", "scale"]),
    "n-grams": _Part(NGramExtractor, ["unit", "weights"], renamed={"weights": "idf_weights"}),
    "numbers": _Part(NumberExtractor, ["transformer", "mean", "scale", "limits", "ranks"]),
    "ranks": _Part(RankScaler, ["quantiles", "mean", "scale"]),
    "neighbourhood": _Part(
        NeighbourSmoother, ["views", "axes", "rows"], renamed={"axes": "components", "rows": "pool"}
    ),
    "given embeddings": _Part(GivenEmbeddings, []),
    # Tables.
    "table layout": _Part(TableLayout, ["text_column", "feature_columns", "weak_label_columns"]),
    "feature columns": _Part(ColumnExtractor, ["encoder", "limits", "mean", "scale"]),
    "column encoder": _Part(ColumnEncoder, ["columns"]),
    "number column": _Part(NumberColumn, ["notation", "median", "has_gaps"]),
    "category column": _Part(CategoryColumn, ["categories"]),
    # Weak labels.
    "weak label model": _Part(WeakLabelModel, ["row_kind", "reader", "smoother", "weights"]),
    "weights": _Part(Combinations, ["with_guesses", "without_guesses"]),
    "guess reader": _Part(GuessReader, ["label_kind", "classes", "centre", "limits"]),
    "guess smoother": _Part(
        GuessSmoother, ["inducing", "view_weights", "coefficients", "pool_keys", "left_out"]
    ),
    "combination": _Part(
        Combination,
        ["model_weight", "guess_weights", "smoothed_weights", "bias", "confusions", "error_ratio"],
    ),
    # Pretrained models.
    "text model": _Part(
        SentenceBackbone,
        ["model", "max_length", "head", "layers", "allows_cpu_bf16"],
        placement=["device", "cache_dir"],
    ),
    "word encoder": _Part(
        WordBackbone, ["model", "max_length", "allows_cpu_bf16"], placement=["device", "cache_dir"]
    ),
    "sentence head": _Part(
        SentenceHead,
        ["is_trained", "prompt", "pools_prompt", "lower_case", "window", "poolings", "steps"],
    ),
    "step": _Part(Step, ["weight", "bias", "activation", "width"]),
    "image model": _Part(
        ImageBackbone,
        ["model", "scales_12_bits", "allows_cpu_bf16"],
        placement=["device", "cache_dir"],
    ),
    # Entries of the parameter `encoders`.
    "TextEncoder": _Part(
        TextEncoder, ["model", "prompt", "layers", "max_length"], placement=["device", "cache_dir"]
    ),
    "ImageEncoder": _Part(ImageEncoder, ["model"], placement=["device", "cache_dir"]),
}
_KINDS = {part.cls: kind for kind, part in _PARTS.items()}

_ADDED_KEYS: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "class readout": {"words": None, "word_weights": None},
        "numbers": {"limits": None, "ranks": None},
        "step": {"width": None},
        "image model": {"scales_12_bits": False},
    },
    3: {"fit": {"layout": None}, "posterior": {"weak_labels": None}},
}
"""The keys that each version added, with values under which older models predict as they did."""

_STATE_KEY = "_fit"
_INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_")
"""What scikit-learn records of rows of numbers."""
_MODALITIES = {modality.name: modality for modality in (TEXT, IMAGES)}


def save(
    committee: Any, fit: FewShotState | TaggerState | None, folder: str | os.PathLike[str]
) -> None:
    """Write the committee's parameters and its fitted state."""
    attributes = {
        name: getattr(committee, name) for name in _INPUT_ATTRIBUTES if hasattr(committee, name)
    }
    attributes[_STATE_KEY] = fit
    writer = _Writer()
    content = {
        "parameters": writer.fields(_parameters(committee)),
        "attributes": writer.fields(attributes),
    }
    folders.write(committee, Path(folder).expanduser(), FORMAT_VERSION, content, writer.tensors)


def restore(committee: Model, path: str | os.PathLike[str]) -> Model:
    """Return a new committee with the parameters and the fitted state that the folder holds."""
    folder = Path(path).expanduser().absolute()
    placement = {"device": resolve_device(committee.device), "cache_dir": committee.cache_dir}

    def from_content(manifest: folders.Manifest, tensors: dict[str, Tensor]) -> None:
        for version in range(manifest["format_version"] + 1, FORMAT_VERSION + 1):
            manifest = _with_keys(manifest, _ADDED_KEYS[version])
        reader = _Reader(folder, tensors, placement)
        committee.set_params(**reader.fields(manifest["parameters"]))
        attributes = reader.fields(manifest["attributes"])
        committee.state_ = attributes[_STATE_KEY]
        for name in _INPUT_ATTRIBUTES:
            if name in attributes:
                setattr(committee, name, attributes[name])

    folders.read(committee, folder, FORMAT_VERSION, from_content)
    return committee


def _parameters(committee: Any) -> dict[str, Any]:
    """Return the parameters to store: all but the unlabelled rows and where the model runs."""
    parameters = {
        "encoders": committee.encoders,
        "n_members": committee.n_members,
        "random_state": folders.plain_seed(committee.random_state),
    }
    given = committee.get_params(deep=False)
    weak_label_columns = columns_named(given.get("weak_label_columns", ()))
    if given.get("text_column") is not None or weak_label_columns:
        parameters["text_column"] = committee.text_column
        parameters["weak_label_columns"] = weak_label_columns
    parameters |= {name: given[name] for name in ("other_class", "length_penalty") if name in given}
    classes = committee.classes
    if classes is not None:
        parameters["classes"] = classes if isinstance(classes, Mapping) else list(classes)
    return parameters


def _with_keys(data: Any, added: dict[str, dict[str, Any]]) -> Any:
    """Return JSON data with the keys that a later version added to each kind, at any depth."""
    if isinstance(data, list):
        return [_with_keys(item, added) for item in data]
    if not isinstance(data, dict):
        return data
    migrated = {key: _with_keys(value, added) for key, value in data.items()}
    if len(migrated) == 1:  # An object. In its content, a key may be spelled like a kind.
        [(kind, content)] = migrated.items()
        if kind in added:
            migrated[kind] = added[kind] | content
    return migrated


class _Writer:
    """Turns objects into JSON data, and collects their arrays in ``tensors``."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return each value's JSON data under its key."""
        return {key: self._value(value) for key, value in values.items()}

    def _value(self, value: Any) -> Any:
        match value:
            case None | str() | int() | float() | np.generic():
                return value
            case os.PathLike():
                return os.fspath(value)
            case list() | tuple() | range():
                return [self._value(item) for item in value]
            case Mapping():  # JSON's keys are strings, and classes may not be.
                return {"pairs": self._value(list(value.items()))}
            case Tensor():
                return {"tensor": self._add_tensor(value)}
            case np.ndarray() if value.dtype.kind == "f":
                return {"array": self._add_array(value)}
            case np.ndarray() if value.dtype == object:
                return {"objects": value.tolist()}
            case np.ndarray():
                return {"labels": value.tolist()}
            case sparse.csr_matrix():
                arrays = (value.data, value.indices, value.indptr)
                return {"sparse": [[self._add_array(array) for array in arrays], value.shape]}
            case Pretrained():  # folders.write replaces the model by the name of its copy.
                return {"pretrained": [value, value.name, value.modality.name]}
        return self._part(value)

    def _part(self, value: Any) -> dict[str, Any]:
        if type(value) not in _KINDS:
            raise TypeError(
                f"A {type(value).__name__} can't be saved without pickle. Among the encoders, save "
                "takes model names, 'words', 'characters', TextEncoder and ImageEncoder."
            )
        kind = _KINDS[type(value)]
        part = _PARTS[kind]
        content = {key: getattr(value, part.attribute(key)) for key in part.keys}
        return {kind: self.fields(content)}

    def _add_array(self, array: np.ndarray) -> str:
        return self._add_tensor(torch.tensor(array))

    def _add_tensor(self, tensor: Tensor) -> str:
        """Keep a copy of the tensor, and return its name."""
        name = str(len(self.tensors))
        self.tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return name


@dataclass(frozen=True)
class _Reader:
    """Turns JSON data back into objects. ``folders.read`` reports its errors as damage.

    Tensors and arrays are copied, since their file is mapped and a later save deletes it.
    """

    folder: Path
    tensors: dict[str, Tensor]
    placement: dict[str, Any]

    def fields(self, data: Any) -> dict[str, Any]:
        """Return the object under each key."""
        return {key: self._value(value) for key, value in dict(data).items()}

    def _value(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self._value(item) for item in data]
        if not isinstance(data, dict):
            return data
        [(kind, content)] = data.items()
        match kind:
            case "pairs":
                return dict(self._value(content))
            case "tensor":
                return self.tensors[content].to(self.placement["device"], copy=True)
            case "array":
                return self._array(content)
            case "objects":
                return np.array(content, dtype=object)
            case "labels":
                return check_labels(content)
            case "sparse":
                names, shape = content
                return sparse.csr_matrix(tuple(map(self._array, names)), tuple(shape))
            case "pretrained":
                copy, name, modality = content
                return folders.read_model(self.folder, copy, name, _MODALITIES[modality])
        return self._part(kind, content)

    def _part(self, kind: str, content: Any) -> Any:
        part = _PARTS[kind]
        # A constructor's default must not stand in for a missing key: it may change.
        if set(content) != set(part.keys):
            raise ValueError(f"its {kind!r} has the keys {list(content)}, not {part.keys}")
        stored = {part.attribute(key): value for key, value in self.fields(content).items()}
        placement = {name: self.placement[name] for name in part.placement}
        return part.cls(**stored, **placement)

    def _array(self, name: str) -> np.ndarray:
        return self.tensors[name].numpy().copy()
