"""A label often hangs on one word, which a kernel over whole texts dilutes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from modal_bemps.posterior.features import Features


@dataclass(frozen=True)
class Keywords:
    """For each n-gram of one view, the labelled rows that have it, and how many have each label."""

    view: int
    n_rows: np.ndarray
    """[n-grams]"""
    n_with_label: sparse.csr_matrix
    """[n-grams, c]"""

    @classmethod
    def fit(cls, rows: Features, view: int, labels: Tensor) -> Self:
        """Count in the labelled rows, whose 0/1 ``labels`` are [l, c]."""
        has_ngram = sparse.csr_matrix(rows.views[view] != 0, dtype=np.float32)
        counts = has_ngram.T @ sparse.csr_matrix(labels.cpu().numpy(), dtype=np.float32)
        return cls(view, has_ngram.sum(0).A1, counts.tocsr())

    def __call__(self, rows: Features, own_labels: Tensor | None = None) -> Tensor:
        """Return each label's largest share among the rows with one of a row's n-grams, [n, c].

        With ``own_labels``, these are labelled rows, and each is left out of its own counts.
        """
        ngrams = sparse.coo_matrix(rows.views[self.view])
        pairs = self.n_with_label[ngrams.col].tocoo()
        row, label, counts = ngrams.row[pairs.row], pairs.col, pairs.data
        totals = self.n_rows[ngrams.col[pairs.row]] + 1  # One row is no proof.
        if own_labels is not None:
            counts, totals = counts - own_labels.cpu().numpy()[row, label], totals - 1
        best = np.zeros((len(rows), pairs.shape[1]), dtype=np.float32)
        np.maximum.at(best, (row, label), (counts / totals).astype(np.float32))
        return torch.from_numpy(best).to(rows.device, rows.dtype)
