"""How the command line reads its arguments, and how it ends."""

import os
import signal
import subprocess
from importlib.metadata import version

import pandas as pd
import pytest
from commands import command, posix, run

from modal_bemps import Campaign
from modal_bemps.cli.main import cli, main
from modal_bemps.cli.options import typed


def options_of(line):
    name, *arguments = line.split()
    context = cli.commands[name].make_context(name, arguments, **cli.context_settings)
    return typed(context.params)


@pytest.fixture
def folder(tmp_path):
    Campaign.create(tmp_path, pd.DataFrame({"text": ["x", "y"]}), classes=["a", "b"])
    return str(tmp_path)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("experiment d --seeds 0 1 2 --jobs -1", {"seeds": [0, 1, 2], "n_jobs": -1}),
        ("experiment --seeds 0 1 --rounds 2 d", {"seeds": [0, 1], "folder": "d"}),
        ("experiment --seeds 0 1 -- -d", {"seeds": [0, 1], "folder": "-d"}),
        ("experiment --seeds=0 d", {"seeds": [0], "folder": "d"}),
        ("experiment d --seeds 0 1 --seeds 2", {"seeds": [0, 1, 2]}),
        ("experiment d --trainable-layers 0", {"trainable_layers": 0}),
        ("experiment d --trainable-layers all", {"trainable_layers": "all"}),
        ("report d --models a b -o out", {"models": ["a", "b"], "output": "out"}),
        ("init d f --text-column a --text-column b", {"text_column": ["a", "b"]}),
        ("init d f --classes -1,0 --no-header", {"classes": ["-1", "0"], "header": False}),
        ("init d f --no-quotes --fine-tune", {"quotes": False, "fine_tune": True}),
        ("update d --no-fine-tune --find=", {"fine_tune": False, "find": ""}),
        ("label d --name=--checks", {"name": "--checks", "checks": False}),
        ("search d a -n 3 b", {"words": ["a", "b"], "n": 3, "formula_guard": True}),
        ("search d --no-formula-guard -- -n", {"words": ["-n"], "formula_guard": False}),
    ],
)
def test_arguments_are_read(line, expected):
    options = options_of(line)
    assert {name: options[name] for name in expected} == expected


def test_a_switch_that_was_not_typed_is_left_to_the_library():
    assert options_of("init d f") == {"folder": "d", "files": ["f"]}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Commands:"),
        ("stat d", "No such command 'stat'"),
        ("export d", "--output"),
        ("experiment d --seeds", "'--seeds' requires an argument"),
        ("experiment d --seeds 0 x", "'x' is not a valid integer"),
        ("experiment d --strategies random best", "'best' is not one of"),
        ("experiment d --datasets --file=f.csv", "'--datasets' requires an argument"),
        ("update d --skipped-as --reopen-skipped", "'--skipped-as' requires an argument"),
    ],
)
def test_a_usage_error_has_status_2(capsys, line, cause):
    assert main(line.split()) == 2
    said = capsys.readouterr()
    assert cause in said.err
    assert not said.out


@pytest.mark.parametrize("line", ["{}", "status d {}", "status d --{}", "search d -n {}"])
def test_a_usage_error_cannot_act_on_the_terminal(capsys, line):
    assert main(line.format("\x1b]0;title\x07\x9b2J\u202e").split()) == 2
    error = capsys.readouterr().err
    assert r"\x1b]0;title" in error
    assert error.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", cli.commands)
def test_the_help_lists_every_option(capsys, name):
    assert main([name, "-h"]) == 0
    text = capsys.readouterr().out
    for param in cli.commands[name].params:
        assert param.help
        assert all(flag in text for flag in param.opts if flag.startswith("-"))


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"modal-bemps, version {version('modal_bemps')}\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("exp", ["plain,export", "plain,experiment"]),
        ("init d f --strategy core", ["plain,coremse", "plain,corelog"]),
        ("experiment d --seeds 0 1 --rou", ["plain,--rounds"]),
        ("add d bat", ["file,bat"]),
    ],
)
def test_completion(monkeypatch, capsys, line, expected):
    monkeypatch.setenv("_MODAL_BEMPS_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"modal-bemps {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert main([]) == 0
    assert sorted(capsys.readouterr().out.split()) == sorted(expected)


def test_an_unexpected_error_is_named(folder, monkeypatch, capsys):
    def fail(*_, **__):
        raise EOFError("The file ends early.")  # Which click alone would take for Ctrl-D.

    monkeypatch.setattr(Campaign, "status", fail)
    assert main(["status", folder]) == 1
    assert capsys.readouterr().err == "error: EOFError: The file ends early.\n"


@posix
def test_ctrl_c(folder):
    interrupt = (
        "import signal; from modal_bemps import Campaign\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "Campaign.status = lambda *a, **k: signal.raise_signal(signal.SIGINT)"
    )
    result = run("status", folder, before=interrupt)
    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, "Stopped.\n")


@posix
def test_a_closed_pipe(folder):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(command("status", folder), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")
