"""What kind of rows a few-shot model is given, and what its ``encoders`` means for each."""

import logging
import os
import warnings
from collections.abc import Callable, Hashable
from functools import cache, reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import clone

from modal_bemps.fewshot.features import NGRAM_UNITS, GivenEmbeddings
from modal_bemps.fewshot.tables import ColumnEncoder, Table, TableLayout, columns_named, is_mixed
from modal_bemps.networks.cache import CacheDir
from modal_bemps.networks.encoders import Encoder, ImageEncoder, TextEncoder
from modal_bemps.networks.model_files import MULTILINGUAL_MODEL, SECOND_SENTENCE_MODEL
from modal_bemps.rows.containers import Rows, check_rows, check_texts, holds_text, join
from modal_bemps.rows.images import check_images, image_keys, looks_like_images
from modal_bemps.rows.keys import Keys, content_keys, hash_keys
from modal_bemps.rows.sampling import random_sample
from modal_bemps.rows.texts import are_not_english
from modal_bemps.runtime.devices import Device

logger = logging.getLogger(__name__)

RowKind: TypeAlias = Literal["texts", "images", "numbers", "other"]
"""Rows of the last kind go to a transformer as they are: a user's, or ours for feature columns."""

_N_ROWS_FOR_COLUMNS = 3000

_CHECKS: dict[RowKind, Callable[[Rows, str], Rows]] = {
    "texts": check_texts,
    "images": check_images,
    "numbers": check_rows,
    "other": check_rows,
}


class RowFormat(NamedTuple):
    """The kind of row that the encoders read and, in a table, the roles of the columns."""

    kind: RowKind
    layout: TableLayout | None

    @classmethod
    def of(
        cls, X: Rows, encoders: Any, text_column: Hashable | None, weak_label_columns: Any
    ) -> "RowFormat":
        """Return the format that the parameters ask for or, where they leave it open, X has."""
        weak = columns_named(weak_label_columns)
        names_columns = text_column is not None or bool(weak)
        if not isinstance(X, pd.DataFrame):
            if names_columns:
                raise TypeError(
                    "With text_column or weak_label_columns, the rows to learn from must be a "
                    f"DataFrame, got {type(X).__name__}."
                )
            return cls(_row_kind_of(encoders, X), None)
        goes_to_transformer = text_column is None and has_own_transformer(encoders)
        if not names_columns and (goes_to_transformer or not is_mixed(X)):
            return cls(_row_kind_of(encoders, X), None)

        layout = TableLayout.of(X, text_column, weak)
        if goes_to_transformer:
            others = [name for name in X.columns if name not in weak]
            return cls("other", TableLayout(None, others, weak))
        layout.check_features(X)
        if layout.text_column is not None:
            are_images = _row_kind_of(encoders, X[layout.text_column]) == "images"
            return cls("images" if are_images else "texts", layout)
        if _listed(encoders):
            raise ValueError(
                "These encoders read texts or images, and the table has no column named text. "
                "Name the column with text_column."
            )
        return cls("other", layout)

    def check(self, X: Rows, name: str) -> Rows:
        """Return the rows as the extractors take them, or raise. A table comes back split."""
        if self.layout is None:
            return _CHECKS[self.kind](X, name)
        table = self.layout.split(X, name)
        return Table(_CHECKS[self.kind](table.main, name), table.features, table.guesses)


def _row_kind_of(encoders: Any, X: Rows) -> RowKind:
    """Return the kind of row that the encoders read, or where they leave it open, that X holds."""
    given = _listed(encoders)
    if any(isinstance(each, ImageEncoder) for each in given):
        return "images"
    if any(isinstance(each, TextEncoder) or each in NGRAM_UNITS for each in given):
        return "texts"
    if given and not any(map(_is_name, given)):
        return "texts" if holds_text(X) else "other"
    if looks_like_images(X):
        return "images"
    if given:  # A model's name, and the rows are no images.
        return "texts"
    is_column = getattr(X, "shape", ())[1:] == (1,)
    cells = np.ravel(X) if is_column else X
    return "texts" if holds_text(cells) else "numbers"


