"""What the committees of pretrained encoders share. A subclass names its rows and its encoder."""

import logging
import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import Tensor, nn

from modal_bemps.committees import saving
from modal_bemps.committees.base import BaseCommittee, Floats, Lesson
from modal_bemps.inputs.arguments import check_count, check_positive
from modal_bemps.inputs.rows import Positions, Rows
from modal_bemps.inputs.spans import Spans
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.encoders.base import Encoder
from modal_bemps.networks.inference import ask, last_layer
from modal_bemps.networks.modules import FineTuned, Heads
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.recipes import Recipe, default_recipe
from modal_bemps.networks.training import Examples, train
from modal_bemps.runtime.devices import Device, resolve_device

logger = logging.getLogger(__name__)


class NeuralCommittee(BaseCommittee):
    """A committee whose members restart from a pretrained encoder's weights at every fit."""

    model: str | os.PathLike[str]
    trainable_layers: int | str
    cache_dir: CacheDir
    device: Device
    _encoder_type: ClassVar[type[Encoder]]
    _encoder_options: ClassVar[tuple[str, ...]] = ()
    """The subclass's parameters that its encoder takes."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fitted committee, with its pretrained model, as safetensors and JSON.

        An earlier save in ``folder`` is replaced in one step, or not at all.
        """
        check_is_fitted(self, "members_")
        saving.save(self, Path(folder).expanduser())

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: Device = "auto", cache_dir: CacheDir = None
    ) -> Self:
        """Read a saved committee onto ``device``. It needs no network and runs no stored code."""
        committee = cls(device=device, cache_dir=cache_dir)
        saving.restore(committee, Path(folder).expanduser().absolute(), resolve_device(device))
        return committee

    def __sklearn_tags__(self) -> Tags:
        """Rows are strings, or lists or paths made of them."""
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    @staticmethod
    @abstractmethod
    def _as_rows(X: Rows, name: str = "X") -> list[Any]:
        """Return the rows as the encoder takes them, or raise."""

    def _check_rows(self, X: Rows, name: str = "X") -> list[Any]:
        return list(super()._check_rows(self._as_rows(X, name), name))

    def _new_encoder(self, other_model: str | os.PathLike[str] | None = None) -> Encoder:
        """Return the encoder that the parameters describe. It loads no weights yet."""
        kind, device = self._encoder_type, resolve_device(self.device)
        name = self.model if other_model is None else other_model
        # A loaded committee goes on with the copy of the model that it was saved with.
        model: Pretrained | None = getattr(self, "_saved_model", None)
        if model is None or model.name != name or not model.folder.is_dir():
            model = Pretrained.find(name, kind.modality)
        layers = kind.resolve_layers(
            self.trainable_layers if other_model is None else 0, model, device
        )
        options = {option: getattr(self, option) for option in self._encoder_options}
        return kind(model, layers, self.cache_dir, device, **options)

    def _prepare(self) -> None:
        self._overrides()
        self._encoder = self._new_encoder()
        self.trainable_layers_ = self._encoder.trainable_layers
        logger.info(
            "trainable_layers=%r is %r for %s on %s.",
            self.trainable_layers,
            self.trainable_layers_,
            self.model,
            self._encoder.device,
        )

    def _overrides(self) -> dict[str, Any]:
        checks: dict[str, Callable[[str, object], float]] = {
            "max_epochs": check_count,
            "learning_rate": check_positive,
            "batch_size": check_count,
        }
        values = {name: getattr(self, name) for name in checks}
        return {name: checks[name](name, v) for name, v in values.items() if v is not None}

    def _is_stochastic(self) -> bool:
        return self.trainable_layers_ != 0

    def _recipe(self, n_inputs: int, stops_early: bool) -> Recipe:
        return default_recipe(
            self.trainable_layers_, n_inputs, len(self._seen), stops_early=stops_early
        )

    def _fit_members(self, lesson: Lesson) -> list[NeuralNet]:
        encoder, n_classes = self._encoder, len(self._seen)
        rows = [row for chunk in encoder.feature_chunks(lesson.X, "Encoding") for row in chunk]
        module: Callable[[], nn.Module] = partial(FineTuned, encoder, n_classes)
        groups = [[split] for split in lesson.splits]
        if encoder.trainable_layers == 0:  # Heads read each label's vector alone.
            rows, groups = [vector for row in rows for vector in row.split(1)], [lesson.splits]
            used = np.unique(np.concatenate([split.training for split in lesson.splits]))
            scaling = Heads.standardisation(torch.cat([rows[position].cpu() for position in used]))
            module = partial(Heads, *scaling, self.n_members, n_classes)
        targets = torch.from_numpy(lesson.y[:, None, None] == self._seen).float()
        if lesson.weights is not None:
            targets *= torch.from_numpy(lesson.weights / lesson.weights.mean())[:, None, None]
        examples = Examples(rows, Spans(map(encoder.n_labels, rows)), targets)
        training = [examples.shared_by([split.training for split in group]) for group in groups]
        held = [examples.shared_by([split.validation for split in group]) for group in groups]
        recipe = replace(self._recipe(len(training[0]), len(held[0]) > 0), **self._overrides())
        jobs = zip(training, held, lesson.seeds, strict=False)
        return self._in_parallel(
            train, [(module, *data, recipe, encoder.device, seed) for *data, seed in jobs]
        )

    def _vote(self, X: list[Any]) -> Floats:
        return self._vote_on_device(X).cpu().numpy()

    def _last_layer(self, X: Rows, labels: Positions | None = None) -> tuple[Floats, Floats]:
        """Return the first net's vote and features, at all labels or at the sorted ones given."""
        X = self._check_rows(X)
        labels = np.arange(self._n_labels(X)) if labels is None else labels
        vote, features = last_layer(self.members_[0], self._encoder, X, labels)
        return vote.numpy(), features.numpy()

    def _vote_on_device(self, X: list[Any]) -> Tensor:
        shape = self._n_labels(X), self._n_votes, len(self.classes_)
        votes, start = torch.zeros(shape, dtype=torch.float32, device=self._encoder.device), 0
        seeds = self._mask_seeds[: len(self.members_)]  # Heads in one net share their masks.
        for part in ask(self.members_, seeds, self._encoder, X):
            votes[start : start + len(part), :, self._seen.tolist()] = part
            start += len(part)
        return votes
