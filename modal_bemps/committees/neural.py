"""What the committees of pretrained encoders share. A subclass names its encoder."""

import logging
import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.adapters.outputs import Outputs
from modal_bemps.committees import saving
from modal_bemps.committees.base import BaseCommittee, TrainingSet
from modal_bemps.committees.outputs import NeuralOutputs
from modal_bemps.networks.backbone import Backbone
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.inference import member_logits
from modal_bemps.networks.modes import Layers, Mode, choose_mode
from modal_bemps.networks.objectives import objective_for
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.recipes import LabelSetRecipes, Recipes
from modal_bemps.networks.training import Examples, train
from modal_bemps.rows.containers import Rows
from modal_bemps.runtime.arguments import check_count, check_positive
from modal_bemps.runtime.devices import Device, resolve_device

logger = logging.getLogger(__name__)


class NeuralCommittee(BaseCommittee):
    """A committee whose members restart from a pretrained encoder's weights at every fit."""

    model: str | os.PathLike[str]
    trainable_layers: int | str
    cache_dir: CacheDir
    device: Device
    saved_as: ClassVar[str]
    """The class's name in a saved folder. A user's subclass inherits it."""
    _encoder_type: ClassVar[type[Backbone]]
    _encoder_options: ClassVar[tuple[str, ...]] = ()
    """The subclass's parameters that its encoder takes."""
    _recipes: ClassVar[type[Recipes]] = Recipes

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

    def outputs(self, rows: Rows) -> Outputs:
        """Return the votes and features of checked rows, each computed when it is asked for."""
        return NeuralOutputs(self, rows)

    @abstractmethod
    def _auto_layers(self, encoder: Backbone) -> Layers:
        """Return what ``trainable_layers="auto"`` means for this model and device."""

    def resolve_trainable_layers(self) -> Layers:
        """Return the layers that a fit would train: what ``"auto"`` means on this device."""
        return self._new_mode().layers

    def new_encoder(self, other_model: str | os.PathLike[str] | None = None) -> Backbone:
        """Return the encoder that the parameters describe. It loads no weights yet."""
        name = self.model if other_model is None else other_model
        # A loaded committee goes on with the copy of the model that it was saved with.
        saved: Pretrained | None = getattr(self, "_saved_model", None)
        model = saved if saved and saved.name == name and saved.folder.is_dir() else name
        options = {option: getattr(self, option) for option in self._encoder_options}
        return self._encoder_type.load(model, self.cache_dir, self.device, **options)

    _new_encoder = new_encoder

    def _new_mode(self) -> Mode:
        encoder, layers = self.new_encoder(), self.trainable_layers
        return choose_mode(encoder, self._auto_layers(encoder) if layers == "auto" else layers)

    def _prepare(self) -> None:
        self._overrides()
        self._mode = self._new_mode()
        self.trainable_layers_ = self._mode.layers
        logger.info(
            "trainable_layers=%r is %r for %s on %s.",
            self.trainable_layers,
            self.trainable_layers_,
            self.model,
            self._mode.encoder.device,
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
        return not self._mode.shares_one_net

    def _fit_members(self, data: TrainingSet) -> list[NeuralNet]:
        mode, classes = self._mode, self._seen
        inputs, spans = mode.training_inputs(data.X)
        module = mode.new_module(inputs, [split.training for split in data.splits], len(classes))
        targets = objective_for(self.label_kind).targets(data.codes, classes)[:, None]
        if data.weights is not None:
            targets *= torch.from_numpy(data.weights / data.weights.mean())[:, None, None]
        examples = Examples(inputs, spans, targets)
        nets = [data.splits] if mode.shares_one_net else [[split] for split in data.splits]
        training = [examples.for_members([split.training for split in net]) for net in nets]
        held = [examples.for_members([split.validation for split in net]) for net in nets]
        kind = LabelSetRecipes if self.label_kind.is_multi_label else self._recipes
        recipes = kind(len(training[0]), len(classes), stops_early=len(held[0]) > 0)
        settings = (
            objective_for(self.label_kind),
            replace(mode.recipe(recipes), **self._overrides()),
        )
        jobs = zip(training, held, data.seeds, strict=False)
        return self._in_parallel(
            train, [(module, *sets, *settings, mode.encoder.device, seed) for *sets, seed in jobs]
        )

    def _held_by_vote(self, is_held: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if self._mode.shares_one_net:  # All heads vote under one mask, and then under the next.
            return np.tile(is_held, self.n_dropout)
        return super()._held_by_vote(is_held)

    def _member_votes(self, X: Rows) -> Tensor:
        shape = self.label_kind.spans(X).total, self._n_votes, len(self.classes_)
        votes, start = torch.zeros(shape, dtype=torch.float32, device=self._mode.encoder.device), 0
        seeds = self._mask_seeds[: len(self.members_)]  # Heads in one net share their masks.
        for logits in member_logits(self.members_, seeds, self._mode, X):
            part = objective_for(self.label_kind).probabilities(logits)
            votes[start : start + len(part), :, self._seen.tolist()] = part
            start += len(part)
        return votes
