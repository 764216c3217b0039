"""What every strategy promises, for every kind of committee and under both kinds of learner."""

import copy
import pickle
import random
from functools import cache, partial

import modAL.models
import numpy as np
import pytest
import torch
from formulas import Table, random_votes
from scipy import sparse
from sklearn import ensemble
from sklearn.datasets import make_blobs
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from skorch import NeuralNetClassifier
from torch import nn

import modal_bemps as mb
from modal_bemps.strategies.table import ALL_STRATEGIES

pytestmark = pytest.mark.modal
NAMES = list(ALL_STRATEGIES)
NEEDS = {name: row.needs for name, row in ALL_STRATEGIES.items()}
NEED_DISAGREEMENT = [n for n in NAMES if NEEDS[n] in ("committee", "posterior", "covariance")]
X, y = make_blobs(70, 4, centers=3, cluster_std=5, random_state=0)
X = X.astype(np.float32)


def cubes(p):
    return (p**3).sum(-1)


def of_the_second_class(strategy, learner, *arguments, **options):
    """The models here have classes of different types, and an unfitted one has none."""
    estimator = learner.estimator if isinstance(learner, modAL.models.base.BaseLearner) else learner
    target = getattr(estimator, "classes_", range(2))[1]
    return strategy(learner, *arguments, target=target, **options)


def module():
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 3))


class ByLength:
    """No scikit-learn estimator: only vote_proba and classes_."""

    classes_ = np.arange(3)

    def vote_proba(self, texts):
        return random_votes(100)[[len(text) % 100 for text in texts]]


def wrapped(estimator, **options):
    return mb.ClassifierCommittee(estimator, **{"n_members": 3, "random_state": 0} | options)


def skorch_net():
    return NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, max_epochs=2, verbose=0)


NUMERIC = {
    "classifier committee": lambda: wrapped(LogisticRegression()),
    "sparse": lambda: wrapped(LogisticRegression()),
    "skorch committee": lambda: wrapped(skorch_net()),
    "skorch dropout": lambda: wrapped(skorch_net(), n_members=1, n_dropout=4),
    "few-shot": lambda: mb.FewShotCommittee(random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(50),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(5),
    "bagging": lambda: ensemble.BaggingClassifier(GaussianNB(), max_features=2),
    "soft voting": lambda: ensemble.VotingClassifier(
        [("a", GaussianNB()), ("b", LogisticRegression())], voting="soft"
    ),
    "modal committee": lambda: modAL.models.Committee(
        [mb.ActiveLearner(GaussianNB()), mb.ActiveLearner(LogisticRegression())]
    ),
    "single classifier": LogisticRegression,
    "single skorch net": skorch_net,
}
TEXTUAL = {
    "pipeline ending in a committee": lambda: make_pipeline(
        TfidfVectorizer(), wrapped(LogisticRegression())
    ),
    "pipeline ending in a forest": lambda: make_pipeline(
        TfidfVectorizer(), ensemble.RandomForestClassifier(9)
    ),
    "few-shot on n-grams": lambda: mb.FewShotCommittee(["words", "characters"]),
    "committee of hard voters": lambda: wrapped(make_pipeline(TfidfVectorizer(), LinearSVC())),
    "committee of pipelines": lambda: wrapped(
        make_pipeline(TfidfVectorizer(), LogisticRegression())
    ),
}
NEURAL = {
    "frozen": {"trainable_layers": 0},
    "top layer": {"trainable_layers": 1},
    "all layers": {"trainable_layers": "all"},
    "text dropout": {"n_members": 1, "n_dropout": 4},
    "few-shot on texts": {},
    "images": {},
    "words": {},
    "few-shot on words": {},
}
TAGGERS = ["words", "few-shot on words"]


@pytest.fixture(scope="module")
def fitted(reviews, tiny_model, tiny_image_model):
    texts = reviews[0][:70]

    @cache
    def make(kind):
        if kind == "any object":
            return ByLength(), texts[30:]
        if kind in NEURAL:
            options = {"n_members": 3, "max_epochs": 1, "random_state": 0} | NEURAL[kind]
            if kind == "images":
                rows = np.random.default_rng(0).random((70, 5, 5))
                model = mb.ImageCommittee(tiny_image_model(), **options)
                return model.fit(rows[:30], y[:30]), rows[30:]
            if kind in TAGGERS:  # Of one length, which modAL's own learner needs.
                rows = [text.split()[:3] for text in texts]
                model = mb.TokenCommittee(tiny_model(), **options)
                if kind == "few-shot on words":
                    model = mb.FewShotTagger([tiny_model()], unlabelled=rows, random_state=0)
                return model.fit(rows[:30], np.resize(y, (30, 3))), rows[30:]
            model = mb.TextCommittee(tiny_model(), **options)
            if kind == "few-shot on texts":
                model = mb.FewShotCommittee([tiny_model(), "words"], unlabelled=texts)
        else:
            model = (NUMERIC | TEXTUAL)[kind]()
        rows = texts if kind not in NUMERIC else sparse.csr_matrix(X) if kind == "sparse" else X
        model.fit(rows[:30], y[:30])
        return model, rows[30:]

    return make


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def strategy(name, tiny_model):
    function = ALL_STRATEGIES[name].function
    if name == "own rule":
        return partial(function, rule=cubes)
    if name == "relevance":
        return partial(of_the_second_class, function)
    return partial(function, model=tiny_model()) if name == "alps" else function


def refusal(name, kind):
    if name in NEED_DISAGREEMENT and kind.startswith("single"):
        return "needs a committee"
    if ALL_STRATEGIES[name].needs_text and kind in [*NUMERIC, "images", *TAGGERS]:
        return "is for text only"
    if NEEDS[name] in ("gradients", "features"):
        causes = dict.fromkeys(TAGGERS, "needs one .* per row")
        return (causes | {"any object": "needs numeric features"}).get(kind)
    return None


def global_state():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))  # noqa: NPY002


