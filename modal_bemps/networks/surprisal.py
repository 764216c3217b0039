"""How surprising each token of a text is to the pretrained masked language model."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from modal_bemps.networks.batches import unpad
from modal_bemps.networks.model_files import DEFAULT_TEXT_MODEL
from modal_bemps.networks.text import TextBackbone
from modal_bemps.runtime.blocks import blocks
from modal_bemps.runtime.devices import block_size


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
    # A few architectures use the decoder's weights without calling it.
    states, decode = (captured[0], decoder) if captured else (logits, nn.Identity())
    states, targets = states[ordinary].float(), inputs[ordinary]
    losses = torch.zeros(len(targets), device=inputs.device)
    for rows in blocks(len(targets), logits.shape[-1], 14 * block_size(encoder.device)):
        losses[rows] = nn.functional.cross_entropy(
            decode(states[rows]), targets[rows], reduction="none"
        )
    return unpad(losses.new_zeros(inputs.shape).masked_scatter(ordinary, losses), mask)
