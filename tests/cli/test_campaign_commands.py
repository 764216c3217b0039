"""The commands as people run them: in a terminal, killed, on a full disk and two at once."""

import io
import json
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from commands import command, disk_full_at, killed_after, posix, run
from wcwidth import width

from modal_bemps import Campaign
from modal_bemps.campaign.keys import new_keys
from modal_bemps.cli.key_handler import KeyHandler, Keypad
from modal_bemps.cli.labelling import draw
from modal_bemps.cli.main import main

MANY = [f"class_number_{number}_of_seventy_seven" for number in range(1, 78)]
HOSTILE = "\x1b]0;title\x07\x1b[41m[bold]<b>x</b>\x9b2J\u202e"


def start(folder, n_rows=8, classes=("a", "b", "c"), text="text", **options):
    table = pd.DataFrame({"text": [f"{text} {row}" for row in range(n_rows)]})
    options = {"strategy": "random", "batch_size": 5, "fine_tune": True} | options
    return Campaign.create(folder, table, classes=classes, **options)


def write_sheet(file, ids, label="a"):
    pd.DataFrame({"id": ids, "label": label}).to_csv(file, index=False)
    return file


def labels_of(campaign, ids):
    return campaign.export().set_index("id").label[list(ids)].tolist()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_from_a_file_to_an_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_bytes("Key;Body\r\n007;=café\r\n008;NA\r\n".encode("cp1252"))
    columns = ["--id-column", "key", "--text-column", "body", "--strategy", "random"]
    assert main(["init", "c", "t.csv", "--classes", 'a, "b, c"', *columns]) == 0
    assert capsys.readouterr().err.startswith("note: t.csv is not UTF-8")
    assert main(["next", "c", "--output", "batch.csv"]) == 0
    assert "007,'=café," in (tmp_path / "batch.csv").read_text("utf-8-sig")
    assert main(["add", "c", str(write_sheet("batch.csv", [7], "new"))]) == 1
    assert "row 2: the label 'new' is not a class" in capsys.readouterr().err
    assert main(["update", "c", "--add-classes", "new"]) == 0
    assert main(["add", "c", "batch.csv"]) == 0
    assert main(["add", "c", str(write_sheet("batch.csv", [7], "b, c"))]) == 0
    assert "Changed id 007: new -> b, c" in capsys.readouterr().out
    assert main(["export", "c", "--output", "out.csv", "--no-formula-guard"]) == 0
    expected = 'Key,Body,label\n007,=café,"b, c"\n008,NA,\n'
    assert (tmp_path / "out.csv").read_text("utf-8-sig") == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("init d none.csv", "none.csv: No such file"),
        ("init c/campaign.sqlite d", "is a file. Name the campaign's folder"),
        ("status none", "holds no campaign"),
        ("next c --output batch.txt", "extension"),
        ("export c --output none/out.csv", "no folder"),
        ("label c --id 99", "not in this campaign"),
    ],
)
def test_errors_are_one_message(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    start("c")
    assert main(arguments.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert cause in error


def test_the_options_for_awkward_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.tsv").write_text('-1\t"Best TV ever\n1\tI got the 55"\n')
    reading = "--no-header --no-quotes --label-column 1"
    assert main(f"init c t.tsv {reading} --classes -1,0,1".split()) == 0
    assert main(["update", "c", "--add-classes", "-2,2"]) == 0
    with pd.ExcelWriter("b.xlsx") as book:
        for name, label in [("Ann", 0), ("Bob", -2)]:
            pd.DataFrame({"id": [2], "label": label}).to_excel(book, sheet_name=name, index=False)
    assert main(["add", "c", "b.xlsx", "--sheet", "Bob"]) == 0
    assert main(["export", "c", "-o", "b.xlsx"]) == 1
    assert main(["export", "c", "-o", "b.xlsx", "--force"]) == 0
    table = pd.read_excel("b.xlsx", dtype=str, engine="openpyxl")
    assert table.label.tolist() == ["-1", "-2"]
    assert table.text.tolist() == ['"Best TV ever', 'I got the 55"']


def test_only_what_is_needed_is_imported(tmp_path):
    start(tmp_path / "c").next()
    watch = "import atexit, json; atexit.register(lambda: print(json.dumps(list(sys.modules))))"
    for arguments, unwanted in [
        (["--help"], {"torch", "sklearn", "pandas"}),
        (["status", tmp_path / "c"], {"torch", "sklearn"}),
        (["next", tmp_path / "c", "-o", tmp_path / "b.csv"], {"torch", "sklearn"}),
    ]:
        result = run(*arguments, before=watch)
        assert result.returncode == 0
        assert not unwanted & set(json.loads(result.stdout.splitlines()[-1]))


@pytest.mark.parametrize(
    ("classes", "keys", "expected"),
    [
        ("abc", "1\n2u3sx9q", ["a", "c", None, None]),
        ("abc", "12uuu3", ["c", None, None, None]),
        (MANY[:12], "1C", [MANY[0], MANY[11], None, None]),
        (MANY, "0177/q\n\b\b/number_42\n99s", [MANY[0], MANY[76], MANY[41], None]),
    ],
)
def test_keys(tmp_path, classes, keys, expected):
    campaign = start(tmp_path, classes=list(classes))
    ids, session = campaign.next().id, KeyHandler(campaign)
    for key in keys:
        session.press({"\n": "enter", "\b": "backspace"}.get(key, key))
    assert labels_of(campaign, ids[:4]) == expected
    assert campaign.status().n_skipped == keys.count("s")


def test_search_puts_the_best_fit_first():
    keypad = Keypad(new_keys(["activate_my_card", "card_arrival_time", "card_arrival"], []))
    for typed, name in [("/card ar", "card_arrival_time"), ("/Card_arrival", "card_arrival")]:
        assert [keypad.press(key) for key in [*typed, "enter"]][-1] == name


def test_label_goes_on_to_the_next_batch_and_corrects(tmp_path, monkeypatch, capsys):
    campaign = start(tmp_path, text=HOSTILE)
    monkeypatch.setattr(sys, "stdin", io.StringIO("1111su1111"))
    assert main(["label", str(tmp_path)]) == 0
    assert campaign.status().counts["a"] == 8
    monkeypatch.setattr(sys, "stdin", io.StringIO("2"))
    assert main(["label", str(tmp_path), "--id", "3"]) == 0
    said = capsys.readouterr().out
    assert "Changed id 3: a -> b" in said
    assert r"\x1b[41m[bold]<b>x</b>\x9b2J\u202e" in said
    assert said.replace("\n", "").isprintable()


def test_undo_restores_another_persons_label(tmp_path):
    campaign = start(tmp_path)
    first, session = campaign.next().id[0], KeyHandler(campaign)
    campaign.label(first, "b")
    session.press("1")
    assert "answered meanwhile" in session.message
    assert (session.current, labels_of(campaign, [first])) == ("b", ["b"])
    session.press("1")
    assert session.message == f"Changed id {first}: b -> a"
    session.press("u")
    assert labels_of(campaign, [first]) == ["b"]


def test_undo_keeps_a_later_correction(tmp_path):
    campaign = start(tmp_path)
    first, session = campaign.next().id[0], KeyHandler(campaign)
    session.press("1")
    campaign.label(first, "b")
    session.press("u")
    assert labels_of(campaign, [first]) == ["b"]


@pytest.mark.parametrize(("columns", "lines"), [(80, 24), (40, 12), (200, 60)])
def test_every_class_and_word_can_be_seen(tmp_path, columns, lines):
    words = [f"w{number}" for number in range(300)]
    campaign = start(tmp_path, classes=MANY, text=" 語 ".join(words))
    campaign.next()
    session, seen = KeyHandler(campaign), set()
    for _ in range(40):
        frame = [line for _style, line in draw(session, columns, lines)]
        assert len(frame) <= lines
        assert max(map(width, frame)) < columns
        seen.update(" ".join(frame).split())
        session.press("tab")
        session.press("down")
    assert seen >= {*MANY, *words}


@posix
def test_kill_during_label_in_a_terminal(tmp_path, monkeypatch):
    pexpect = pytest.importorskip("pexpect")
    monkeypatch.setenv("TERM", "xterm")
    campaign = start(tmp_path, text=HOSTILE)
    ids, line = campaign.next().id.tolist(), command("label", tmp_path)
    with pexpect.spawn(line[0], line[1:], timeout=120, encoding="utf-8") as child:
        child.send("3")  # Before any text is shown, so it must not count.
        child.expect("quit")
        assert "[bold]<b>x</b>" in child.before
        assert not any(code in child.before for code in ("\x1b]0;", "\x1b[41m", "\x9b", "\u202e"))
        child.send("\x1b[200~111\x1b[201~1u2s")  # A paste must not count either.
        wait_for(lambda: campaign.status().n_skipped)
        child.kill(signal.SIGKILL)
    assert labels_of(campaign, ids[:2]) == ["b", None]
    assert campaign.next().id.tolist() == ids[2:]


@posix
def test_kill_during_init_and_add(tmp_path):
    file, folder = tmp_path / "t.txt", tmp_path / "c"
    file.write_text("a\nb\nc\n")
    init = ["init", str(folder), str(file), "--classes", "a,b"]
    assert (
        run(*init, before=killed_after("modal_bemps.campaign.rows", "store_rows")).returncode == -9
    )
    assert main(init) == 0
    campaign = start(tmp_path / "d", n_rows=5000)
    campaign.label(1, "b")
    sheet, stored = (
        write_sheet(tmp_path / "s.csv", range(1, 5001)),
        campaign.folder / "campaign.sqlite",
    )
    # With a small cache, part of the transaction is already in the file when the kill comes.
    spill = (
        "import modal_bemps.campaign.answers as a; r = a.record\n"
        "a.record = lambda s, *rest, **more: (\n"
        "    s._db.execute('PRAGMA cache_size = 1'), r(s, *rest, **more))\n"
    )
    size, kill = stored.stat().st_size, killed_after("modal_bemps.campaign.answers", "record")
    assert run("add", campaign.folder, sheet, before=spill + kill).returncode == -9
    assert stored.stat().st_size > size
    assert campaign.status().counts == {"a": 0, "b": 1, "c": 0}
    assert campaign.add(sheet).labelled == 4999


@posix
def test_kill_during_export(tmp_path):
    campaign = start(tmp_path / "c")
    kill = killed_after("modal_bemps.tables.writing", "_write_delimited")
    assert run("export", campaign.folder, "-o", tmp_path / "a.csv", before=kill).returncode == -9
    assert list(tmp_path.glob(".partial-*"))
    campaign.export(tmp_path / "b.csv")
    assert {file.name for file in tmp_path.iterdir()} == {"b.csv", "c"}


@posix
def test_kill_during_training(tmp_path, tiny_model):
    campaign = start(tmp_path / "c", model=tiny_model(), strategy="cover")
    campaign.add(pd.DataFrame({"id": [1, 2], "label": ["a", "b"]}))
    kill = killed_after("modal_bemps.committees.neural", "train")
    assert run("next", campaign.folder, "-o", tmp_path / "b.csv", before=kill).returncode == -9
    assert (campaign.status().n_labelled, campaign.status().n_pending) == (2, 0)
    assert len(campaign.next()) == 5


@posix
def test_a_full_disk(tmp_path):
    campaign = start(tmp_path / "c", n_rows=5000)
    campaign.next()
    campaign.label(1, "b")
    sheet, old = (
        write_sheet(tmp_path / "s.csv", range(1, 5001)),
        campaign.export(tmp_path / "o.csv"),
    )
    size = (campaign.folder / "campaign.sqlite").stat().st_size
    for limit, arguments in [
        (size, ["add", campaign.folder, sheet]),
        (100, ["label", campaign.folder]),
        (9000, ["export", campaign.folder, "-o", tmp_path / "o.csv"]),
        (9000, ["export", campaign.folder, "-o", tmp_path / "o.xlsx"]),
        (9000, ["init", tmp_path / "d", tmp_path / "o.csv", "--classes", "a,b"]),
    ]:
        result = run(*arguments, before=disk_full_at(limit), keys="1")
        assert result.returncode == 1
        assert result.stderr.startswith("error: Cannot ")
        assert "Traceback" not in result.stderr
    assert campaign.export().equals(old)
    assert len(pd.read_csv(tmp_path / "o.csv")) == 5000
    assert not [*tmp_path.rglob("*partial*"), *tmp_path.glob("d/*.sqlite")]


def test_two_commands_at_once(tmp_path):
    (tmp_path / "t.txt").write_text("text\n" * 4000)
    init = command("init", tmp_path / "c", tmp_path / "t.txt", "--classes", "a,b")
    assert sorted(child.wait() for child in [subprocess.Popen(init) for _ in "ab"]) == [0, 1]
    sheets = [write_sheet(tmp_path / f"{name}.csv", range(1, 4001), name) for name in "ab"]
    with closing(sqlite3.connect(tmp_path / "c/campaign.sqlite", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")  # Holds both back, so that they start together.
        lines = [command("add", tmp_path / "c", sheet) for sheet in sheets]
        children = [subprocess.Popen(line, stdout=subprocess.DEVNULL) for line in lines]
        time.sleep(2)
    assert [child.wait() for child in children] == [0, 0]
    assert sorted(Campaign(tmp_path / "c").status().counts.values()) == [0, 4000]


@pytest.mark.parametrize(
    ("classes", "keys", "expected"),
    [
        (["0", "1", "2"], "102", ["1", "0", "2"]),
        (["0.0", "1.0"], "10", ["1.0", "0.0"]),
        (["1.0", "1"], "12", ["1", "1.0"]),
        (["other", "10", "1"], "123", ["1", "other", "10"]),
        (sorted(map(str, range(77))), "000276", ["0", "2", "76"]),
    ],
)
def test_a_number_as_a_class_is_its_own_key(classes, keys, expected):
    keypad = Keypad(new_keys(classes, taken=[]))
    assert list(keypad.matches()) == classes
    assert list(filter(None, map(keypad.press, keys))) == expected
