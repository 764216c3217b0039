"""What the committees of pretrained encoders share. A subclass names its encoder."""

import logging
import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import Tensor

from modal_bemps.adapters.protocol import COMMITTEE_TRAITS
from modal_bemps.committees import saving
from modal_bemps.committees.base import BaseCommittee, TrainingSet
from modal_bemps.committees.splits import Split
from modal_bemps.networks.backbone import Backbone, concatenate
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.modes import (
    Layers,
    Mode,
    choose_mode,
    last_layer_input,
    last_layer_output,
    member_logits,
)
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.recipes import LabelSetRecipes, Recipes, objective_for
from modal_bemps.networks.text import TextBackbone
from modal_bemps.networks.training import Examples, train
from modal_bemps.rows.containers import Positions, Rows
from modal_bemps.rows.sampling import max_rows_to_encode
from modal_bemps.runtime.arguments import check_count, check_positive
from modal_bemps.runtime.devices import Device, resolve_device

logger = logging.getLogger(__name__)

_RECIPE_CHECKS: dict[str, Callable[[str, object], float]] = {
    "max_epochs": check_count,
    "learning_rate": check_positive,
    "batch_size": check_count,
}
"""The parameters that replace a training recipe's values."""


class NeuralCommittee(BaseCommittee):
    """A committee whose members restart from a pretrained encoder's weights at every fit."""

    model: str | os.PathLike[str]
    trainable_layers: int | str
    cache_dir: CacheDir
    device: Device

    traits = replace(COMMITTEE_TRAITS, has_encoder=True)
    saved_as: ClassVar[str]
    """The class's name in a saved folder. A user's subclass inherits it."""
    _encoder_type: ClassVar[type[Backbone]]
    _encoder_options: ClassVar[tuple[str, ...]] = ()
    """The subclass's parameters that its encoder takes."""
    _encoder_keys: ClassVar[tuple[str, ...]]
    """The encoder's settings in a saved folder."""
    _recipes: ClassVar[type[Recipes]] = Recipes
    _saved_model: Pretrained | None = None
    """After ``load``, the copy of the pretrained model that the committee was saved with."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fitted committee, with its pretrained model, as safetensors and JSON.

        An earlier save in ``folder`` is replaced in one step, or not at all.
        """
        check_is_fitted(self, "members_")
        state = saving.NeuralState(
            self._mode, self.label_kind, self.classes_, self._seen, self._mask_seeds, self.members_
        )
        saving.save(self, state, self._encoder_keys, Path(folder).expanduser())

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: Device = "auto", cache_dir: CacheDir = None
    ) -> Self:
        """Read a saved committee onto ``device``. It needs no network and runs no stored code."""
        committee = cls(device=device, cache_dir=cache_dir)
        path = Path(folder).expanduser().absolute()
        committee._restore(saving.load(committee, cls._encoder_type, cls._encoder_keys, path))
        return committee

    def resolve_trainable_layers(self) -> Layers:
        """Return the layers that a fit would train: what ``"auto"`` means on this device."""
        return self._new_mode().layers

    def new_encoder(self, other_model: str | os.PathLike[str] | None = None) -> Backbone:
        """Return the encoder that the parameters describe. It loads no weights yet."""
        name = self.model if other_model is None else other_model
        saved = self._saved_model
        model = saved if saved and saved.name == name and saved.folder.is_dir() else name
        options = {option: getattr(self, option) for option in self._encoder_options}
        return self._encoder_type.load(model, self.cache_dir, self.device, **options)

    def __sklearn_tags__(self) -> Tags:
        """Rows are strings, or lists or paths made of them."""
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags

    # The model protocol.

    @property
    def compute_device(self) -> torch.device:
        """Where the members run."""
        return self._mode.encoder.device

    def encoding_limit(self, rows: Rows, *, is_cold: bool) -> int | None:
        """Limit only the cold start. The paper's strategies then score the whole pool."""
        if not is_cold:
            return None
        return max_rows_to_encode(0, on_gpu=resolve_device(self.device).type == "cuda")

    def features(self, rows: Rows, items: Positions | None = None) -> Any:
        """Return the input of the first net's last linear layer, for all items or for some."""
        return self._last_layer_input(rows, items).cpu().numpy()

    def last_layer(self, rows: Rows) -> tuple[Any, Any]:
        """Return the first net's mean vote, and its features."""
        features = self._last_layer_input(rows, None)
        logits = last_layer_output(self.members_[0], features)
        vote = objective_for(self.label_kind).probabilities(logits).mean(1)
        return vote.cpu().numpy(), features.cpu().numpy()

    def embeddings(self, rows: Rows) -> Tensor:
        """Return the pretrained encoder's mean state for each row."""
        return concatenate(self._new_mode().embeddings(rows), len(rows))

    def text_encoder(self, name: str | os.PathLike[str] | None) -> TextBackbone:
        """Return the pretrained encoder, or the named one with the same settings."""
        if self._encoder_type is not TextBackbone:
            raise TypeError(
                "ALPS is for text only, and for whole texts: it can't serve this "
                f"{type(self).__name__}. Use BEMPS or margin sampling."
            )
        return cast(TextBackbone, self.new_encoder(name))

    # What a subclass provides.

    @abstractmethod
    def _auto_layers(self, encoder: Backbone) -> Layers:
        """Return what ``trainable_layers="auto"`` means for this model and device."""

    # Fitting and voting.

    def _new_mode(self) -> Mode:
        encoder = self.new_encoder()
        is_auto = self.trainable_layers == "auto"
        layers = self._auto_layers(encoder) if is_auto else self.trainable_layers
        return choose_mode(encoder, layers)

    def _restore(self, state: saving.NeuralState) -> None:
        self._mode = state.mode
        self._saved_model = state.mode.encoder.model
        self._label_kind = state.label_kind
        self._seen = state.seen
        self._mask_seeds = state.mask_seeds
        self.trainable_layers_ = state.mode.layers
        self.classes_ = state.classes
        self.members_ = state.nets

    def _prepare(self) -> None:
        self._recipe_changes()  # Checks them.
        self._mode = self._new_mode()
        self.trainable_layers_ = self._mode.layers
        logger.info(
            "trainable_layers=%r is %r for %s on %s.",
            self.trainable_layers,
            self.trainable_layers_,
            self.model,
            self.compute_device,
        )

    def _recipe_changes(self) -> dict[str, Any]:
        """Return the checked training parameters that the user has set."""
        changes = {}
        for name, check in _RECIPE_CHECKS.items():
            value = getattr(self, name)
            if value is not None:
                changes[name] = check(name, value)
        return changes

    def _is_stochastic(self) -> bool:
        return not self._mode.shares_one_net

    def _fit_members(self, data: TrainingSet) -> list[NeuralNet]:
        mode = self._mode
        objective = objective_for(self.label_kind)
        n_outputs = len(self._seen)
        inputs, spans = mode.training_inputs(data.X)
        module = mode.new_module(inputs, [split.training for split in data.splits], n_outputs)
        targets = objective.targets(data.codes, self._seen)[:, None]
        if data.weights is not None:
            targets *= torch.from_numpy(data.weights / data.weights.mean())[:, None, None]
        examples = Examples(inputs, spans, targets)

        splits_by_net = [data.splits] if mode.shares_one_net else [[split] for split in data.splits]
        sets = [_training_and_held(examples, net_splits) for net_splits in splits_by_net]
        first_training, first_held = sets[0]
        recipes_type = LabelSetRecipes if self.label_kind.is_multi_label else self._recipes
        recipes = recipes_type(len(first_training), n_outputs, stops_early=len(first_held) > 0)
        recipe = replace(mode.recipe(recipes), **self._recipe_changes())
        jobs = [
            (module, training, held, objective, recipe, self.compute_device, seed)
            for (training, held), seed in zip(sets, data.seeds, strict=False)
        ]
        return self._in_parallel(train, jobs)

    def _held_by_vote(self, is_held: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if self._mode.shares_one_net:  # All heads vote under one mask, and then under the next.
            return np.tile(is_held, self.n_dropout)
        return super()._held_by_vote(is_held)

    def _trained_votes(self, X: Rows) -> Tensor:
        objective = objective_for(self.label_kind)
        shape = self.label_kind.spans(X).total, self._n_votes, len(self.classes_)
        votes = torch.zeros(shape, dtype=torch.float32, device=self.compute_device)
        mask_seeds = self._mask_seeds[: len(self.members_)]  # Heads in one net share their masks.
        start = 0
        for logits in member_logits(self.members_, mask_seeds, self._mode, X):
            stop = start + len(logits)
            votes[start:stop, :, self._seen.tolist()] = objective.probabilities(logits)
            start = stop
        return votes

    def _last_layer_input(self, rows: Rows, items: Positions | None) -> Tensor:
        if items is None:
            items = np.arange(self.label_kind.spans(rows).total)
        return last_layer_input(self.members_[0], self._mode, rows, items)


def _training_and_held(examples: Examples, splits: list[Split]) -> tuple[Examples, Examples]:
    """Return the two sets of one net, whose members have these splits."""
    training = examples.for_members([split.training for split in splits])
    held = examples.for_members([split.validation for split in splits])
    return training, held
