"""A committee of fine-tuned Hugging Face text encoders."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import nn

from modal_bemps.committees import saving
from modal_bemps.committees.base import BaseCommittee, Floats, Lesson
from modal_bemps.inputs.arguments import check_count, check_positive
from modal_bemps.inputs.rows import Rows, check_texts
from modal_bemps.networks.batches import in_chunks
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.encoder import TextEncoder, resolve_layers
from modal_bemps.networks.inference import ask
from modal_bemps.networks.modules import FineTuned, Heads
from modal_bemps.networks.pretrained import DEFAULT_TEXT_MODEL, Pretrained
from modal_bemps.networks.recipes import default_recipe
from modal_bemps.networks.training import Examples, train
from modal_bemps.runtime.devices import Device, resolve_device
from modal_bemps.runtime.seeds import Seed

logger = logging.getLogger(__name__)


class TextCommittee(BaseCommittee):
    """A committee of pretrained text encoders, restarted from those weights at every fit.

    Parameters
    ----------
    model : str or path
        A Hugging Face encoder, by name or as a folder.
    trainable_layers : "auto", "all" or int
        ``"all"`` is the paper's recipe. With k, each member trains its own top k layers over
        one frozen trunk; with 0, only a linear head. What is frozen sees each text once.
        ``"auto"`` is ``"all"`` on a GPU and 1 on a CPU, or 0 outside the BERT family.
    n_members : int
    validation : "dynamic", "constant", "none" or "fixed"
        The rows that members stop early on: each member's own quarter of the labelled rows,
        one quarter for all, none, or ``validation_data``.
    validation_data : (texts, labels), optional
    classes : list, optional
        Every class, including those that no label shows yet.
    n_dropout : int
        The number of fixed dropout masks that each member votes with; 0 is off.
    max_epochs, learning_rate, batch_size : optional
        By default they follow from ``trainable_layers`` and the number of labels.
    max_length : int
        Tokens read per text.
    cache_dir : path or False, optional
        The feature cache's folder, by default in the user's cache. False keeps it in memory.
    device : "auto", "cpu", "cuda" or "cuda:N"
    random_state : int, optional
    n_jobs : int, optional
        Members trained at once, through joblib.

    Attributes
    ----------
    classes_ : array
        The classes, sorted.
    trainable_layers_ : "all" or int
        The mode that was trained.
    members_ : list of skorch.NeuralNet
        One net per member, or one for all the heads when ``trainable_layers_`` is 0.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_TEXT_MODEL,
        *,
        trainable_layers: int | str = "auto",
        n_members: int = 5,
        validation: str = "dynamic",
        validation_data: tuple[Rows, Any] | None = None,
        classes: Any = None,
        n_dropout: int = 0,
        max_epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_length: int = 128,
        cache_dir: CacheDir = None,
        device: Device = "auto",
        random_state: Seed = None,
        n_jobs: int | None = None,
    ) -> None:
        self.model = model
        self.trainable_layers = trainable_layers
        self.n_members = n_members
        self.validation = validation
        self.validation_data = validation_data
        self.classes = classes
        self.n_dropout = n_dropout
        self.max_epochs = max_epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_length = max_length
        self.cache_dir = cache_dir
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs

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
        resolve_device(device)
        committee = cls(device=device, cache_dir=cache_dir)
        saving.restore(committee, Path(folder).expanduser().absolute())
        return committee

    def __sklearn_tags__(self) -> Tags:
        """Rows are strings."""
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def _check_rows(self, X: Rows, name: str = "X") -> list[str]:
        return list(super()._check_rows(check_texts(X, name), name))

    def _new_encoder(self, other_model: str | os.PathLike[str] | None = None) -> TextEncoder:
        """Return the encoder that the parameters describe. It loads no weights yet."""
        device = resolve_device(self.device)
        max_length = check_count("max_length", self.max_length, minimum=3)
        name = self.model if other_model is None else other_model
        # A loaded committee goes on with the copy of the model that it was saved with.
        model: Pretrained | None = getattr(self, "_saved_model", None)
        if model is None or model.name != name or not model.folder.is_dir():
            model = Pretrained.find(name)
        layers = resolve_layers(self.trainable_layers if other_model is None else 0, model, device)
        return TextEncoder(model, layers, max_length, self.cache_dir, device)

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

    def _fit_members(self, lesson: Lesson) -> list[NeuralNet]:
        encoder, n_classes = self._encoder, len(self._seen)
        chunks = in_chunks(lesson.X, "Encoding", encoder.device)
        rows = [row for chunk in chunks for row in encoder.features(chunk)]
        one_hot = torch.from_numpy(lesson.y[:, None] == self._seen).float()
        first = lesson.splits[0]
        recipe = default_recipe(
            encoder.trainable_layers,
            len(rows) if encoder.trainable_layers == 0 else len(first.training),
            stops_early=len(first.validation) > 0,
        )
        recipe = replace(recipe, **self._overrides())
        module: Callable[[], nn.Module] = partial(FineTuned, encoder, n_classes)
        groups = [[split] for split in lesson.splits]
        if encoder.trainable_layers == 0:
            groups = [lesson.splits]
            used = np.unique(np.concatenate([split.training for split in lesson.splits]))
            known = torch.cat([rows[position].cpu() for position in used])
            module = partial(Heads, *Heads.standardisation(known), self.n_members, n_classes)
        jobs = [
            (
                module,
                Examples.shared_by(rows, one_hot, [split.training for split in group]),
                Examples.shared_by(rows, one_hot, [split.validation for split in group]),
                recipe,
                encoder.device,
                seed,
            )
            for group, seed in zip(groups, lesson.seeds, strict=False)
        ]
        return self._in_parallel(train, jobs)

    def _vote(self, X: list[str]) -> Floats:
        return self._vote_on_device(X).cpu().numpy()

    def _vote_on_device(self, X: list[str]) -> torch.Tensor:
        seeds = self._mask_seeds[: len(self.members_)]  # Heads in one net share their masks.
        seen = ask(self.members_, seeds, self._encoder, X)
        votes = seen.new_zeros(len(X), self._n_votes, len(self.classes_))
        votes[..., self._seen.tolist()] = seen
        return votes
