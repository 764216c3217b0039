"""The folders show the design: a module imports only from its own part and those above it."""

import ast
from pathlib import Path

import pytest

import modal_bemps

LAYERS = [
    {"runtime"},
    {"rows"},
    {"tables", "scoring"},
    {"labels"},
    {"networks"},
    {"adapters"},
    {"fewshot"},
    {"committees", "strategies"},  # Neither knows the other.
    {"learner", "stopping"},
    {"experiments", "campaign"},
    {"web"},
    {"cli"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
PACKAGE = Path(modal_bemps.__file__).parent
MODULES = [
    file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py") if file != PACKAGE / "__init__.py"
]


def imports(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_point_upwards(module):
    own = module.parts[0].removesuffix(".py")
    for package, *path in imports(module):
        if package == "modal_bemps":
            assert path, "a bare import would escape this check"
            part = path[0]
            assert part == own or DEPTH[part] < DEPTH[own]
        elif DEPTH[own] <= DEPTH["labels"]:
            assert package not in ("modAL", "skorch", "transformers")


@pytest.mark.parametrize("module", [m for m in MODULES if m.parts[0] in ("web", "cli")], ids=str)
def test_the_page_and_the_terminal_never_open_the_store(module):
    for path in imports(module):
        assert path[0] != "sqlite3"
        assert "campaign" not in path or not {"store", "open_store", "Store"} & set(path)
