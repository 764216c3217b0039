"""Text stays text in every format that we write, and a file is replaced whole or not at all."""

import csv
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from modal_bemps.runtime.files import atomic_write, sync
from modal_bemps.tables.cells import guarded, unguarded
from modal_bemps.tables.reading import read_table
from modal_bemps.tables.writing import write_table

FORMULAS = ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\t=1", "{=1}"]
PIECES = [*"\r\n\t\0\x1b\"',;=_ <&\u2028\ufeff\uffff", "_x0041", "_x005F", "<r>", "</r>", "NA"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=6).map("".join)


def table_of(texts):
    return pd.DataFrame(
        {"id": [f"{at:03}" for at in range(len(texts))], "text": texts}, dtype=object
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
@given(texts=st.lists(TEXTS, min_size=1, max_size=8))
@example(texts=["_x0041_x0042_", "<r>a&</r>", "a\r\nb", " a ", "_x0041\x01", *FORMULAS])
@example(texts=["\0\0\0"])
def test_any_text_comes_back_exactly(tmp_path_factory, suffix, texts):
    file = tmp_path_factory.getbasetemp() / f"exact.{suffix}"
    write_table(table_of(texts), file, formula_guard=False)
    assert read_table(file, quotes=True).to_dict("list") == table_of(texts).to_dict("list")


def test_csv_is_for_excel_and_holds_no_formula(tmp_path):
    write_table(
        table_of([*FORMULAS[:-1], "-5", "é"]).rename(columns={"id": "=id"}), tmp_path / "t.csv"
    )
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf'=id,text\r\n")
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as stream:
        texts = [row["text"] for row in csv.DictReader(stream)]
    assert texts == [*(f"'{text}" for text in FORMULAS[:-1]), "-5", "é"]


def test_xlsx_holds_text_cells_and_numbers(tmp_path):
    write_table(table_of(FORMULAS).assign(confidence=0.5), tmp_path / "t.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "t.xlsx").active)[1:]
    assert [row[1].value for row in rows] == FORMULAS
    assert {tuple(cell.data_type for cell in row) for row in rows} == {("s", "s", "n")}


def test_a_text_too_long_for_xlsx_is_refused_and_the_old_file_stays(tmp_path):
    file = tmp_path / "t.xlsx"
    write_table(table_of(["old"]), file)
    with pytest.raises(ValueError, match="Row 3 has a cell longer"):
        write_table(table_of(["a", "x" * 32_768]), file)
    assert read_table(file).text.tolist() == ["old"]
    assert list(tmp_path.iterdir()) == [file]


@given(text=TEXTS)
@example(text="'=1")
def test_the_guard_can_be_undone(text):
    assert unguarded(guarded(text)) == text


def test_abandoned_drafts_go_and_a_live_one_stays(tmp_path):
    abandoned = [f".partial-{'a' * 32}", f".partial-{'b' * 32}", f".partial-{'b' * 32}.lock"]
    with atomic_write(tmp_path / "slow.csv") as draft:
        draft.write_text("still writing")
        for name in [*abandoned, f".partial-{'c' * 32}.lock", ".partial-notes"]:
            (tmp_path / name).write_text("half")
            os.utime(tmp_path / name, (0, 0))
        write_table(table_of(["a"]), tmp_path / "t.csv")
    assert (tmp_path / "slow.csv").read_text() == "still writing"
    assert {file.name for file in tmp_path.iterdir()} == {".partial-notes", "slow.csv", "t.csv"}


@pytest.mark.parametrize("n_refusals", [2, 99])
def test_a_file_that_is_open_as_on_windows(tmp_path, monkeypatch, n_refusals):
    file, refusals, replace = tmp_path / "t.csv", iter(range(1, n_refusals + 1)), Path.replace
    write_table(table_of(["old"]), file)

    def refuse(draft, target):
        if next(refusals, None):
            raise PermissionError(13, "Access is denied")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", refuse)
    if n_refusals == 2:
        write_table(table_of(["new"]), file)
    else:
        with pytest.raises(PermissionError, match="such as Excel, close it"):
            write_table(table_of(["new"]), file)
    assert read_table(file).text.tolist() == ["new" if n_refusals == 2 else "old"]
    assert list(tmp_path.iterdir()) == [file]


def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch):
    (tmp_path / "t").touch()
    calls = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _file, command: calls.append(command))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fcntl", fcntl)
        patch.setattr(sys, "platform", "darwin")
        sync(tmp_path / "t")
    assert calls == [51]
