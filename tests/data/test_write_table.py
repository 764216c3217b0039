"""Text stays text in every format that we write."""

import csv

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from modal_bemps.data.tables import read_table
from modal_bemps.data.writing import write_table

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
    assert read_table(file).to_dict("list") == table_of(texts).to_dict("list")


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
