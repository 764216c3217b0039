"""CoNLL files, in their many dialects."""

import pytest

from modal_bemps.tables.conll import read_conll


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("# O\n1\xa02 B-N\n\nx O", ()),
        ("\ufeff-DOCSTART- -X- O\r\n\r\n#  SYM O\r\n1\xa02 CD B-N \r\n \r\n\r\nx NN O\r\n", ()),
        (
            "# newpar\n#\tsource\n# sent_id = 1\n"
            "1\t#\tO\t_\n2-3\tdu\t_\t_\n2\t1\xa02\tB-N\t_\n\n1\tx\tO\t_\n",
            (1, 2),
        ),
    ],
)
def test_the_conll_reader_takes_the_formats_dialects(tmp_path, text, columns):
    (tmp_path / "file").write_bytes(text.encode())
    documents = read_conll(tmp_path / "file", *columns)
    assert documents == [[(["#", "1\xa02"], ["O", "B-N"]), (["x"], ["O"])]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a O\nb\n", "Line 2"),
        (b"a\n", "Line 1"),
        (b"1 a O\n2 b O", "only numbers"),
        (b"\n", "no tagged word"),
        (b"\xe9 O", "encoding"),
    ],
)
def test_the_conll_reader_names_what_is_wrong(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_conll(tmp_path / "file")
