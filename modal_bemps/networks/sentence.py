"""Embedding texts of any length as sentence-transformers embeds short ones.

What such a model does around its transformer, its *head*, is read from that library's files. Only
data is read: no class that the files name is ever imported.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from modal_bemps.networks.backbone import stack_batches
from modal_bemps.networks.bert import states_after
from modal_bemps.networks.model_files import WRAP_IT, check_no_own_code
from modal_bemps.networks.pretrained import Pretrained
from modal_bemps.networks.text import TextBackbone, text_bytes, without_surrogates

_CHARACTERS_PER_TOKEN = 50
"""More than any real text has. The tokenizer is spared what lies far beyond the limit."""

_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""How older models' files name their poolings, in the order that the library joins them."""
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}
_SETTINGS_FILES = [
    "config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
    "[0-9]*_Dense/*",
]
_HANDLED = {
    "max_seq_length",
    "do_lower_case",
    "prompts",
    "default_prompt_name",
    "truncate_dim",
    "__version__",
    "similarity_fn_name",
    "unpad_inputs",
    "query_length",
    "document_length",
}
"""Settings that are followed, or that change no plain embedding."""
_USUAL = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_E5 = re.compile(r"(.*[/\\_-])?e5-(small|base|large)(-v2|-unsupervised)?[/\\]?", re.IGNORECASE)


