"""The table of strategies: each one's short name, function, needs and line in a report.

Command lines and stored files use the short names. Reading the table imports no torch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, TypeAlias

from modal_bemps.runtime.arguments import check_choice

_DASH_DOT_DOT = (0, (6, 1, 1, 1, 1, 1))

Strategy: TypeAlias = Callable[..., Any]
"""A function ``(learner, X, n_instances)`` that returns positions in X."""

Needs: TypeAlias = Literal[
    "nothing", "probabilities", "features", "gradients", "committee", "posterior", "covariance"
]
"""What a strategy reads from a model.

A committee's votes will do for a "posterior" or a "covariance". Regressors offer only the latter.
"""


@dataclass(frozen=True)
class StrategyInfo:
    """One row of the table."""

    function_name: str
    """The name that the package exports the function by."""
    needs: Needs
    colour: str = ""
    marker: str = ""
    dashes: str | tuple[int, tuple[int, ...]] = "-"
    """In matplotlib's terms. Colour-blind readers can't tell twelve colours apart, so each line
    has its own marker, and similar colours have different dashes."""
    needs_text: bool = False

    @property
    def takes_numbers(self) -> bool:
        """Whether it works with a regressor, on any kind of row."""
        return self.needs in ("nothing", "covariance") and not self.needs_text

    @property
    def function(self) -> Strategy:
        """The strategy itself. This imports torch."""
        return getattr(import_module("modal_bemps"), self.function_name)


STRATEGIES = {
    "cover": StrategyInfo("bemps_cover", "probabilities", "#f0409a", "p"),
    "coremse": StrategyInfo("bemps_coremse", "covariance", "#d02000", "o"),
    "corelog": StrategyInfo("bemps_corelog", "posterior", "#3f90da", "s"),
    "random": StrategyInfo("random_sampling", "nothing", "#000000", "X"),
    "entropy": StrategyInfo("max_entropy_sampling", "probabilities", "#ffa90e", "^", "--"),
    "margin": StrategyInfo("margin_sampling", "probabilities", "#6a1bb0", "D", "--"),
    "bald": StrategyInfo("bald_sampling", "committee", "#909090", "v", "-."),
    "mocu": StrategyInfo("mocu_sampling", "committee", "#7b4a12", "P", ":"),
    "wmocu": StrategyInfo("wmocu_sampling", "committee", "#00d0c0", "<", ":"),
    "badge": StrategyInfo("badge_sampling", "gradients", "#117733", "*", "-."),
    "alps": StrategyInfo("alps_sampling", "nothing", "#a6d000", "h", "--", needs_text=True),
    "herding": StrategyInfo("herding_sampling", "features", "#e0b0ff", ">", _DASH_DOT_DOT),
}
"""Those that commands, campaigns and experiments take by name, in a report's order."""

ALL_STRATEGIES = STRATEGIES | {
    "relevance": StrategyInfo("relevance_sampling", "probabilities"),
    "own rule": StrategyInfo("bemps_sampling", "committee"),
}
"""Also those that a name can't choose, since they need an argument: ``target`` and ``rule``."""


def strategy_named(name: str) -> Strategy:
    """Return the function with this short name."""
    check_choice("strategy", name, list(STRATEGIES))
    return STRATEGIES[name].function


def public_name(function: object) -> str | None:
    """Return the name that the package exports a strategy by, or None if it is none of ours."""
    for strategy in ALL_STRATEGIES.values():
        if strategy.function is function:
            return strategy.function_name
    return None


def labelled_argument(strategy: Strategy, rows: Any) -> dict[str, Any]:
    """Return the labelled rows as a keyword, if the strategy takes them and has none bound."""
    parameter = inspect.signature(strategy).parameters.get("X_labelled")
    if parameter is None:
        return {}
    is_bound = parameter.default is not None and parameter.default is not parameter.empty
    return {} if is_bound else {"X_labelled": rows}
