"""Encoding whole texts, and how surprising their tokens are to a masked language model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from modal_bemps.networks import bert
from modal_bemps.networks.backbone import CPU, Backbone, unpad
from modal_bemps.networks.model_files import (
    DEFAULT_TEXT_MODEL,
    MULTILINGUAL_CASED_MODEL,
    MULTILINGUAL_MODEL,
    TEXT,
)
from modal_bemps.runtime.arguments import check_count
from modal_bemps.runtime.devices import block_size
from modal_bemps.runtime.loops import blocks

logger = logging.getLogger(__name__)


class TextNotices:
    """Gives each notice once, however many batches of texts would call for it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def check_vocabulary(
        self, rows: Sequence[list[int]], tokenizer: Any, model: str, unit: str = "texts"
    ) -> None:
        """Give a notice if, in a tenth of the rows, a third of the tokens are unknown."""
        unknown = tokenizer.unk_token_id
        added = set(tokenizer.all_special_ids) - {unknown}
        n_unreadable = 0
        for row in rows:
            if unknown not in row:
                continue
            n_tokens = sum(token not in added for token in row)
            if 3 * row.count(unknown) >= n_tokens:
                n_unreadable += 1
        if n_unreadable > len(rows) / 10:
            self._give(
                "In %.0f%% of a batch of %s, much is unknown to the tokenizer of %s, so the model "
                "can't tell them apart. For other languages use a multilingual model, such as "
                "%s.",
                100 * n_unreadable / len(rows),
                unit,
                model,
                MULTILINGUAL_CASED_MODEL if unit == "words" else MULTILINGUAL_MODEL,
            )

    def check_lengths(self, rows: Sequence[list[int]], limit: int, owner: str) -> None:
        """Give a notice if a quarter of the rows reach the limit."""
        n_cut = sum(len(row) >= limit for row in rows)
        if n_cut > len(rows) / 4:
            self._give(
                "%.0f%% of a batch of texts are cut off after %d tokens, and the model never sees "
                "the rest. Put what matters first, or raise the %s's max_length.",
                100 * n_cut / len(rows),
                limit,
                owner,
            )

    def _give(self, message: str, *values: object) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message, *values)


@dataclass(frozen=True)
class TextBackbone(Backbone):
    """Frozen, a text is its mean token state. Fine-tuned, it is its first token's output."""

    max_length: int
    notices: TextNotices = field(default_factory=TextNotices, init=False, compare=False)

    modality = TEXT
    separable_models = "a BERT, DistilBERT, MiniLM or RoBERTa"

    def __post_init__(self) -> None:
        """Check what the user set."""
        check_count("max_length", self.max_length, minimum=3)

    @cached_property
    def can_train_top_layers(self) -> bool:
        """Whether this is one of the BERT family."""
        return bert.is_bert(self.model.config())

    def states(self, examples: Sequence[Any], n_top: int) -> list[Tensor]:
        """Return each text's token states below the top layers."""

        def compute(inputs: Tensor, mask: Tensor) -> list[Tensor]:
            # Layer norm keeps states far inside float16's range. bfloat16 rounds 8 times worse.
            states = self._token_states(inputs, mask, n_top).half()
            return unpad(states, mask)

        return self.cached(examples, compute, f"below {n_top}")

    def vectors(self, examples: Sequence[Any]) -> list[Tensor]:
        """Return each text's mean token state."""

        def compute(inputs: Tensor, mask: Tensor) -> list[Tensor]:
            means = _mean(self._token_states(inputs, mask), mask)
            return [row.clone() for row in means.split(1)]

        return self.cached(examples, compute, "mean")

    def whole_model(self) -> tuple[nn.Module, int]:
        """Return a BERT's first token, and any other model's mean token."""
        model = self.model.encoder(CPU)
        if not self.can_train_top_layers:
            return MeanToken(model), model.config.hidden_size
        return bert.FirstToken(bert.layers_of(model), model.embeddings), model.config.hidden_size

    def top_layers(self, n_top: int) -> tuple[nn.Module, int]:
        """Return the first token's output of the top layers."""
        model = self.model.encoder(CPU)
        return bert.FirstToken(bert.layers_of(model)[-n_top:]), model.config.hidden_size

    def inputs(self, examples: Sequence[Any]) -> list[Tensor]:
        """Tokenize, truncating to ``max_length`` or to the most that the model can read."""
        tokenizer = self.model.preprocessor()
        limit = self._max_tokens()
        texts = list(map(without_surrogates, examples))
        rows = tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
        self.notices.check_vocabulary(rows, tokenizer, self.model.name)
        self.notices.check_lengths(rows, limit, "committee")
        return [torch.tensor(row or [tokenizer.unk_token_id or 0]) for row in rows]

    def cached(
        self, texts: Sequence[str], function: Callable[[Tensor, Tensor], list[Tensor]], name: str
    ) -> list[Tensor]:
        """Return ``function(token ids, mask)``'s result for each text, computed once."""
        return self._cached(texts, text_bytes, self.inputs, function, name, int(self.max_length))

    def _max_tokens(self) -> int:
        """Return ``max_length``, or the most that the tokenizer and the model allow."""
        config = self.model.config()
        positions = config.get("max_position_embeddings") or config.get("n_positions") or 2**30
        if config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
            positions -= 2  # These models' position ids start at 2.
        tokenizer_limit = self.model.preprocessor().model_max_length
        return int(min(self.max_length, tokenizer_limit, positions))

    def _token_states(self, inputs: Tensor, mask: Tensor, n_top: int = 0) -> Tensor:
        """Return the padded token states below the top ``n_top`` layers."""
        model = self.model.encoder(self.device)
        if self.can_train_top_layers:
            depth = model.config.num_hidden_layers - n_top
            return bert.states_after(model, inputs, mask, [depth], bf16=self.bf16)[0]
        with self.autocast():
            return last_states(model, inputs, mask)


