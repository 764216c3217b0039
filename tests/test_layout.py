"""The folders show the design: a module imports only from its own part and those above it."""

import ast
from graphlib import TopologicalSorter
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


def test_no_import_cycle():
    """Imports inside functions, and those for type checkers, count too."""
    names = {module.with_suffix("").parts: module for module in MODULES}

    def imported(module):
        paths = [tuple(path) for package, *path in imports(module) if package == "modal_bemps"]
        return {name for path in paths for name in (path, path[:-1]) if name in names}

    graph = {name: imported(module) for name, module in names.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_private_names_stay_in_their_module(module):
    """A subclass may use its own private attributes, wherever its base class is."""

    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    assert not [name for path in imports(module) for name in path if is_private(name)]
    nodes = list(ast.walk(ast.parse((PACKAGE / module).read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")
    }
    own |= {"_replace", "_asdict", "_fields", "_make", "_exit"}  # Public in the standard library.
    own |= {"_y_train_std"}  # scikit-learn's Gaussian process has no public name for its scale.
    assert not {node.attr for node in attributes if is_private(node.attr)} - own
