"""Words and passages of raw texts."""

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from modal_bemps.rows.words import MAX_PASSAGE_WORDS, passage_offsets, sentences, word_offsets

PIECES = [
    "Ann",
    "é",
    "\u0301",
    " ",
    " ",
    "\r\n",
    "\n\n",
    ". ",
    "👨‍👩‍👧",
    "🇩🇪",
    "東",
    "วั",
    "\x01",
    ",",
]
texts = st.lists(st.sampled_from(PIECES), min_size=150, max_size=400).map("".join)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" Ann's  (2nd)\r\n", ["Ann", "'", "s", "(", "2nd", ")"]),
        ("👨‍👩‍👧🇩🇪🇫🇷Zoe\u0308", ["👨‍👩‍👧", "🇩🇪", "🇫🇷", "Zoe\u0308"]),
        ("在IBM東京 สวัส", ["在", "IBM", "東", "京", "ส", "วั", "ส"]),
        ("שלום\u200f नमस्ते co\xadop\x01", ["שלום", "नमस्ते", "co\xadop"]),
        (" \t\u200b", []),
    ],
)
def test_words(text, words):
    assert [text[start:end] for start, end in word_offsets(text)] == words


def test_an_abbreviation_ends_no_sentence():
    expected = ["Mr. J. Lee is in St. Louis.", 'He said "no way."', "It is 3.5 km.", "好。", "再见"]
    text = " ".join(expected[:-1]) + expected[-1]
    found = sentences(text, word_offsets(text))
    assert [text[words[0][0] : words[-1][1]] for words in found] == expected


@given(texts)
def test_passages_add_up_to_the_text_and_keep_its_characters_and_words(text):
    passages = passage_offsets(text)
    assert "".join(text[start:end] for start, end in passages) == text
    words = [[(at + a, at + b) for a, b in word_offsets(text[at:end])] for at, end in passages]
    assert [word for own in words for word in own] == word_offsets(text)
    assert max(map(len, words)) <= MAX_PASSAGE_WORDS
    edges = {0, *(match.end() for match in regex.finditer(r"\X", text))}
    assert {offset for word in word_offsets(text) for offset in word} <= edges


@given(texts, st.integers(0, 200), st.integers(1, 600))
def test_no_passage_ends_within_a_span(text, start, length):
    passages = passage_offsets(text, [(start, start + length)])
    assert not [at for at, _ in passages if start < at < start + length]
    assert "".join(text[a:b] for a, b in passages) == text


def test_a_paragraph_is_a_better_end_than_a_sentence_and_that_than_a_line():
    sentence = "This one has\nquite a few plain words in it. "
    text = f"{sentence * 3}\r\n\r\n{sentence * 10}"
    first, second, third = (text[start:end] for start, end in passage_offsets(text))
    assert (first, second, third) == (f"{sentence * 3}\r\n\r\n", sentence * 7, sentence * 3)