@dataclass(frozen=True)
class TokenEmbeddings:
    """A text is the mean of a model's embeddings of its tokens, which takes no layer."""

    backbone: TextBackbone

    def matrix(self, rows: Sequence[str]) -> Tensor:
        """Return [rows, width]."""
        table = self.backbone.model.encoder(self.backbone.device).get_input_embeddings().weight
        token_ids = self.backbone.inputs(rows)
        starts = torch.tensor([0, *map(len, token_ids[:-1])]).cumsum(0).to(table.device)
        return nn.functional.embedding_bag(torch.cat(token_ids).to(table.device), table, starts)


class MeanToken(nn.Module):
    """The mean output of any encoder, through its own forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return [rows, width]."""
        return _mean(last_states(self.model, inputs, mask), mask)


def surprisals(encoder: TextBackbone, texts: Sequence[str]) -> list[Tensor]:
    """Return each token's negative log-likelihood in its unmasked text; 0 for special tokens."""
    return encoder.cached(texts, partial(_surprisals, encoder), "surprisal")


def _surprisals(encoder: TextBackbone, inputs: Tensor, mask: Tensor) -> list[Tensor]:
    try:
        model = encoder.model.masked_language_model(encoder.device)
    except OSError as error:
        raise ValueError(
            "ALPS needs a pretrained masked language model. Choose another strategy or model, or "
            f"in Python pass alps_sampling(..., model={DEFAULT_TEXT_MODEL!r}). {error}"
        ) from error
    decoder = model.get_output_embeddings()
    captured: list[Tensor] = []

    def intercept(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        # A batch's logits are 40 times the size of its states, so they are made later, in blocks.
        captured.append(arguments[0])
        return arguments[0][:, :0]

    with decoder.register_forward_pre_hook(intercept), encoder.autocast():
        logits = model(input_ids=inputs, attention_mask=mask.long()).logits
    tokenizer = encoder.model.preprocessor()
    special = list(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id})
    ordinary = mask & ~torch.isin(inputs, torch.tensor(special, device=inputs.device))
    if captured:
        states, decode = captured[0], decoder
    else:  # A few architectures use the decoder's weights without calling it.
        states, decode = logits, nn.Identity()
    states = states[ordinary].float()
    targets = inputs[ordinary]
    losses = torch.zeros(len(targets), device=inputs.device)
    for rows in blocks(len(targets), logits.shape[-1], 14 * block_size(encoder.device)):
        losses[rows] = nn.functional.cross_entropy(
            decode(states[rows]), targets[rows], reduction="none"
        )
    padded = losses.new_zeros(inputs.shape).masked_scatter(ordinary, losses)
    return unpad(padded, mask)


def text_bytes(text: str) -> bytes:
    """Return what identifies a text in the cache."""
    return text.encode(errors="surrogatepass")


def without_surrogates(text: str) -> str:
    """Replace the lone surrogates that broken encodings leave behind: tokenizers reject them."""
    return text.encode(errors="replace").decode()


def last_states(model: nn.Module, inputs: Tensor, mask: Tensor) -> Tensor:
    """Return every token's output, [rows, tokens, width], by the model's own forward pass."""
    return model(input_ids=inputs, attention_mask=mask.long()).last_hidden_state.float()


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
