"""Files as people save them read the same as a clean file, or are refused with the cause."""

import csv
import gzip
import io
import json
import os
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

from modal_bemps.tables import grids
from modal_bemps.tables.columns import find_column
from modal_bemps.tables.reading import read_in_parts, read_table

HEADER = ["id", "text", "label"]
ROWS = [
    ["007", "Café, €5; “twice”", "billing"],
    ["8", "NA", ""],
    ["9", 'Two\nlines, "quoted"', "null"],
]


def delimited(rows=(HEADER, *ROWS), separator=",", ending="\n"):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator=ending).writerows(rows)
    return stream.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read


def workbook(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def ods(rows, more=""):
    cell = '<table:table-cell office:value-type="string">{}</table:table-cell>'.format
    paragraphs = "<text:p>{}</text:p>".format
    rest = '<table:table-cell table:number-columns-repeated="1000"/>'  # As LibreOffice ends a row.
    lines = ["".join(cell(paragraphs(text)) for text in row) + rest for row in rows]
    table = "".join(f"<table:table-row>{line}</table:table-row>" for line in lines) + more
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest></manifest:manifest>")
        archive.writestr("content.xml", f'<table:table table:name="a">{table}</table:table>')
    return stream.getvalue()


EMPTY_ODS_ROWS = (
    '<table:table-row table:number-rows-repeated="1048574"><table:table-cell/></table:table-row>'
)
FAR_ODS_CELL = (
    f'{EMPTY_ODS_ROWS}<table:table-row><table:table-cell table:number-columns-repeated="1000"/>'
    '<table:table-cell office:value-type="float" office:value="1"/></table:table-row>'
)
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SAVED = {
    "clean.csv": delimited(),
    "semicolons.csv": delimited(separator=";"),
    "hint.csv": "sep=;\n" + delimited(separator=";"),
    "tabs.tsv": delimited(separator="\t"),
    "tabs.CSV": delimited(separator="\t"),
    "crlf.csv": delimited(ending="\r\n"),
    "mark.csv": delimited().encode("utf-8-sig"),
    "utf16.csv": delimited().encode("utf-16"),
    "utf16be.csv": ("\ufeff" + delimited()).encode("utf-16-be"),
    "excel-unicode.txt": delimited(separator="\t", ending="\r\n").encode("utf-16"),
    "windows.csv": delimited().encode("cp1252"),
    "title.csv": '"Tickets" of May, June, July, August\n\n' + delimited(separator=";"),
    "title-is-a-name.csv": "Text,,\n" + delimited(),
    "gaps.csv": delimited([[], HEADER, ["", " ", ""], *ROWS, [], ["", "", ""]]),
    "reordered.csv": delimited([row[::-1] for row in (HEADER, *ROWS)]),
    "header.csv": delimited([[" ID", "Text ", " LABEL "], *ROWS]),
    "empty-columns.csv": delimited([["", *row, ""] for row in (HEADER, *ROWS)]),
    "joined.csv": delimited([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "packed.csv.gz": gzip.compress(delimited().encode()),
    "lines.jsonl": "\r\n\r\n".join(json.dumps(dict(zip(HEADER, r, strict=True))) for r in ROWS),
    "utf32.csv": delimited().encode("utf-32"),
    "fenced.csv": f"```csv\n{delimited()}```\n",
    "array.json": json.dumps(RECORDS, indent=1),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "old.xls": Path(__file__).with_name("rows.xls").read_bytes(),
    "open.ods": ods([HEADER, *ROWS], EMPTY_ODS_ROWS),
    "macros.xlsm": workbook(a=[HEADER, *ROWS]),
    "misnamed.xls": workbook(a=[HEADER, *ROWS]),
    "margin.xlsx": workbook(a=[[], *([None, None, *row] for row in (HEADER, *ROWS))]),
    "table.parquet": pd.DataFrame(ROWS, columns=HEADER).set_index("id").to_parquet(),
    "book.xlsx": workbook(notes=[["Read me"]], data=[["May"], [], HEADER, ROWS[0], [], *ROWS[1:]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_as_a_clean_file(read, name, caplog):
    table = read(SAVED[name], name)
    assert table.shape == (3, 3)
    assert table[[find_column(table, name) for name in HEADER]].to_numpy().tolist() == ROWS
    assert ("Windows-1252" in caplog.text) == (name == "windows.csv")


def test_the_notice_shows_a_wrong_code_page(read, caplog):
    read("text\nHello\nDěkuji".encode("cp1250"))
    assert "Line 3 then reads 'Dìkuji'" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Où est l’œuf de Noël ?", "cp1252"),
        ("Größe für Äpfel", "cp1252"),
        ("é", "cp1252"),
        ("¯\\_(ツ)_/¯ ░▒▓█ ©®™ §¶ ÀÁÂÃ", "utf-8"),
        ("àÉîÕüÀéÎõÜ" * 9, "utf-8"),
        ("😀😀 \x1b[0m charset=cp1252 é", "utf-8"),
    ],
)
def test_western_texts_and_any_utf8_are_read(read, text, encoding):
    assert read(text.encode(encoding), "t.txt").text.tolist() == [text]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrules_the_named_encoding(read, encoding):
    assert read("text\né".encode(encoding), encoding="cp1251").text.tolist() == ["é"]


def test_a_named_encoding_is_used_without_a_notice(read, caplog):
    assert read("text\nПривет".encode("cp1251"), encoding="cp1251").text.tolist() == ["Привет"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.txt", 'a, "b"\r\n\r\n NA\u2028c\n', ['a, "b"', " NA\u2028c"]),
        ("t.txt", "I sent mail, text, and post\nb", ["I sent mail, text, and post", "b"]),
        ("t.csv", 'text\na, b\n"c; d"\n"e\nf"\ntext', ["a, b", "c; d", "e\nf", "text"]),
        ("t.tsv", 'id\ttext\n1\t"Good" film\n2\t"bad', ['"Good" film', '"bad']),
        ("t.csv", 'id, text\n1, "a, b"\n2, c', ["a, b", "c"]),
        ("t.csv", "id,text\n1, a\n2, b", [" a", " b"]),
        ("t.csv", "text,id\n" + "x" * 200_000 + ",1", ["x" * 200_000]),
        ("t.xlsx", workbook(a=[["text"], ["=1+1"], ["#N/A"], [7]]), ["=1+1", "#N/A", "7"]),
        ("t.txt", "hello\nsend a\ttext\nbye", ["hello", "send a\ttext", "bye"]),
        ("t.csv", "id,text,label\n1,a, x,\n2,b, y,", ["a", "b"]),
        ("t.csv", "id,text,label\n1,a,x,\n2,b,y", ["a", "b"]),
        ("t.csv", 'text\n"Great" is too much\nfine', ['"Great" is too much', "fine"]),
        ("t.tsv", 'id\ttext\r\n1\t"a\nb\tc"\r\n', ["a\nb\tc"]),
        ("t.txt", "\tindented\n\tlines", ["\tindented", "\tlines"]),
        ("t.json", '["a", "b"]', ["a", "b"]),
    ],
    ids=range(15),
)
def test_texts_are_kept(read, name, content, texts):
    before = csv.field_size_limit()
    assert read(content, name).text.tolist() == texts
    assert csv.field_size_limit() == before


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_texts_that_pandas_saved_as_formulas(tmp_path, engine):
    texts = ["=first", "0", "=last one"]
    pd.DataFrame({"text": texts}).to_excel(tmp_path / "t.xlsx", index=False, engine=engine)
    assert read_table(tmp_path / "t.xlsx").text.tolist() == texts


def test_a_computed_formula_is_its_value(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        book.calc_on_load = False  # As Excel saves it.
        book.add_worksheet().write_column(0, 0, ["text", "=1-1"])
    assert read_table(tmp_path / "t.xlsx").text.tolist() == ["0"]


def test_typed_cells_become_the_text_that_people_see(read):
    line = '{"id": 1234567890123456789, "a": null, "b": true, "c": [1, "é"], "d": 2.0}'
    cells = ["1234567890123456789", "", "true", '[1, "é"]', "2"]
    assert read(line, "t.jsonl").loc[1].tolist() == cells
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None], "Int64"), "text": ["a", "b"]})
    assert read(frame.to_parquet(), "t.parquet").id.tolist() == [str(2**60 + 1), ""]


