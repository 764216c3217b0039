"""The engines: the kinds of model that a campaign can have, one class each.

Methods import what needs torch as they run: it takes seconds, and most commands need no model.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeAlias

from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.spans import NO_ENTITIES
from modal_bemps.networks.model_files import (
    CASED_TEXT_MODEL,
    DEFAULT_IMAGE_MODEL,
    DEFAULT_SENTENCE_MODEL,
    DEFAULT_TEXT_MODEL,
    MULTILINGUAL_CASED_MODEL,
    MULTILINGUAL_MODEL,
    SECOND_SENTENCE_MODEL,
    cached_folder,
    read_config,
)
from modal_bemps.rows.containers import Rows

Classes: TypeAlias = Mapping[str, str | None]
"""Each class's name, with its description if it has one. Numbers have no classes."""


class ModelColumns(NamedTuple):
    """The columns of the DataFrame that a model takes, if it reads more than the text."""

    text: str = "text"
    weak_labels: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    @property
    def beside_text(self) -> tuple[str, ...]:
        """The weak-label and feature columns."""
        return self.weak_labels + self.features


TEXT_ALONE = ModelColumns()


@dataclass(frozen=True)
class Engine(ABC):
    """Builds a campaign's model. It is fitted anew from the labels whenever it is needed."""

    model: str | None
    """A pretrained model's name or folder. None is the default for the kind of row."""
    has_images: bool
    random_state: int
    columns: ModelColumns

    name: ClassVar[str]
    default_strategy: ClassVar[str]
    max_candidates: ClassVar[int]
    """The most rows that a round scores, so that the wait stops growing with the pool."""
    can_refit: ClassVar[bool]
    """Whether a fit is quick enough to repeat.

    If so, the model learns from all labels, and refits without the check rows judge it.
    If not, the check rows are kept from the one model.
    """
    has_left_out_predictions: ClassVar[bool] = False
    multilingual_model: ClassVar[str] = MULTILINGUAL_MODEL
    """The default for texts that are not in English."""

    @property
    def identity(self) -> str:
        """What rounds store, and share if they had the same kind of model."""
        columns = f" {self.columns!r}" if self.columns.beside_text else ""
        return f"{self.name} {self.model or ''}{columns}"

    @abstractmethod
    def describe(self) -> str:
        """Say which model this is."""

    @abstractmethod
    def encoder_names(self) -> list[str]:
        """Return what turns rows into features."""

    @abstractmethod
    def check(self, kind: LabelKind) -> None:
        """Raise if this engine can't learn that kind of label, or read its columns."""

    @abstractmethod
    def can_predict(self, labels: Sequence[str], classes: Classes) -> bool:
        """Tell whether a model would have anything to go by."""

    @abstractmethod
    def new_model(self, classes: Classes, unlabelled: Rows, device: str) -> Any:
        """Return an estimator that is not fitted yet."""

    def for_strategy(self, model: Any, rows: Rows) -> tuple[Any, Rows]:
        """Return the model and some rows as a strategy takes them."""
        return model, rows

    def new_encoder(self, device: str) -> Any:
        """Return the one encoder that says which rows are alike."""
        from modal_bemps.networks.encoders import ImageEncoder, TextEncoder

        encoder_type = ImageEncoder if self.has_images else TextEncoder
        return self._with_model(encoder_type(device=device))

    def quick_engine(self) -> "Engine":
        """Return an engine for the same rows whose models can be refitted."""
        if self.can_refit:
            return self
        return FewShotEngine(self.model, self.has_images, self.random_state, self.columns)

    def _with_model(self, estimator: Any) -> Any:
        return estimator.set_params(model=self.model) if self.model else estimator


class FewShotEngine(Engine):
    """The few-shot model, on frozen encoders."""

    name = "few-shot"
    default_strategy = "coremse"
    max_candidates = 5000
    can_refit = True
    has_left_out_predictions = True

    def describe(self) -> str:
        """Name the encoder only if it was chosen: there are several default ones."""
        return f"{self.name}, on {self.model}" if self.model else self.name

    def encoder_names(self) -> list[str]:
        """Return the pretrained models, and for texts the n-grams."""
        if self.has_images:
            return [self.model or DEFAULT_IMAGE_MODEL]
        models = [self.model] if self.model else [DEFAULT_SENTENCE_MODEL, SECOND_SENTENCE_MODEL]
        return [*models, "word n-grams"]

    def check(self, kind: LabelKind) -> None:
        """Accept every kind of label, and any columns."""

    def can_predict(self, labels: Sequence[str], classes: Classes) -> bool:
        """Tell whether there is a label, or else the classes' names or weak labels."""
        return bool(labels or classes or self.columns.weak_labels)

    def new_model(self, classes: Classes, unlabelled: Rows, device: str) -> Any:
        """Return a few-shot classifier, or a regressor if there are no classes."""
        from modal_bemps.fewshot.estimators import FewShotCommittee, FewShotRegressor

        model = FewShotCommittee(classes=dict(classes)) if classes else FewShotRegressor()
        if self.columns.beside_text:
            weak_label_columns = list(self.columns.weak_labels)
            model.set_params(text_column=self.columns.text, weak_label_columns=weak_label_columns)
        return model.set_params(
            encoders=self._encoders(device),
            unlabelled=unlabelled,
            device=device,
            random_state=self.random_state,
        )

    def _encoders(self, device: str) -> str | list[Any]:
        if self.has_images:
            return [self.new_encoder(device)]
        if self.model:
            return [self.model, "words"]
        return "auto"


