"""What the user docs of each release showed is still there."""

import json
from pathlib import Path

import pytest
from cases import public_interface

INTERFACES = {
    file.parent.name: json.loads(file.read_text())
    for file in sorted(Path(__file__).parent.glob("*/interface.json"))
}
# The files list every member without an underscore. These were in no release's reference, and
# are no part of scikit-learn's or modAL's interface.
INTERNAL = {"backbone", "check_rows", "is_trained", "needs_labels", "outputs"}
CALLS = [
    (release, name)
    for release, released in INTERFACES.items()
    for name in released["calls"]
    if name.rpartition(".")[2] not in INTERNAL
]
COMMANDS = [
    (release, command)
    for release, released in INTERFACES.items()
    for command in released["commands"]
]


@pytest.fixture(scope="module")
def interface():
    return public_interface()


@pytest.mark.parametrize(("release", "name"), CALLS)
def test_a_released_call_keeps_its_arguments(interface, release, name):
    released, today = INTERFACES[release]["calls"][name], interface["calls"][name]
    if name == "modal_bemps.Campaign.create":  # Its default strategy now follows from the model.
        released = [[*a[:2], "None"] if a[0] == "strategy" else a for a in released]
    if name == "modal_bemps.ActiveLearner":  # So does this one.
        released = [[*a[:2], "None"] if a[0] == "query_strategy" else a for a in released]
    assert [argument for argument in released if argument not in today] == []
    positional = [argument for argument in released if argument[1] == "POSITIONAL_OR_KEYWORD"]
    assert today[: len(positional)] == positional
    added = [argument for argument in today if argument not in released]
    assert all(default is not None or kind.startswith("VAR_") for _, kind, default in added)


@pytest.mark.parametrize(("release", "command"), COMMANDS)
def test_a_released_command_keeps_its_flags(interface, release, command):
    released, today = INTERFACES[release]["commands"][command], interface["commands"][command]
    for flag, was in released.items():
        takes_several_files = (command, flag) == ("init", "argument 2")  # One is still enough.
        assert takes_several_files or today[flag]["nargs"] == was["nargs"], flag
        assert set(today[flag]["choices"]) >= set(was["choices"]), flag
    required = {flag for flag, now in today.items() if now["required"]}
    assert required <= {flag for flag, was in released.items() if was["required"]}