@dataclass(frozen=True)
class Step:
    """A dense layer, a cut to the first ``width`` columns, or else a scaling to unit length."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    activation: str = "Identity"
    width: int | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """Apply it to [rows, width]."""
        if self.width:
            return x[:, : self.width]
        if self.weight is None:
            return functional.normalize(x)
        bias = None if self.bias is None else self.bias.to(x.device)
        return _ACTIVATIONS[self.activation](functional.linear(x, self.weight.to(x.device), bias))


@dataclass(frozen=True)
class SentenceHead:
    """What a model does around its transformer. The defaults give the mean token state."""

    is_trained: bool = False
    """Whether the model was trained to embed sentences."""
    prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    window: int = 512
    """The most tokens that the model reads at once."""
    poolings: list[str] = field(default_factory=lambda: ["mean"])
    steps: list[Step] = field(default_factory=list)

    @cached_property
    def digest(self) -> str:
        """A digest of all that the embeddings depend on, the same on every device."""
        text = self.prompt, self.pools_prompt, self.lower_case, self.window, self.poolings
        digest = hashlib.sha256(repr(text).encode())
        for step in self.steps:
            digest.update(f"{step.activation}{step.width or ''}".encode())
            for values in (step.weight, step.bias):
                digest.update(b"-" if values is None else values.cpu().numpy().tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class SentenceBackbone(TextBackbone):
    """A text's embedding, followed by its mean token state after each of ``layers``.

    ``max_length`` bounds the whole text. It is read in windows, which are pooled one by one and
    averaged by their lengths.
    """

    head: SentenceHead
    layers: list[int]

    def vectors(self, examples: Sequence[str]) -> list[Tensor]:
        """Return each text's embedding and inner states, [1, width]."""
        return self._computed_once(self._embed, examples, text_bytes, "sentence", *self._reading)

    def widths(self, total: int) -> list[int]:
        """Return the widths of the embedding and of each inner state, given their sum."""
        config = self.model.config()
        names = ("hidden_size", "dim", "n_embd", "d_model")
        inner = [next(config[name] for name in names if name in config) for _ in self.layers]
        return [total - sum(inner), *inner]

    def identity(self) -> tuple[object, ...]:
        """Return what two backbones share if either can stand in for the other."""
        return *super().identity(), *self._reading

    @property
    def _reading(self) -> tuple[object, ...]:
        return self.head.digest, self.layers, int(self.max_length)

    def _embed(self, texts: list[str]) -> list[Tensor]:
        tokenizer = self.model.preprocessor()
        n_before, n_after = self._frame()
        limit = _CHARACTERS_PER_TOKEN * self.max_length
        rows = self._tokenize([self.head.prompt + text[:limit] for text in texts])
        self.notices.check_vocabulary(rows, tokenizer, self.model.name)
        self.notices.check_lengths(rows, self.max_length, "encoder")
        windows = [self._windows(row or [0], n_before, n_after) for row in rows]
        inputs = [torch.tensor(window) for window in chain.from_iterable(windows)]
        n_skipped = n_before if self.head.prompt and not self.head.pools_prompt else 0
        pooled = stack_batches(partial(self._pool, n_skipped), inputs, self.device)
        if len(inputs) > len(texts):
            lengths = [max(1, len(window) - n_before - n_after) for window in inputs]
            pooled = _means(pooled, lengths, list(map(len, windows)))
        embeddings, *inner = pooled.split(self.widths(pooled.shape[1]), 1)
        for step in self.head.steps:
            embeddings = step(embeddings)
        return [row.clone() for row in torch.cat([embeddings, *inner], 1).split(1)]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if self.head.lower_case:
            texts = [text.lower() for text in texts]
        texts = list(map(without_surrogates, texts))
        encoded = self.model.preprocessor()(texts, truncation=True, max_length=self.max_length)
        return list(encoded["input_ids"])

    def _frame(self) -> tuple[int, int]:
        """Return how many tokens come before a text, the prompt's included, and how many after."""
        added = self.model.preprocessor()("a", return_special_tokens_mask=True)
        n_after = added["special_tokens_mask"][::-1].index(0)
        return len(self._tokenize([self.head.prompt])[0]) - n_after, n_after

    def _windows(self, row: list[int], n_before: int, n_after: int) -> list[list[int]]:
        """Cut a text's tokens into windows, each with the tokens before and after the text."""
        if len(row) <= self._window:
            return [row]
        size = self._window - n_before - n_after
        if size < 1:
            raise ValueError(
                f"The prompt fills all {self._window} tokens that the model reads at once."
            )
        end = len(row) - n_after
        before, text, after = row[:n_before], row[n_before:end], row[end:]
        return [before + text[at : at + size] + after for at in range(0, len(text), size)]

    @cached_property
    def _window(self) -> int:
        return min(self.head.window, self._max_tokens())

    def _pool(self, n_skipped: int, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return each window's pooled states, without its first ``n_skipped`` tokens."""
        counted = mask.clone()
        counted[:, :n_skipped] = False
        *inner, last = self._states(inputs, mask)
        parts = [POOLINGS[name](last.float(), counted) for name in self.head.poolings]
        parts += [_mean_pooling(states.float(), counted) for states in inner]
        return torch.cat(parts, 1)

    def _states(self, inputs: Tensor, mask: Tensor) -> list[Tensor]:
        """Return the token states after each of ``layers``, and the model's output."""
        model = self.model.encoder(self.device)
        if self.can_train_top_layers:
            depths = [*self.layers, model.config.num_hidden_layers]
            return states_after(model, inputs, mask, depths, bf16=self.bf16)
        with self.autocast():
            output = model(
                input_ids=inputs, attention_mask=mask.long(), output_hidden_states=bool(self.layers)
            )
        return [*(output.hidden_states[at] for at in self.layers), output.last_hidden_state]


def _means(values: Tensor, weights: list[int], sizes: list[int]) -> Tensor:
    """Return the weighted mean of each run of ``sizes`` rows."""
    runs = zip(values.split(sizes), values.new_tensor(weights).split(sizes), strict=True)
    return torch.stack([share / share.sum() @ rows for rows, share in runs])


def _first_token_pooling(states: Tensor, mask: Tensor) -> Tensor:
    return _token(states, mask.int().argmax(1))


def _max_pooling(states: Tensor, mask: Tensor) -> Tensor:
    return states.masked_fill(~mask[..., None], -1e9).amax(1)


def _mean_pooling(states: Tensor, mask: Tensor) -> Tensor:
    return _weighted_mean(states, mask.float())


def _sqrt_length_pooling(states: Tensor, mask: Tensor) -> Tensor:
    return _mean_pooling(states, mask) * mask.sum(1, keepdim=True).sqrt()


def _position_weighted_pooling(states: Tensor, mask: Tensor) -> Tensor:
    return _weighted_mean(states, _positions(mask))


def _last_token_pooling(states: Tensor, mask: Tensor) -> Tensor:
    return _token(states, _positions(mask).argmax(1))


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None] @ states)[:, 0] / weights.sum(1, keepdim=True).clamp(min=1)


def _positions(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device, dtype=torch.float32)


def _token(states: Tensor, position: Tensor) -> Tensor:
    return states.take_along_dim(position[:, None, None], 1)[:, 0]


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": _first_token_pooling,
    "max": _max_pooling,
    "mean": _mean_pooling,
    "mean_sqrt_len_tokens": _sqrt_length_pooling,
    "weightedmean": _position_weighted_pooling,
    "lasttoken": _last_token_pooling,
}
"""From token states and their mask to [rows, width]."""


