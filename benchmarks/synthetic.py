"""A model and texts that need no network. Random weights take as long to run as trained ones."""

from pathlib import Path

import numpy as np
import torch


def write_model(folder: str | Path, **sizes: int) -> None:
    """Write a DistilBERT, full size unless told otherwise, whose words are w0, w1 and so on."""
    from transformers import BertTokenizer, DistilBertConfig, DistilBertForMaskedLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    config = DistilBertConfig(**sizes)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += [f"w{number}" for number in range(config.vocab_size - len(words))]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    DistilBertForMaskedLM(config).save_pretrained(folder)


def sentences(count: int, mean_words: int = 23, *, by_zipfs_law: bool = False) -> list[str]:
    """Random sentences, by default about as long as SST-5's: 25 tokens on average."""
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.gamma(4.5, (mean_words - 0.5) / 4.5, count)).astype(int)
    if not by_zipfs_law:
        return [" ".join(f"w{word}" for word in rng.integers(900, size=n)) for n in lengths]
    ranks = (30_000 ** rng.random(n) for n in lengths)
    return [" ".join(f"w{int(rank)}" for rank in row) for row in ranks]
