"""CoNLL files: a word per line, columns apart by blanks, sentences by an empty line."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from modal_bemps.runtime.files import atomic_write
from modal_bemps.tables import formats
from modal_bemps.tables.delimited import open_text
from modal_bemps.tables.writing import write_errors

Sentence = tuple[list[str], list[str]]

_COMMENT = r"# [\w.: ]+=|# id |# newpar|#$|#end document"
_TAGGED = re.compile(r"\S.*[ \t](?:O|[BIESLUM](?:-.+)?)")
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
    """Tell by the extension or, for a file such as train.txt, by a tag at the end of each line."""
    kind = formats.format_of(file)
    if kind in formats.CONLL or kind in set(formats.READ) - {".tsv"}:
        return kind in formats.CONLL
    with open_text(file, encoding, is_limited=False) as text:
        sample = text.read(_SAMPLED_CHARACTERS)
    lines = [line.strip(" \t\x1a") for line in re.split("[\r\n]", sample)[:-1]]
    words = [line for line in lines if line and not line.startswith(("#", "-DOCSTART-"))]
    return len(words) > 1 and all(map(_TAGGED.fullmatch, words))


def read_any_conll(file: Path, encoding: str | None) -> list[list[Sentence]]:
    """Read a file whose tags come last, and whose words come first or after their numbers."""
    with open_text(file, encoding, is_limited=True) as stream:
        text = re.sub("\r\n?", "\n", stream.read())
    lines = [line.split() for line in text[:_SAMPLED_CHARACTERS].split("\n")[:-1]]
    words = [cells for cells in lines if cells and not cells[0].startswith(("#", "-DOCSTART-"))]
    are_numbered = all(cells[0][0].isdigit() and len(cells) > 2 for cells in words)
    return _documents(text, file, word_column=int(bool(words) and are_numbered), tag_column=-1)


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
        cells = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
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
