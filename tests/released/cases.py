"""The calls that a release's folder was written with, and that tests make again on today's code."""

import argparse
import inspect
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import modal_bemps
from modal_bemps import experiments
from modal_bemps.cli.main import main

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
    return {"calls": calls, "commands": _commands()}


def _arguments(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _default(value):
    return getattr(value, "__name__", None) or repr(value)


def _commands():
    target = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with target as parse_args, suppress(SystemExit):
        main([])
    commands = parse_args.call_args.args[0]._subparsers._group_actions[0].choices
    return {
        name: {
            flag: {"nargs": a.nargs, "required": a.required, "choices": list(a.choices or [])}
            for at, a in enumerate(parser._actions)
            for flag in a.option_strings or [f"argument {at}"]
        }
        for name, parser in commands.items()
    }
