"""Active learning by expected gain in a proper score (BEMPS), for scikit-learn and modAL."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from modal_bemps.compat.patch import patch_modal as _patch_modal

if TYPE_CHECKING:
    from modal_bemps.campaign.campaign import Campaign as Campaign
    from modal_bemps.committees.classifier import ClassifierCommittee as ClassifierCommittee
    from modal_bemps.committees.image import ImageCommittee as ImageCommittee
    from modal_bemps.committees.text import TextCommittee as TextCommittee
    from modal_bemps.committees.token import TokenCommittee as TokenCommittee
    from modal_bemps.learner import ActiveLearner as ActiveLearner
    from modal_bemps.networks.cache import clear_cache as clear_cache
    from modal_bemps.scoring.gain import expected_gain as expected_gain
    from modal_bemps.strategies.baselines import alps_sampling as alps_sampling
    from modal_bemps.strategies.baselines import badge_sampling as badge_sampling
    from modal_bemps.strategies.baselines import bald_sampling as bald_sampling
    from modal_bemps.strategies.baselines import margin_sampling as margin_sampling
    from modal_bemps.strategies.baselines import max_entropy_sampling as max_entropy_sampling
    from modal_bemps.strategies.baselines import random_sampling as random_sampling
    from modal_bemps.strategies.bemps import bemps_corelog as bemps_corelog
    from modal_bemps.strategies.bemps import bemps_coremse as bemps_coremse
    from modal_bemps.strategies.bemps import bemps_sampling as bemps_sampling
    from modal_bemps.strategies.bemps import mocu_sampling as mocu_sampling
    from modal_bemps.strategies.bemps import wmocu_sampling as wmocu_sampling
    from modal_bemps.strategies.cover import bemps_cover as bemps_cover

# Each name is imported on first use: torch takes seconds, and the command line must not wait.
_HOMES = {
    "Campaign": "campaign.campaign",
    "ClassifierCommittee": "committees.classifier",
    "ImageCommittee": "committees.image",
    "TextCommittee": "committees.text",
    "TokenCommittee": "committees.token",
    "ActiveLearner": "learner",
    "clear_cache": "networks.cache",
    "expected_gain": "scoring.gain",
    "alps_sampling": "strategies.baselines",
    "badge_sampling": "strategies.baselines",
    "bald_sampling": "strategies.baselines",
    "margin_sampling": "strategies.baselines",
    "max_entropy_sampling": "strategies.baselines",
    "random_sampling": "strategies.baselines",
    "bemps_corelog": "strategies.bemps",
    "bemps_coremse": "strategies.bemps",
    "bemps_sampling": "strategies.bemps",
    "mocu_sampling": "strategies.bemps",
    "wmocu_sampling": "strategies.bemps",
    "bemps_cover": "strategies.cover",
}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # So that type checkers still catch a mistyped name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


_patch_modal()