def keys_of(row_kind: RowKind, rows: Rows) -> Keys:
    """Return a number per checked row that only its copies share."""
    if isinstance(rows, Table):  # A row is the same row whatever its guesses.
        keys = keys_of(row_kind, rows.main)
        features = rows.features.mask(rows.features.isna())  # None and NaN are one gap.
        return hash_keys(keys) + content_keys(features) if features.shape[1] else keys
    return image_keys(rows) if row_kind == "images" else content_keys(rows)


def uses_pretrained(encoders: Any, row_kind: RowKind) -> bool:
    """Tell whether rows go through a pretrained model, which takes long the first time."""
    given = _listed(encoders)
    if not given:
        return row_kind in ("texts", "images")
    return any(isinstance(each, Encoder) or _is_model_name(each) for each in given)


def has_own_transformer(encoders: Any) -> bool:
    """Tell whether any of the encoders is a user's transformer, which can't be saved."""
    return any(
        _is_transformer(each) and not isinstance(each, Encoder) for each in _listed(encoders)
    )


def sources_of(
    encoders: Any,
    row_kind: RowKind,
    cache_dir: CacheDir,
    device: Device,
    parts: list[Rows],
    *,
    are_embeddings: bool,
) -> list[Any]:
    """Return the sources of features that ``unlabelled.prepare`` takes.

    Users' transformers are fitted on all ``parts``: a sample would miss rare categories.
    """
    placement: dict[str, Any] = {"cache_dir": cache_dir, "device": device}
    given = _listed(encoders)
    if row_kind == "texts" and not given and parts and are_not_english(parts[0]):
        _notice_language()
    if are_embeddings and not given:
        return [GivenEmbeddings()]
    if row_kind == "other" and given:
        _notice_own_transformer(parts[0])
    if row_kind == "other" and not given:
        sample = random_sample(parts[0], _N_ROWS_FOR_COLUMNS, np.random.default_rng(0))
        return [ColumnEncoder.fit(sample)]
    encoder_type = ImageEncoder if row_kind == "images" else TextEncoder
    sources: list[Any] = []
    for encoder in given or _defaults(row_kind, placement):
        if _is_model_name(encoder):
            sources.append(encoder_type(encoder, **placement).backbone())
        elif isinstance(encoder, Encoder):
            sources.append(encoder.backbone())
        elif _is_transformer(encoder):
            transformer = clone(encoder, safe=False)
            transformer.fit(reduce(join, parts))
            sources.append(transformer)
        else:
            sources.append(encoder)
    return sources


@cache
def _notice_language() -> None:
    logger.warning(
        "Many of the texts are not in English, which is all that the default encoders read. Pass "
        'encoders=["%s", "words"], or that model to --model.',
        MULTILINGUAL_MODEL,
    )


def _notice_own_transformer(rows: Rows) -> None:
    if isinstance(rows, pd.DataFrame) and is_mixed(rows):
        warnings.warn(
            "With your own transformer the model can't read the classes' names, and save will "
            'refuse it. With encoders="auto" it reads a table of texts, numbers and categories '
            "by itself.",
            stacklevel=2,
        )


def _defaults(row_kind: RowKind, placement: dict[str, Any]) -> list[Any]:
    """Return the encoders that "auto" means. None stands for rows of numbers as they are."""
    if row_kind == "texts":
        e5 = TextEncoder(SECOND_SENTENCE_MODEL, layers=(7, 10), **placement)
        return [TextEncoder(**placement), e5, "words"]
    if row_kind == "images":
        return [ImageEncoder(**placement)]
    return [None]


def _listed(encoders: Any) -> list[Any]:
    """Return the encoders that the user chose: none for "auto"."""
    if isinstance(encoders, str) and encoders == "auto":
        return []
    given = list(encoders) if isinstance(encoders, list | tuple) else [encoders]
    if not given or not all(_is_name(each) or _is_transformer(each) for each in given):
        raise TypeError(
            "encoders must be 'auto', or a list of model names, 'words', 'characters' or "
            f"scikit-learn transformers, got {encoders!r:.100}."
        )
    return given


def _is_name(encoder: Any) -> bool:
    return isinstance(encoder, str | os.PathLike)


def _is_model_name(encoder: Any) -> bool:
    return _is_name(encoder) and encoder not in NGRAM_UNITS


def _is_transformer(encoder: Any) -> bool:
    is_instance = not isinstance(encoder, type)
    return is_instance and hasattr(encoder, "fit") and hasattr(encoder, "transform")
