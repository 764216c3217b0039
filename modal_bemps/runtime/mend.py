"""Mending the one call that stops modAL from fitting on current scikit-learn.

modAL passes ``force_all_finite`` to ``check_X_y``, and scikit-learn 1.8 removed that argument.
Only modAL's own references to the function are replaced; scikit-learn is left alone.
"""

import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_CALLERS = ("modAL.models.base", "modAL.models.learners")


def mend_modal() -> None:
    """Mend modAL now if it is imported, and otherwise as it is, since importing it is slow."""
    if all(name in sys.modules for name in _CALLERS):
        for name in _CALLERS:
            _mend(sys.modules[name])
    else:
        sys.meta_path.insert(0, _MendOnImport())


class _MendOnImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CALLERS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _MendOnImport))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_mend(module: ModuleType) -> None:
                execute(module)
                if module.__name__ in _CALLERS:
                    _mend(module)

            spec.loader.exec_module = execute_and_mend  # type: ignore[method-assign]
        return spec


def _mend(module: ModuleType) -> None:
    check = vars(module).get("check_X_y")
    if check is None or "force_all_finite" in inspect.signature(check).parameters:
        return

    def check_X_y(X: Any, y: Any, *, force_all_finite: bool = True, **options: Any) -> Any:
        return check(X, y, ensure_all_finite=force_all_finite, **options)

    vars(module)["check_X_y"] = check_X_y