def plain(rows):
    return np.asarray(rows.toarray() if sparse.issparse(rows) else rows).tolist()


@pytest.mark.parametrize("kind", [*NUMERIC, *TEXTUAL, *NEURAL, "any object"])
def test_contract(fitted, strategy, name, kind):
    model, pool = fitted(kind)
    learners = [mb.ActiveLearner(model, strategy), modAL.models.ActiveLearner(model, strategy)]
    if cause := refusal(name, kind):
        for learner in learners:
            with pytest.raises(TypeError, match=cause):
                learner.query(pool)
        return
    state, untouched = global_state(), copy.deepcopy(pool)
    for size in (1, 2, 7, 40):
        positions, scores = strategy(model, pool, size, random_state=1, return_scores=True)
        assert positions.dtype.kind == "i"
        assert positions.shape == scores.shape == (size,)
        assert len(set(positions) & set(range(40))) == size
        assert np.isfinite(scores).all()
        assert (np.diff(scores) <= 0).all()
        for learner in learners if size in (2, 7) else []:
            again, rows = learner.query(pool, n_instances=size, random_state=1)
            assert again.tolist() == positions.tolist()
            assert plain(rows) == [plain(pool)[position] for position in positions]
    strategy(model, pool, 3)
    assert global_state() == state
    assert plain(pool) == plain(untouched)
    twin_strategy, twin = pickle.loads(pickle.dumps((strategy, model)))
    again, _ = twin_strategy(twin, pool, 40, random_state=1, return_scores=True)
    assert again.tolist() == positions.tolist()


@pytest.mark.parametrize("kind", ["classifier committee", "skorch committee", *NEURAL])
def test_fitting_leaves_global_state_alone_and_prints_nothing(fitted, kind, capsys):
    model, pool = fitted(kind)
    state = global_state()
    labels = np.resize(y, (40, 3)) if kind in TAGGERS else y[30:]
    copy.copy(model).set_params(random_state=None).fit(pool, labels)
    assert global_state() == state
    assert capsys.readouterr().out == ""


def test_a_seeded_committee_seeds_the_strategy(fitted, strategy):
    model, pool = fitted("frozen")
    assert strategy(model, pool, 8).tolist() == strategy(model, pool, 8).tolist()


def test_copies_of_a_picked_row_are_passed_over(fitted, strategy, name):
    model, texts = fitted("pipeline ending in a committee")
    pool = texts[:2] * 4
    positions = strategy(model, pool, 5)
    assert (len(set(positions)), len({pool[position] for position in positions})) == (5, 2)
    pool = [texts[strategy(model, texts)[0]]] * 600 + [f"{t} {n}" for t in texts for n in range(10)]
    distinct = len({pool[position] for position in strategy(model, pool, 30)})
    assert distinct < 30 if name == "random" else distinct == 30


@pytest.mark.filterwarnings("ignore:The committee's members never disagree")
def test_ties_are_seeded_and_equal_votes_are_not_copies(fitted, strategy):
    model, _ = fitted("pipeline ending in a committee")
    unknown_words = [f"zq{number}" for number in range(60)]
    batches = {frozenset(strategy(model, unknown_words, 4, random_state=seed)) for seed in range(4)}
    assert [len(batch) for batch in batches] == [4] * 4


def test_sizes(fitted, strategy):
    model, pool = fitted("frozen")
    with pytest.warns(UserWarning, match="only 3 rows"):
        assert sorted(strategy(model, pool[:3], 5)) == [0, 1, 2]
    for size in (0, -1, 2.5, True):
        with pytest.raises(ValueError, match="n_instances"):
            strategy(model, pool, size)
    with pytest.raises(ValueError, match="empty"):
        strategy(model, [])


def test_an_unfitted_committee_still_gives_a_batch(reviews, tiny_model, strategy):
    for model in (mb.TextCommittee(tiny_model()), TEXTUAL["pipeline ending in a forest"]()):
        assert len(set(strategy(model, reviews[0][:30], 6))) == 6


@pytest.mark.parametrize("name", NEED_DISAGREEMENT)
def test_identical_members_get_a_warning_and_a_batch(strategy):
    table = Table(random_votes(30, members=1).repeat(5, axis=1))
    with pytest.warns(UserWarning, match="never disagree"):
        positions, scores = strategy(table, table.pool, 6, return_scores=True)
    assert (len(set(positions)), scores.tolist()) == (6, [0] * 6)


@pytest.mark.parametrize("name", [name for name in NAMES if NEEDS[name] != "nothing"])
@pytest.mark.parametrize("spoil", [np.log, lambda P: np.where(P.max() == P, np.nan, P)])
def test_bad_votes_are_an_error(strategy, spoil):
    table = Table(spoil(random_votes(30)))
    with pytest.raises(ValueError, match=r"logits|NaN"):
        strategy(table, table.pool, 3)