def read_head(model: Pretrained) -> SentenceHead:
    """Return the model's own pooling, dense layers, prompt and length."""
    check_no_own_code(model.name, model.config())
    if not Path(model.name).expanduser().is_dir():
        _download_settings(model)
    try:
        head = _read_head(model.folder) if _modules(model.folder) else SentenceHead()
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"model={model.name!r} has sentence-transformers settings that can't be followed: "
            f"{error}. {WRAP_IT}"
        ) from error
    if _E5.fullmatch(model.name) and not head.prompt:
        # E5 was trained with a prompt, which only its model card tells.
        return replace(head, prompt="query: ")
    return head


def _read_head(folder: Path) -> SentenceHead:
    reading = _settings(folder / "sentence_bert_config.json")
    prompts = _settings(folder / "config_sentence_transformers.json")
    for name, value in (reading | prompts).items():
        if value and name not in _HANDLED and value != _USUAL.get(name):
            raise ValueError(f"it has {name}={value!r:.200}")
    head = SentenceHead(
        is_trained=True,
        prompt=prompts.get("prompts", {}).get(prompts.get("default_prompt_name"), ""),
        lower_case=bool(reading.get("do_lower_case")),
        window=reading.get("max_seq_length") or 2**30,  # Newer models leave it to the tokenizer.
    )
    for module in _modules(folder):
        library, *_, kind = module["type"].split(".")
        if library != "sentence_transformers":
            raise ValueError(f"its module {module['type']!r} is code of its own")
        if kind == "Pooling":
            head = _with_pooling(head, folder / module["path"])
        elif kind == "Dense":
            head.steps.append(_dense(folder / module["path"]))
        elif kind == "Normalize":
            head.steps.append(Step())
        elif kind not in ("Transformer", "Dropout"):
            raise ValueError(f"it has a {kind!r} module")
    width = prompts.get("truncate_dim")
    if width:
        head.steps.append(Step(width=int(width)))
    return head


def _modules(folder: Path) -> list[dict[str, str]]:
    file = folder / "modules.json"
    return list(json.loads(file.read_bytes())) if file.is_file() else []


def _with_pooling(head: SentenceHead, folder: Path) -> SentenceHead:
    config = json.loads((folder / "config.json").read_bytes())
    flagged = [name for name, flag in _POOLING_FLAGS.items() if config.get(flag)]
    names = config.get("pooling_mode") or flagged or "mean"
    poolings = [names] if isinstance(names, str) else list(names)
    if not set(poolings) <= POOLINGS.keys():
        raise ValueError(f"it pools by {names!r}")
    return replace(head, poolings=poolings, pools_prompt=config.get("include_prompt", True))


def _dense(folder: Path) -> Step:
    config = json.loads((folder / "config.json").read_bytes())
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    source = config.get("module_input_name", "sentence_embedding")
    if activation not in _ACTIVATIONS or config.get("use_residual") or "sentence" not in source:
        raise ValueError(f"it has a dense layer with {config}")
    if (folder / "model.safetensors").is_file():
        weights = load_file(folder / "model.safetensors")
    else:
        weights = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    weights = {name: values.float() for name, values in weights.items()}
    return Step(weights["linear.weight"], weights.get("linear.bias"), activation)


def _settings(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


@lru_cache
def _download_settings(model: Pretrained) -> None:
    """Raise unless the folder ends up with all the settings that the hub has, if any."""
    modules = _modules(model.folder)
    needed = (each["path"] for each in modules if each["type"].endswith(("Pooling", "Dense")))
    if modules and all((model.folder / path / "config.json").is_file() for path in needed):
        return
    try:
        # modules.json comes last, so that it shows that the download was whole.
        for files in (_SETTINGS_FILES, ["config.json", "modules.json"]):
            _download_files(model.name, model.folder.name, files)
    except Exception as error:  # The hub client's network errors share no narrower base.
        raise OSError(
            f"The Hugging Face hub could not be asked how model={model.name!r} pools its tokens. "
            f"Run once with the network. A plain language model can be passed as its folder, "
            f"{model.folder}. The cause: {error}"
        ) from error


def _download_files(name: str, commit: str, patterns: list[str]) -> None:
    """Download those of a commit's files that match, or raise if they can't be listed."""
    import huggingface_hub as hub

    hub.snapshot_download(name, revision=commit, allow_patterns=patterns)
    try:  # Where the files were never listed, that download has failed silently.
        hub.get_cached_repo_tree(name, revision=commit)
    except hub.errors.CachedRepoTreeNotFoundError:
        # Some mirrors list a branch's files, but not a commit's.
        files = hub.list_repo_files(name)
        for file in hub.utils.filter_repo_objects(files, allow_patterns=patterns):
            hub.hf_hub_download(name, file, revision=commit)
