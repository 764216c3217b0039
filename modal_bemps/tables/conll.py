"""Reading a CoNLL file: a word per line, columns apart by blanks, sentences by an empty line."""

import re
from pathlib import Path

Sentence = tuple[list[str], list[str]]

_COMMENT = r"# [\w.: ]+=|# id |# newpar|#$|#end document"


def read_conll(
    file: str | Path, word_column: int = 0, tag_column: int = -1, encoding: str = "utf-8-sig"
) -> list[list[Sentence]]:
    """Return the documents, each a list of (words, tags). ``-DOCSTART-`` begins a document."""
    try:
        text = Path(file).read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(f"{file} is not in {encoding}. Name its encoding: {error}") from error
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