class FineTunedEngine(Engine):
    """A committee of fine-tuned networks."""

    name = "fine-tuned"
    default_strategy = "cover"
    max_candidates = 20_000
    can_refit = False

    def describe(self) -> str:
        """Name the pretrained model."""
        return f"{self.encoder_names()[0]}, {self.name}"

    def encoder_names(self) -> list[str]:
        """Return the one pretrained model."""
        default = DEFAULT_IMAGE_MODEL if self.has_images else DEFAULT_TEXT_MODEL
        return [self.model or default]

    def check(self, kind: LabelKind) -> None:
        """Refuse numbers, and columns beside the text."""
        if self.columns.beside_text:
            raise ValueError(
                "A fine-tuned model reads neither weak labels nor feature columns. Use "
                "--no-fine-tune, or take those columns away by giving their option an empty name."
            )
        if kind.is_numeric:
            raise ValueError("Numbers take no fine-tuning. Leave that option out.")

    def can_predict(self, labels: Sequence[str], classes: Classes) -> bool:
        """Tell whether two labels differ."""
        return len(set(labels)) > 1

    def new_model(self, classes: Classes, unlabelled: Rows, device: str) -> Any:
        """Return a text or an image committee."""
        from modal_bemps.committees.huggingface import ImageCommittee, TextCommittee

        committee_type = ImageCommittee if self.has_images else TextCommittee
        return self._with_model(committee_type(random_state=self.random_state, device=device))


class SpanEngine(Engine):
    """The few-shot tagger, on the words of raw texts."""

    name = "few-shot tagger"
    default_strategy = "coremse"
    max_candidates = 1000  # Each of their words is scored.
    can_refit = True
    multilingual_model = MULTILINGUAL_CASED_MODEL

    def describe(self) -> str:
        """Name the encoder only if it was chosen."""
        return f"{self.name}, on {self.model}" if self.model else self.name

    def encoder_names(self) -> list[str]:
        """Return the pretrained models."""
        return [self.model] if self.model else [CASED_TEXT_MODEL, DEFAULT_TEXT_MODEL]

    def check(self, kind: LabelKind) -> None:
        """Accept spans, which are all that it is chosen for."""

    def can_predict(self, labels: Sequence[str], classes: Classes) -> bool:
        """Tell whether there is an entity, or else a model that was trained to tag words."""
        if any(label != NO_ENTITIES for label in labels):
            return True
        if self.model is None:
            return False
        folder = Path(self.model) if Path(self.model).is_dir() else cached_folder(self.model)
        heads = read_config(folder).get("architectures") if folder else None
        return any(head.endswith("ForTokenClassification") for head in heads or ())

    def new_model(self, classes: Classes, unlabelled: Rows, device: str) -> Any:
        """Return a tagger of raw texts."""
        from modal_bemps.fewshot.span_tagger import SpanTagger

        return SpanTagger(
            [self.model] if self.model else "auto",
            classes=list(classes),
            unlabelled=unlabelled[: self.max_candidates],
            device=device,
            random_state=self.random_state,
        )

    def for_strategy(self, model: Any, rows: Rows) -> tuple[Any, Rows]:
        """Return the tagger of words, and the texts' words."""
        return model.unwrap(rows)


def engine_type(kind: LabelKind, fine_tune: bool) -> type[Engine]:
    """Return the class of engine for a kind of label."""
    if not kind.has_offsets:
        return FineTunedEngine if fine_tune else FewShotEngine
    if fine_tune:
        raise ValueError("Spans take no fine-tuning. Leave that option out.")
    return SpanEngine


def engine_for(
    kind: LabelKind,
    fine_tune: bool,
    model: str | None,
    has_images: bool,
    random_state: int = 0,
    columns: ModelColumns = TEXT_ALONE,
) -> Engine:
    """Return the engine that a campaign's options ask for."""
    return engine_type(kind, fine_tune)(model, has_images, random_state, columns)


def check_device(device: str) -> None:
    """Refuse a device that this machine lacks, without importing torch for one that all have."""
    if device not in ("auto", "cpu"):
        from modal_bemps.runtime.devices import resolve_device

        resolve_device(device)
