"""Patches for the calls in modAL's learners that fail on current scikit-learn and pandas.

Only names inside modAL's two learner modules are replaced, and calls that work are left alone.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES = ("modAL.models.base", "modAL.models.learners")


def patch_modal() -> None:
    """Patch modAL now if it is imported, and otherwise on its import, which is slow."""
    if all(name in sys.modules for name in _MODULES):
        for name in _MODULES:
            _patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _PatchOnImport())


class _PatchOnImport:
    """An import finder that lets the others find modAL's modules, and patches them once run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        spec = _find_with_others(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ in _MODULES:
                    _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _find_with_others(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    others = [finder for finder in sys.meta_path if not isinstance(finder, _PatchOnImport)]
    for finder in others:
        spec = finder.find_spec(name, path)
        if spec is not None:
            return spec
    return None


def _patch(module: ModuleType) -> None:
    names = vars(module)
    check = names.get("check_X_y")
    if check and "force_all_finite" not in inspect.signature(check).parameters:
        names["check_X_y"] = partial(_check_X_y, check)
    stack = names.get("data_vstack")
    if stack:
        names["data_vstack"] = partial(_data_vstack, stack)
    # scikit-learn's repr reads every argument of __init__ back, and modAL doesn't keep this one.
    names["BaseLearner"].bootstrap_init = False


def _check_X_y(
    check: Callable[..., Any], X: Any, y: Any, *, force_all_finite: bool = True, **options: Any
) -> Any:
    """Call ``check`` with the argument's new name. scikit-learn 1.8 removed the old one."""
    return check(X, y, ensure_all_finite=force_all_finite, **options)


def _data_vstack(stack: Callable[..., Any], blocks: Sequence[Any]) -> Any:
    """Join what modAL can't: a Series, or DataFrames, whose ``append`` pandas 2 removed."""
    from modal_bemps.rows.containers import as_rows, join

    try:
        return stack(blocks)
    except (AttributeError, TypeError):
        return join(*map(as_rows, blocks))
