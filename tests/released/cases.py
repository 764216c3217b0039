"""The calls that a release's folder was written with, and that tests make again on today's code."""

import inspect
from functools import partial

import click
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import modal_bemps
from modal_bemps import experiments
from modal_bemps.cli.main import cli
from modal_bemps.cli.options import ListOption

WORDS = ["good", "fine", "great", "bad", "dull", "awful"]
TEXTS = [f"{first} {second}" for first in WORDS for second in WORDS]
LABELS = ["yes" if WORDS.index(text.split()[0]) < 3 else "no" for text in TEXTS]
_SMALL = {"n_members": 2, "max_epochs": 3, "random_state": 0}
COMMITTEES = {
    "text_frozen": ("TextCommittee", {"model": "text_model", "trainable_layers": 0, **_SMALL}),
    "text_one_layer": ("TextCommittee", {"model": "text_model", "n_dropout": 2, **_SMALL}),
    "text_all": ("TextCommittee", {"model": "text_model", "trainable_layers": "all", **_SMALL}),
    "image_frozen": ("ImageCommittee", {"model": "image_model", **_SMALL}),
    "image_one_layer": (
        "ImageCommittee",
        {"model": "image_model", "trainable_layers": 1, **_SMALL},
    ),
    "token_frozen": ("TokenCommittee", {"model": "text_model", **_SMALL}),
    "token_one_layer": ("TokenCommittee", {"model": "text_model", "trainable_layers": 1, **_SMALL}),
}

_VIEWS = {"encoders": ["text_model", "words"], "unlabelled": TEXTS}
_SETS = [set(text.split()) for text in TEXTS]
FEW_SHOT = {
    "classes": ("FewShotCommittee", {"classes": ["yes", "no"], **_VIEWS}, LABELS),
    "label_sets": ("FewShotCommittee", {"classes": WORDS, **_VIEWS}, _SETS),
    "numbers": ("FewShotRegressor", {"encoders": ["text_model"]}, list(map(len, TEXTS))),
    "neural_label_sets": ("TextCommittee", COMMITTEES["text_frozen"][1], _SETS),
}


def rows_for(kind):
    if kind == "ImageCommittee":
        return np.random.RandomState(0).rand(len(LABELS), 8, 8), LABELS
    if kind == "TokenCommittee":
        sentences = [text.split() for text in TEXTS]
        return sentences, [["B-X" if word in WORDS[:2] else "O" for word in s] for s in sentences]
    return TEXTS, LABELS


_TABLE = pd.DataFrame({"text": TEXTS, "stars": np.arange(36) % 5, "shop": ["a", "b", None] * 12})
_GUESSED = _TABLE.assign(llm=[None, *LABELS[:-1]])
_RATED = _TABLE.assign(llm=_TABLE.stars + 10.5)
_WEAK = {"encoders": ["text_model"], "weak_label_columns": ["llm"]}
_WORDS, _TAGS = rows_for("TokenCommittee")
FEW_SHOT_3 = {
    "weak_classes": ("FewShotCommittee", {"unlabelled": _GUESSED, **_WEAK}, _GUESSED, LABELS),
    "weak_numbers": (
        "FewShotRegressor",
        {"unlabelled": _RATED, **_WEAK},
        _RATED,
        list(map(len, TEXTS)),
    ),
    "tagger": ("FewShotTagger", {"encoders": ["text_model"]}, _WORDS, _TAGS),
    "guessing_tagger": ("FewShotTagger", {"encoders": ["tag_model"]}, _WORDS, _TAGS),
}


def outputs_of(model, X):
    """Return a model's probabilities or numbers at a few rows, end to end."""
    predict = getattr(model, "predict_proba", model.predict)
    return np.concatenate([np.ravel(row) for row in predict(X[::7])])


def _run(make_model, folder, seeds):
    strategies = {
        "cover": "cover",
        "coremse": modal_bemps.bemps_coremse,
        "top rows": partial(modal_bemps.bemps_corelog, diversify=False),
    }
    data = experiments.Dataset(TEXTS[::2], LABELS[::2], TEXTS[1::2], LABELS[1::2])
    protocol = {"n_start": 6, "batch_size": 3, "n_rounds": 2}
    return experiments.run_experiment(
        folder, {"words": data}, make_model(), strategies, seeds=seeds, **protocol
    )


def _pipeline():
    return make_pipeline(TfidfVectorizer(), modal_bemps.ClassifierCommittee(LogisticRegression()))


def _text_committee():
    return modal_bemps.TextCommittee("text_model", trainable_layers=0, cache_dir=False)


EXPERIMENTS = {
    "pipeline": partial(_run, _pipeline),
    "text": partial(_run, _text_committee),
    "text_in_pipeline": partial(_run, lambda: make_pipeline(_text_committee())),
}


def public_interface():
    """Return the arguments of every public function and method, and every command's flags."""
    calls = {}
    for module in (modal_bemps, experiments):
        for name in module.__all__:
            value, prefix = getattr(module, name), f"{module.__name__}.{name}"
            calls[prefix] = _arguments(value)
            for method, member in inspect.getmembers(value) if inspect.isclass(value) else []:
                function = getattr(member, "fget", member)
                is_ours = str(getattr(function, "__module__", "")).startswith("modal_bemps")
                if is_ours and inspect.isroutine(function) and not method.startswith("_"):
                    calls[f"{prefix}.{method}"] = _arguments(function)
    commands = {name: _flags(command) for name, command in cli.commands.items()}
    return {"calls": calls, "commands": commands}


def _arguments(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _default(value):
    return getattr(value, "__name__", None) or repr(value)


def _flags(command):
    """Describe a command's arguments, numbered from 1, and each spelling of its options."""
    params = command.get_params(click.Context(command, **cli.context_settings))
    arguments = [param for param in params if isinstance(param, click.Argument)]
    by_name = {f"argument {number}": param for number, param in enumerate(arguments, 1)}
    for param in params:
        if isinstance(param, click.Option):
            by_name |= dict.fromkeys(param.opts + param.secondary_opts, param)
    return {
        name: {
            "nargs": _nargs(param),
            "required": param.required,
            "choices": list(getattr(param.type, "choices", [])),
        }
        for name, param in by_name.items()
    }


def _nargs(param):
    """Return how many values it takes, in the stored files' notation, which is argparse's."""
    if isinstance(param, ListOption):
        return "+"
    if isinstance(param, click.Option) and param.is_flag:
        return 0
    return {1: None, -1: "*"}[param.nargs]
