import formulas
import modAL.models
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from transformers import AutoModel, AutoTokenizer

import modal_bemps as mb
from modal_bemps import ActiveLearner, TokenCommittee
from modal_bemps.adapters import protocol
from modal_bemps.networks import token
from modal_bemps.networks.backbone import pad

MODES = [0, 1, "all"]
PEOPLE = ["Maria", "Okonkwo", "John", "Li", "Svetlana", "Ahmed", "Grace", "Takeshi"]
PLACES = ["Paris", "Ouagadougou", "Peru", "Oslo", "Kenya", "Tokyo", "Chicago", "Nepal"]
FRAMES = ["{} flew to {} .", "Yesterday {} left {} in a hurry .", "{} likes {}", "Is {} in {} ?"]
X = [
    FRAMES[(at + at // 8) % 4].format(PEOPLE[at % 8], PLACES[(at + at // 8) % 8]).split()
    for at in range(32)
]
Y = [["PER" if w in PEOPLE else "LOC" if w in PLACES else "O" for w in words] for words in X]


@pytest.fixture
def quick(tiny_model):
    defaults = {"n_members": 3, "max_epochs": 2, "random_state": 0, "device": "cpu"}
    return lambda **options: TokenCommittee(**{"model": tiny_model()} | defaults | options)


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-cased", "FacebookAI/roberta-base"])
@torch.no_grad()
def test_a_word_is_the_real_models_state_at_its_first_token(name):
    words = ["Ouagadougou's", "e-mail", "naïve", "is", "东京", "."]
    inputs = AutoTokenizer.from_pretrained(name, add_prefix_space=True)(
        words, is_split_into_words=True, return_tensors="pt"
    )
    firsts = [inputs.word_ids().index(at) for at in range(len(words))]
    states = AutoModel.from_pretrained(name)(inputs["input_ids"])[0][0, firsts]
    for layers in MODES:
        mode = TokenCommittee(name, trainable_layers=layers, device="cpu")._new_mode()
        (output,) = features = mode.inputs(mode.encoder.first_examples([words]))
        if layers:
            output = mode.pretrained_layers()[0].eval()(**pad(features, mode.encoder.device))
        torch.testing.assert_close(output.float(), states, atol=2e-2, rtol=0)


@given(st.lists(st.integers(1, 9), max_size=40), st.integers(1, 24))
def test_windows_tag_each_word_once_with_context_on_both_sides(sizes, room):
    starts = np.cumsum([0, *sizes])
    words = [list(range(start, start + size)) for start, size in zip(starts, sizes, strict=False)]
    tagged = []
    for window in token._into_windows(words, room):
        ids, marked = window[:, 0], window[window[:, 1] == 1, 0]
        assert ids.tolist() == list(range(ids[0], ids[0] + min(room, starts[-1])))
        assert marked[0] - ids[0] >= min(room // 4, marked[0])
        assert ids[-1] - marked[-1] >= min(room // 4, starts[-1] - 1 - marked[-1])
        tagged += marked.tolist()
    assert tagged == starts[:-1].tolist()


@pytest.mark.parametrize("layers", [0, 1])
def test_the_defaults_learn_and_tag_a_long_sentence_to_its_end(minilm, layers):
    committee = TokenCommittee(minilm, trainable_layers=layers, n_members=1, max_length=32)
    committee.set_params(random_state=0).fit(X[:24], Y[:24])
    assert committee.score(X[24:], Y[24:]) > 0.95
    long, tags = ([item for row in rows for item in row] for rows in (X, Y))
    assert np.mean(np.equal(committee.predict([long])[0], tags)[-60:]) > 0.9


@pytest.mark.parametrize("layers", MODES)
@pytest.mark.parametrize("n_dropout", [0, 2])
def test_every_word_gets_a_tag_whatever_its_batch(quick, layers, n_dropout):
    committee = quick(trainable_layers=layers, n_dropout=n_dropout, max_length=16).fit(X, Y)
    odd = [["", " ", "\u200b", "🎬", "\ud83d", "[SEP]"], [], ["x" * 99, "New York"], X[1] * 9, []]
    together = committee.vote_proba(odd)
    assert [v.shape for v in together] == [(len(w), 3 * max(1, n_dropout), 3) for w in odd]
    for words, votes in zip(odd, together, strict=True):
        np.testing.assert_allclose(committee.vote_proba([words])[0], votes, atol=1e-3)
    assert committee.predict(odd) == [
        committee.classes_[p.argmax(1)].tolist() for p in committee.predict_proba(odd)
    ]


@pytest.mark.parametrize("validation", ["dynamic", "constant", "none", "fixed"])
def test_a_sentence_stays_on_one_side_and_a_lone_tag_trains(quick, validation, monkeypatch):
    fits, fit = [], TokenCommittee._fit_members
    monkeypatch.setattr(TokenCommittee, "_fit_members", lambda *a: fits.append(a[1]) or fit(*a))
    held = (X[:2], [Y[0], ["NEW", *Y[1][1:]]]) if validation == "fixed" else None
    quick(validation=validation, validation_data=held).fit([["Acme"], [], *X], [["ORG"], [], *Y])
    owner = np.repeat(np.arange(len(fits[0].X)), list(map(len, fits[0].X)))
    for training, checking in fits[0].splits:
        assert 0 in training
        assert not set(owner[training]) & set(owner[checking])
        assert bool(len(checking)) == (validation != "none")


@pytest.mark.parametrize("penalty", [0, 0.5, 1])
@pytest.mark.parametrize("name", ["coremse", "corelog", "entropy", "margin", "bald"])
def test_a_sentences_score_pools_its_words(quick, name, penalty):
    pool = [*X[8:12], []]
    committee = quick(length_penalty=penalty).fit(X[:8], Y[:8])
    P = np.concatenate(committee.vote_proba(pool)).astype(float)
    P /= P.sum(-1, keepdims=True)
    mean = np.sort(P.mean(1))
    strategy, of_words = {
        "coremse": lambda: (mb.bemps_coremse, formulas.gains("mse", P).mean(1)),
        "corelog": lambda: (mb.bemps_corelog, formulas.gains("log", P).mean(1)),
        "entropy": lambda: (mb.max_entropy_sampling, -(mean * np.log(mean)).sum(1)),
        "margin": lambda: (mb.margin_sampling, 1 - mean[:, -1] + mean[:, -2]),
        "bald": lambda: (
            mb.bald_sampling,
            (P * np.log(P)).sum(2).mean(1) - (mean * np.log(mean)).sum(1),
        ),
    }[name]()
    expected, each = [], iter(of_words)
    for words in pool:
        expected.append(sum(next(each) for _ in words) / max(1, len(words)) ** penalty)
    positions, scores = strategy(committee, pool, 5, return_scores=True)
    np.testing.assert_allclose(scores, np.array(expected)[positions], rtol=1e-4)


def test_a_sentences_gain_vector_is_the_sum_of_its_words(monkeypatch):
    monkeypatch.setattr(protocol, "_WORDS_AT_ONCE", 2)
    vectors = torch.arange(12.0).view(6, 2)
    summed = protocol.Sentences(protocol.Spans([1, 0, 3, 2]), 1).vectors(vectors.__getitem__)
    assert summed(np.array([3, 1, 2])).tolist() == [[18, 20], [0, 0], [12, 15]]


@pytest.mark.parametrize(
    "kind", [list, tuple, pd.Series, lambda rows: np.fromiter(map(np.array, rows), object)]
)
@pytest.mark.parametrize("strategy", [mb.bemps_cover, mb.bemps_coremse])
def test_ragged_rows_go_through_the_learner(quick, kind, strategy):
    learner = ActiveLearner(quick(), strategy)
    options = {"X_estimation": kind(X[:3])} if strategy is mb.bemps_coremse else {}
    learner.teach([["and", "so"]], [["O", "O"]])
    assert learner.predict([X[0]]) == [["O"] * len(X[0])]
    for bootstrap in (False, True, False):
        positions, batch = learner.query(kind(X), n_instances=4, **options)
        assert list(map(list, batch)) == [X[at] for at in positions]
        learner.teach(batch, kind([Y[at] for at in positions]), bootstrap=bootstrap)
    assert list(map(len, learner.X_training)) == list(map(len, learner.y_training))
    assert len(learner.y_training) == 13
    assert 0 < learner.score(kind(X), kind(Y)) <= 1


def test_sentences_of_one_length_and_numbered_tags(quick):
    learner = ActiveLearner(
        quick(), X_training=np.array([X[0], X[3]]), y_training=np.eye(2, 5, dtype=int)
    )
    learner.teach([X[1]], [[2] * len(X[1])])
    assert {type(tag) for tag in learner.predict([X[2]])[0]} == {int}


def test_a_pipeline_may_split_the_sentences(quick):
    model = make_pipeline(FunctionTransformer(lambda rows: [row.split() for row in rows]), quick())
    texts = list(map(" ".join, X))
    learner = ActiveLearner(model, X_training=texts[:8], y_training=Y[:8])
    expected = mb.bemps_cover(quick().fit(X[:8], Y[:8]), X[8:], 3)
    assert learner.query(texts[8:], n_instances=3)[0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("rows", "tags", "message"),
    [
        (X[:3], [Y[0], Y[1], Y[2][1:]], "position 2 has 3 words, but y gives it 2 tags"),
        (X[:3], Y[:2], "3 sentences, but y has 2"),
        (X[:2], ["O", "PER"], "lists of tags"),
        ([X[0], "Li left"], Y[:2], "position 1 holds 'Li left'"),
        ([X[0], ["Li", np.nan]], [Y[0], ["PER", "O"]], "word 1 of the sentence at position 1"),
        ([X[0], ["Li", "x"]], [Y[0], ["PER", None]], "sentence at position 1.*missing"),
        ([X[0], ["Li"]], [Y[0], [1]], "sentence at position 1.*Mixed label types"),
        ([["Li"]], [[1]], "Mixed label types"),
        ([[], ["Li"]], [[], [None]], "sentence at position 1"),
        ([X[0], ["Li"]], [Y[0], ["PRE"]], r"y\[1\] has the label 'PRE' at position 0"),
    ],
)
def test_bad_sentences_are_placed_and_change_nothing(quick, rows, tags, message):
    learner = ActiveLearner(quick(classes=["O", "PER", "LOC"]), X_training=X[:5], y_training=Y[:5])
    with pytest.raises(ValueError, match=message):
        learner.teach(rows, tags)
    assert len(learner.X_training) == len(learner.y_training) == 5


def test_cross_validation(quick):
    assert cross_val_score(quick(max_epochs=None), X, Y, cv=2).min() > 0.5


def test_other_mistakes(quick):
    with pytest.raises(ValueError, match="position 1 has 8 words"):
        quick().fit(X[:2], [Y[0], Y[0]])
    with pytest.raises(ValueError, match="length_penalty"):
        quick(length_penalty=2).fit(X, Y)
    with pytest.raises(ValueError, match="every sentence is empty"):
        mb.margin_sampling(quick().fit(X, Y), [[], []])


@pytest.mark.modal
def test_modals_own_learner_refuses_ragged_lists(quick):
    learner = modAL.models.ActiveLearner(quick().fit(X, Y), mb.bemps_coremse)
    with pytest.raises(TypeError, match=r"Use modal_bemps\.ActiveLearner"):
        learner.query(X)


@pytest.mark.parametrize("layers", [0, 1])
def test_from_the_second_round_on_the_encoder_rests(quick, tmp_path, monkeypatch, layers):
    learner = ActiveLearner(quick(trainable_layers=layers, cache_dir=tmp_path))
    for _ in range(3):
        positions, batch = learner.query(X, n_instances=6)
        learner.teach(batch, [Y[at] for at in positions])
        monkeypatch.setattr(token.TokenBackbone, "_token_states", None)
    assert learner.estimator.members_


def test_one_huge_sentence_is_encoded_in_bounded_parts(quick, monkeypatch):
    monkeypatch.setattr(token, "_CHUNK_TOKENS", 500)
    encoder = quick(trainable_layers=1).new_encoder()
    chunks = list(encoder.example_chunks([list(map(str, range(1000)))], "Encoding"))
    assert max(sum(map(len, chunk)) for chunk in chunks) < 500 + 128
    assert sum(encoder.n_items(window) for chunk in chunks for window in chunk) == 1000


@pytest.mark.parametrize("layers", MODES)
def test_the_features_of_some_words_are_gathered_across_parts(quick, monkeypatch, layers):
    committee, words = quick(trainable_layers=layers).fit(X, Y), np.array([40, 41, 77, 99])
    expected = np.concatenate([committee.features([row]) for row in X])[words]
    monkeypatch.setattr(token, "_CHUNK_TOKENS", 20)
    np.testing.assert_allclose(committee.features(X, words), expected, atol=1e-3)


@pytest.mark.parametrize("layers", MODES)
def test_a_saved_committee_is_whole(quick, tmp_path, layers):
    options = {"validation": "fixed", "validation_data": (pd.Series(X[:4]), Y[:4])}
    committee = quick(trainable_layers=layers, length_penalty=0.5, **options).fit(X[4:], Y[4:])
    committee.save(tmp_path)
    loaded = TokenCommittee.load(tmp_path, device="cpu")
    votes = np.concatenate(committee.vote_proba(X))
    np.testing.assert_array_equal(np.concatenate(loaded.vote_proba(X)), votes)
    np.testing.assert_array_equal(np.concatenate(loaded.fit(X[4:], Y[4:]).vote_proba(X)), votes)
    assert loaded.length_penalty == 0.5
