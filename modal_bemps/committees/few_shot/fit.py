"""All that a few-shot model has learned."""

from dataclasses import dataclass
from functools import cached_property

from modal_bemps.committees.few_shot.views import Kind
from modal_bemps.inputs.labels import Labels
from modal_bemps.posterior.draws import Draws
from modal_bemps.posterior.model import Posterior
from modal_bemps.targets.base import Target


@dataclass(frozen=True)
class Fit:
    """It never changes: a new fit replaces it whole."""

    kind: Kind
    target: Target
    classes: Labels
    n_labels: int
    is_trained: bool
    posterior: Posterior
    n_members: int
    seed: int

    @cached_property
    def draws(self) -> Draws:
        """The members. Most strategies never ask for them."""
        return Draws(self.posterior, self.n_members, self.seed)