def test_rows_are_numbered_as_a_spreadsheet_shows_them(read):
    assert read('Title\n\nid,text\n1,"a\nb"\n\n2,c').index.tolist() == [4, 6]


def test_a_value_is_not_taken_for_the_header(read):
    assert list(read("body,kind\nhello,text\nbye,image")) == ["body", "kind"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", 'id,text\n1,a\n2,"open\n3,c\n', "row 3 has a quote that is not closed"),
        ("t.csv", "id,text\n1,a\n2,b,c\n", "row 3 has 3 cells"),
        ("t.csv", "text,text\na,b", "two columns named 'text'"),
        ("t.csv", "id,text\n1,a".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("t.csv", b"id,text\n1,\x81", "line 2 is not valid utf-8"),
        ("t.csv", SAVED["book.xlsx"], "t.csv: "),
        ("t.csv.gz", SAVED["packed.csv.gz"][:-9], "not a whole gzip file"),
        ("t.jsonl", '{"text": "a"}\n{"text": ', "row 2 is not one whole JSON object"),
        ("t.jsonl", '["a"]\n["b"]', "row 1 is not a JSON object"),
        ("t.jsonl", '{"text": "a", "text": "b"}', "key 'text' twice"),
        ("t.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "row 2 holds .* half a character"),
        ("t.parquet", "id,text", "not a whole Parquet file"),
        ("t.xlsx", "id,text", "does not open as a workbook"),
        ("t.xlsx", workbook(a=[HEADER], b=[HEADER]), "'a' and 'b' could be .* --sheet"),
        ("t.pdf", "id,text", "extension"),
        ("t.csv", "id,text,note\n1,a,\n2,Hello, world,\n", "row 3 has 4 cells"),
        ("t.csv", "id,text\n1,é".encode("utf-8-sig")[:-1], "line 2 is not valid utf-8"),
        ("t.csv", 'text\n"a, b"\n"Great" is too much', "row 3 .* --no-quotes"),
        ("t.json", '[{"text": "a"},\n{"text": ', "line 2 is not valid JSON"),
        ("t.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several arrays"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.xls", SAVED["old.xls"][:600], "does not open as a workbook"),
        ("t.ods", ods([HEADER], FAR_ODS_CELL), "row 1048576 and column 1001, far from"),
    ],
    ids=range(23),
)
def test_refusals_name_the_cause(read, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, name)


TV = ['"Best TV ever', "Too dim", "Fine", 'I got the 55"', "Broke"]


@pytest.mark.parametrize("line", ["{}\tx", "x\t{}"])
def test_quotes_that_may_join_rows_of_a_tsv_need_an_option(read, line):
    content = "\n".join(map(line.format, ["text", *TV]))
    with pytest.raises(ValueError, match=r"quote in row 2 joins 4 lines .* --no-quotes"):
        read(content, "t.tsv")
    assert read(content, "t.tsv", quotes=False).text.tolist() == TV
    assert len(read(content, "t.tsv", quotes=True)) == 2


@pytest.mark.parametrize("first", ["", '"two\nlines"\tp\n'])
def test_short_rows_and_real_line_breaks_do_not_hide_joined_rows(read, first):
    with pytest.raises(ValueError, match="joins 3 lines"):
        read(f'text\tlabel\n{first}"Best TV ever\tp\nok\nI got the 55"\tn\nlast\tp\n', "t.tsv")


def test_rows_above_the_header_of_one_column_get_a_notice(read, caplog):
    assert read("See you\nWin cash\ntext\nHello\n").text.tolist() == ["Hello"]
    assert "the 2 above it are left out" in caplog.text


@pytest.mark.parametrize("line", ["{}", "x,{}"])
def test_quotes_that_may_join_rows_of_a_csv_need_an_option(read, line):
    content = "\n".join(map(line.format, ["text", *TV]))
    assert read(content, quotes=False).text.tolist() == TV
    assert len(read(content + "\n" + line.format('"a, b"'))) == 3
    with pytest.raises(ValueError, match=r"joins 4 lines.*--no-quotes"):
        read(content)


def test_two_sheets_with_texts_need_an_option(read, caplog):
    tickets, examples = [["text"], *[["a"]] * 500], [["text", "label"], ["b", "x"], ["c", "y"]]
    book = workbook(Tickets=tickets, Examples=examples)
    with pytest.raises(ValueError, match=r"'Tickets' and 'Examples' .* --sheet"):
        read(book, "t.xlsx")
    assert len(read(book, "t.xlsx", sheet_name="tickets")) == 500
    with pytest.raises(ValueError, match=r"no sheet 'May', only .*'Tickets' and 'Examples'"):
        read(book, "t.xlsx", sheet_name="May")
    with pytest.raises(ValueError, match="only a workbook has sheets"):
        read(delimited(), sheet_name="May")
    assert not caplog.text
    assert len(read(workbook(Tickets=[["body"], *tickets[1:]], Examples=examples), "t.xlsx")) == 2
    assert "'Examples' is read, though 'Tickets' has more rows" in caplog.text


@pytest.mark.parametrize("place", ["Z1048576", "XFD1048576", "XFD500"])
@pytest.mark.parametrize("cell", [" ", "note"])
def test_a_cell_far_from_the_table(read, place, cell):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for row in (HEADER, *ROWS):
        book.active.append(row)
    book.active[place] = cell
    book.save(stream)
    table = read(stream.getvalue(), "t.xlsx")
    assert table[HEADER][:3].to_numpy().tolist() == ROWS
    assert table.shape == ((3, 3) if cell == " " else (4, 4))


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("See you, at six\nWin now\ntext", [["See you, at six"], ["Win now"], ["text"]]),
        ("a\nb\tx\nc\ty", [["a", ""], ["b", "x"], ["c", "y"]]),
        ('1;"a; b"\n1;"a; b"', [["1", "a; b"]] * 2),
    ],
)
def test_with_no_header_every_row_is_data(read, content, rows):
    assert read(content, header=False).to_numpy().tolist() == rows


