"""Every mode's defaults on skewed classes and on many classes, with a real pretrained model."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from modal_bemps import ImageCommittee, TextCommittee, TokenCommittee

SKEWS = [0.5, 0.87, 0.98]
NOISE = 0.01
"""Four wrong rows in 400."""


def skewed(rows, is_common, skew, size):
    """Return a training set in which one class has this share, and the rest weighted alike."""
    common, rare = np.flatnonzero(is_common), np.flatnonzero(~is_common)
    n_common = round(skew * size)
    known = np.r_[common[:n_common], rare[: size - n_common]]
    rest = np.setdiff1d(np.arange(len(is_common)), known)[-400:]
    y = is_common[rest]
    weights = np.where(y, skew / y.sum(), (1 - skew) / (~y).sum())
    return ([rows[at] for at in known], is_common[known]), ([rows[at] for at in rest], y, weights)


@pytest.mark.parametrize("skew", SKEWS)
def test_frozen_heads_match_a_logistic_regression_at_any_skew(minilm, reviews, skew):
    training, test = skewed(reviews[0], np.array(reviews[1]) == "negative", skew, 130)
    committee = TextCommittee(minilm, trainable_layers=0, random_state=0).fit(*training)
    known, unseen = (torch.cat(committee._mode.inputs(X)) for X, *_ in (training, test))
    peer = LogisticRegression().fit(known, training[1]).score(unseen, *test[1:])
    assert committee.score(*test) >= max(peer - 0.02, skew - NOISE)


@pytest.mark.parametrize("skew", SKEWS[1:])
@pytest.mark.parametrize("layers", [1, "all"])
def test_fine_tuning_reaches_the_majority_rate(minilm, tiny_model, reviews, layers, skew):
    training, test = skewed(reviews[0], np.array(reviews[1]) == "negative", skew, 50)
    options = {"trainable_layers": layers, "random_state": 0}
    model = minilm if layers == 1 else tiny_model()  # All of MiniLM would train for minutes.
    assert TextCommittee(model, **options).fit(*training).score(*test) >= skew - NOISE


@pytest.mark.parametrize("skew", SKEWS[1:])
def test_the_default_for_images_reaches_the_majority_rate(tiny_image_model, skew):
    digits = load_digits()
    training, test = skewed(digits.images / 16, digits.target != 8, skew, 200)
    committee = ImageCommittee(tiny_image_model(), random_state=0).fit(*training)
    assert committee.score(*test) >= skew - NOISE


def test_the_default_for_tags_reaches_the_majority_rate(minilm, reviews):
    sentences = [text.split() for text in reviews[0][:120]]
    rng = np.random.default_rng(0)
    tags = [(rng.random(len(words)) < 0.02).tolist() for words in sentences]
    committee = TokenCommittee(minilm, random_state=0).fit(sentences[:60], tags[:60])
    assert committee.score(sentences[60:], tags[60:]) >= 1 - np.concatenate(tags[60:]).mean()


def test_one_layer_keeps_up_with_frozen_heads_on_many_classes(minilm, reviews):
    words = sorted({word for text in reviews[0] for word in text.split() if len(word) > 6})[:60]
    openings = ["the", "so", "what about", "my", "not", "a", "this is", "very"]
    texts = [f"{opening} {word}" for opening in openings for word in words]
    labels = words * len(openings)
    scores = [
        TextCommittee(minilm, trainable_layers=layers, n_members=1, random_state=0)
        .fit(texts[:360], labels[:360])
        .score(texts[360:], labels[360:])
        for layers in (0, 1)
    ]
    assert scores[1] >= scores[0] - 0.03
