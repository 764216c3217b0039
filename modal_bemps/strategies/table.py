"""The strategies' short names, as command lines and stored files spell them."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

from modal_bemps.runtime.arguments import check_choice

STRATEGIES = {
    "cover": "bemps_cover",
    "coremse": "bemps_coremse",
    "corelog": "bemps_corelog",
    "random": "random_sampling",
    "entropy": "max_entropy_sampling",
    "margin": "margin_sampling",
    "bald": "bald_sampling",
    "mocu": "mocu_sampling",
    "wmocu": "wmocu_sampling",
    "badge": "badge_sampling",
    "alps": "alps_sampling",
    "herding": "herding_sampling",
}
DEFAULT_STRATEGY = "cover"


def strategy_named(name: str) -> Callable[..., Any]:
    """Return the function. Only this call imports torch, so that listing the names is instant."""
    function = STRATEGIES[check_choice("strategy", name, list(STRATEGIES))]
    return getattr(import_module("modal_bemps"), function)


def labelled_argument(strategy: Callable[..., Any], rows: Any) -> dict[str, Any]:
    """Return the labelled rows as a keyword, if the strategy takes them and has none bound."""
    parameter = inspect.signature(strategy).parameters.get("X_labelled")
    is_open = parameter is not None and (
        parameter.default is None or parameter.default is parameter.empty
    )
    return {"X_labelled": rows} if is_open else {}


def public_name(function: object) -> str | None:
    """Return the name that the package exports a strategy by, wherever and however it is made."""
    package = import_module("modal_bemps")
    names = (*STRATEGIES.values(), "bemps_sampling", "expected_gain")
    return next((name for name in names if getattr(package, name) is function), None)
