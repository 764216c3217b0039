"""CoNLL files: a word per line, columns apart by blanks, sentences by an empty line."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from modal_bemps.runtime.files import atomic_write
from modal_bemps.tables import formats
from modal_bemps.tables.delimited import open_text
from modal_bemps.tables.writing import write_errors

Sentence = tuple[list[str], list[str]]

_COMMENT = r"# [\w.: ]+=|# id |# newpar|#$|#end document"
_TAG = re.compile(r"O|[BIESLUM](?:[-_].+)?")
_TYPED_TAG = re.compile(r"[BIS][-_].+")
_WORD_HEADINGS = {"word", "words", "token", "tokens", "form", "text"}
_SAMPLED_CHARACTERS = 20_000


def read_conll(
    file: str | Path, word_column: int = 0, tag_column: int = -1, encoding: str = "utf-8-sig"
) -> list[list[Sentence]]:
    """Return the documents, each a list of (words, tags). ``-DOCSTART-`` begins a document."""
    try:
        text = Path(file).read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(f"{file} is not in {encoding}. Name its encoding: {error}") from error
    return _documents(text, file, word_column, tag_column)


def is_conll(file: Path, encoding: str | None) -> bool:
    """Tell by the extension or, for a file such as train.txt, by a column of tags."""
    kind = formats.format_of(file)
    if kind in formats.CONLL or kind in set(formats.READ) - {".tsv"}:
        return kind in formats.CONLL
    with open_text(file, encoding, is_limited=False) as text:
        lines = _first_lines(text.read(_SAMPLED_CHARACTERS))
    columns = _columns(lines)
    at = _tag_column(columns)
    n_tags = 0 if at is None else sum(map(bool, map(_TAG.fullmatch, columns[at])))
    return n_tags > max(1, len(lines) / 2)


def read_any_conll(file: Path, encoding: str | None) -> list[list[Sentence]]:
    """Read a file, and find its tags. The words are the first other column that isn't numbers."""
    with open_text(file, encoding, is_limited=True) as stream:
        text = re.sub("\r\n?", "\n", stream.read())
    columns = _columns(_first_lines(text[:_SAMPLED_CHARACTERS]))
    tag_column = _tag_column(columns)
    if tag_column is None:
        raise ValueError("it needs a column of words, and one of tags such as B-PER and O.")
    others = [at for at in range(len(columns)) if at != tag_column]
    with_words = (at for at in others if not all(cell[0].isdigit() for cell in columns[at][1:]))
    word_column = next(with_words, others[0])
    first_word, first_tag = columns[word_column][0], columns[tag_column][0]
    if first_word.lower() in _WORD_HEADINGS and not _TAG.fullmatch(first_tag):
        text = re.sub(".+", "", text, count=1)  # An empty line keeps the others' numbers.
    return _documents(text, file, word_column, tag_column)


def lines_of(sentences: list[Sentence], *, is_document: bool) -> Iterator[str]:
    """Yield the lines for some sentences. A tab parts the columns, since a tag may hold a space."""
    if is_document and sentences:
        yield from ("-DOCSTART-\tO", "")
    for words, tags in sentences:
        for word, tag in zip(words, tags, strict=True):
            yield f"{word}\t{' '.join(tag.split())}"
        yield ""


def write_conll(lines: Iterable[str], file: Path) -> None:
    """Write the file whole, or not at all."""
    with (
        write_errors(file),
        atomic_write(file) as draft,
        draft.open("w", encoding="utf-8", newline="") as stream,
    ):
        stream.writelines(f"{line}\n" for line in lines)


def _cells(line: str) -> list[str]:
    return re.split(r" *\t[ \t]*" if "\t" in line else " +", line)


def _first_lines(start: str) -> list[list[str]]:
    """Return the cells of the words' lines in a file's start."""
    lines = [line.strip(" \t\x1a") for line in re.split("[\r\n]", start)]
    whole = lines if len(start) < _SAMPLED_CHARACTERS else lines[:-1]
    return [_cells(line) for line in whole if line and not line.startswith(("#", "-DOCSTART-"))]


def _columns(lines: list[list[str]]) -> list[tuple[str, ...]]:
    """Return the columns of those lines that have the usual number of cells."""
    widths = Counter(len(cells) for cells in lines if len(cells) > 1)
    usual = max(widths, key=widths.__getitem__, default=0)
    return list(zip(*(cells for cells in lines if len(cells) == usual), strict=True))


def _tag_column(columns: list[tuple[str, ...]]) -> int | None:
    """Return the last column that holds tags. Only the very last may have bare types beside O."""
    if columns and "O" in columns[-1] and not _are_typed_tags(columns[0]):
        return len(columns) - 1
    return max((at for at, column in enumerate(columns) if _are_typed_tags(column)), default=None)


def _are_typed_tags(column: tuple[str, ...]) -> bool:
    """Tell whether a column, below any heading, is tags such as B-PER and O."""
    return all(map(_TAG.fullmatch, column[1:])) and any(map(_TYPED_TAG.fullmatch, column))


def _documents(
    text: str, file: str | Path, word_column: int, tag_column: int
) -> list[list[Sentence]]:
    documents: list[list[Sentence]] = [[]]
    words: list[str] = []
    tags: list[str] = []
    width = 0
    # Not splitlines or split: a word may be any other line break or space.
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = line.strip(" \t\x1a")
        cells = _cells(line)
        if not line or cells[0] == "-DOCSTART-" or line.startswith(("# newdoc", "#begin document")):
            if words:
                documents[-1].append((words, tags))
            if line:
                documents.append([])
            words, tags = [], []
        elif line[0] == "#" and (word_column or (not words and re.match(_COMMENT, line))):
            continue  # In the words' own column, "#" may be a word.
        elif word_column == 1 and re.fullmatch(r"\d+[-.]\d+", cells[0]):
            continue  # CoNLL-U's contractions and empty nodes have no tags of their own.
        else:
            width = width or len(cells)
            if len(cells) != width or width < max(2, word_column + 1, tag_column + 1, -tag_column):
                raise ValueError(
                    f"Line {number} of {file} has {len(cells)} columns. Every line needs the same "
                    f"number, with a word in column {word_column} and a tag in {tag_column}: "
                    f"{line!r:.100}"
                )
            words.append(cells[word_column])
            tags.append(cells[tag_column])
    if not width:
        raise ValueError(f"{file} holds no tagged word.")
    sentences = [words for document in documents for words, _ in document]
    if all(words == [str(at + 1) for at in range(len(words))] for words in sentences):
        raise ValueError(f"Column {word_column} of {file} only numbers the words. Name theirs.")
    return [document for document in documents if document]
