"""Where the words, sentences and passages of a raw text lie. Offsets count code points."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import regex

Offsets: TypeAlias = tuple[int, int]

MAX_PASSAGE_WORDS = 80
"""Punctuation counts. A person takes that in at once, and it fits an encoder."""
_MIN_PASSAGE_WORDS = 15

# Scripts in which spaces don't show where a name ends.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Line_Break=SA}\u30fc"
_LETTER = rf"(?=[[\p{{L}}\p{{N}}]--[{_UNSPACED}]])\X"
_WORD = regex.compile(
    rf"(?P<word>{_LETTER}(?:\xad?{_LETTER})*|(?![\s\p{{Cc}}\p{{GCB=Control}}])\X)|\X", regex.V1
)
_PARAGRAPH_GAP = regex.compile(r"\n\s*\n|\r\s*\r|[\f\u2029]")
# A full stop after a letter or a short word with a capital may be an abbreviation's: St. Louis.
_SENTENCE_END = regex.compile(
    r"(?r)(?:(?<!\b\p{L}|\b\p{Lu}\p{Ll}{1,3})\.|(?!\.)\p{Sentence_Terminal})[\p{Pe}\p{Pf}\"']*"
)
_ANYWHERE, _BLANK, _CLAUSE, _LINE, _SENTENCE, _PARAGRAPH = range(6)


def word_offsets(text: str) -> list[Offsets]:
    """Return each word's start and end. No character is parted from its accents or modifiers.

    A punctuation mark or an emoji is a word of its own, and so is each character of Chinese,
    Japanese, Korean, Thai and the like.

    >>> word_offsets("Bo's in 東京.")
    [(0, 2), (2, 3), (3, 4), (5, 7), (8, 9), (9, 10), (10, 11)]
    """
    return [match.span() for match in _WORD.finditer(text) if match.lastgroup]


def cut_at(words: Sequence[Offsets], ranges: Iterable[Offsets]) -> list[Offsets]:
    """Return the words, with each cut where a range starts or ends within it.

    >>> cut_at([(0, 6), (7, 9)], [(0, 5)])
    [(0, 5), (5, 6), (7, 9)]
    """
    cuts = {offset for each in ranges for offset in each}
    pieces: list[Offsets] = []
    for start, end in words:
        inner = sorted(cuts.intersection(range(start + 1, end)))
        pieces += zip([start, *inner], [*inner, end], strict=True)
    return pieces


def sentences(
    text: str, words: Sequence[Offsets], whole: Iterable[Offsets] = ()
) -> list[Sequence[Offsets]]:
    """Return the words sentence by sentence. None ends within a range that must stay ``whole``."""
    breaks = _breaks(text, words, whole)
    starts = [at for at, strength in breaks.items() if strength >= _SENTENCE]
    ranges = zip([0, *starts], [*starts, len(words)], strict=True)
    return [words[start:end] for start, end in ranges if words]


def passage_offsets(text: str, whole: Iterable[Offsets] = ()) -> list[Offsets]:
    """Return passages that add up to the text. None ends within a range that must stay ``whole``.

    A long text is cut between paragraphs, or failing that between sentences, lines or words.
    """
    words = word_offsets(text) if len(text) > MAX_PASSAGE_WORDS else []
    if len(words) <= MAX_PASSAGE_WORDS:
        return [(0, len(text))]
    breaks = _breaks(text, words, whole)
    last = len(words) - _MIN_PASSAGE_WORDS
    starts = []
    first = 0
    while len(words) - first > MAX_PASSAGE_WORDS:
        furthest = min(first + MAX_PASSAGE_WORDS, last)
        near = [at for at in range(furthest, first + _MIN_PASSAGE_WORDS - 1, -1) if at in breaks]
        if near:
            first = max(near, key=breaks.__getitem__)
        else:
            first = next((at for at in range(furthest, len(words)) if at in breaks), len(words))
        starts += [start for start, _ in words[first : first + 1]]
    return list(zip([0, *starts], [*starts, len(text)], strict=True))


def _breaks(text: str, words: Sequence[Offsets], whole: Iterable[Offsets]) -> dict[int, int]:
    """Return, for each word before which the text may be cut, how good a place that is."""
    inside = {offset for start, end in whole for offset in range(start + 1, end)}
    return {
        at: _strength(text, words[at - 1][1], words[at][0])
        for at in range(1, len(words))
        if words[at][0] not in inside
    }


def _strength(text: str, end: int, start: int) -> int:
    """Rate the gap between a word's end and the next one's start."""
    gap = text[end:start]
    if _PARAGRAPH_GAP.search(gap):
        return _PARAGRAPH
    is_unspaced = not text[end - 1].isascii() and text[start].isalpha()
    is_apart = bool(gap) or is_unspaced
    if is_apart and not text[start].islower() and _SENTENCE_END.match(text, max(0, end - 12), end):
        return _SENTENCE
    if "\n" in gap:
        return _LINE
    if is_apart and text[end - 1] in ",;:\u3001\uff0c\u060c":
        return _CLAUSE
    return _BLANK if gap else _ANYWHERE