def test_unused_columns_may_share_a_name(read):
    table = read("note,text,note,note (2)\na,b,c,d")
    assert table.loc[2].to_dict() == {"note": "a", "text": "b", "note (3)": "c", "note (2)": "d"}


def test_a_short_row_gets_a_notice(read, caplog):
    assert read("id,text,label\n1,a,x\n\n2,b\n").label.tolist() == ["x", ""]
    assert "missing in 1 of the rows: row 4 has 2, but row 1 has 3" in caplog.text


def test_two_columns_that_fit_one_name_are_ambiguous(read):
    with pytest.raises(ValueError, match="'Text' and 'text'"):
        find_column(read("Text,text\na,b"), "text")


@pytest.mark.parametrize("name", ["clean.csv", "lines.jsonl", "table.parquet", "book.xlsx"])
@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_BYTES", 50), ("MAX_ROWS", 2), ("MAX_CELLS", 8), ("MAX_CELL_LENGTH", 9)],
)
def test_limits(read, monkeypatch, name, limit, value):
    monkeypatch.setattr(grids, limit, value)
    with pytest.raises(ValueError, match=f"limit of {value} "):
        read(SAVED[name], name)


def test_a_file_over_the_limit_is_never_cut_short(read, monkeypatch):
    monkeypatch.setattr(grids, "MAX_ROWS", 5)
    with pytest.raises(ValueError, match="limit of 5 rows"):
        read('{"text": "a"}\n' + "\n" * 9 + '{"text": "b"}\n' * 5, "t.jsonl")


def test_the_limit_holds_for_what_a_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(grids, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="limit of 1,000 bytes"):
        read(gzip.compress(b"text\n" * 1000), "t.csv.gz")


def test_joined_ris_exports_and_abstracts_of_several_paragraphs(read):
    reference = "\ufeffTY  - JOUR\nTI  - Nudges\nAB  - They\nAB  - may\n work\nER  - \n"
    assert read(reference * 2, "a.ris").abstract.tolist() == ["They may work"] * 2


def test_a_first_reference_with_a_stray_line_is_not_taken_for_a_preamble(read):
    content = "TY  - JOUR\nstray\nTI  - First\nER  - \nTY  - JOUR\nTI  - Second\nER  - \n"
    assert read(content, "a.ris").title.tolist() == ["First", "Second"]


def test_the_encoding_of_a_file_in_parts_is_checked(tmp_path, caplog):
    (file := tmp_path / "a.csv").write_bytes("text\nun café\n".encode("cp1252"))
    assert next(read_in_parts(file)).text.tolist() == ["un café"]
    assert "read as Windows-1252" in caplog.text
    with pytest.raises(ValueError, match="no encoding 'zz'"):
        next(read_in_parts(file, encoding="zz"))


def test_a_pipe_is_refused_with_the_cause(tmp_path):
    os.mkfifo(tmp_path / "rows.csv")
    with pytest.raises(ValueError, match="it is a pipe"):
        read_table(tmp_path / "rows.csv")
