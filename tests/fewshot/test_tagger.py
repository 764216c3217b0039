"""The few-shot tagger, and its maths against literal loops."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import make_scorer
from sklearn.model_selection import cross_val_score

import modal_bemps as mb
from modal_bemps.experiments import Dataset, run_experiment
from modal_bemps.fewshot.chain import Lattice
from modal_bemps.labels.tags import TagSet, entities, to_bio
from modal_bemps.rows.texts import Spans
from modal_bemps.scoring.posterior import greedy_group_picks

PEOPLE = [
    "Maria Lopez",
    "Ahmed",
    "Grace Hopper",
    "Li Wei",
    "John",
    "Olga Petrova",
    "Sam",
    "Anna Berg",
]
PLACES = ["Oslo", "Peru", "New York", "Kenya", "Buenos Aires", "Nepal", "Rome", "South Korea"]
FRAMES = [
    "PER flew to LOC .",
    "In LOC it rained , said PER .",
    "PER likes tea",
    "We left LOC today",
]
TAGS = TagSet.of_types(["A", "B"])


def tagged(people, places, size, seed=0):
    """Sentences with IO tags."""
    rng = np.random.default_rng(seed)
    X, y = [], []
    for frame in np.resize(FRAMES, size):
        pairs = []
        for slot in frame.split():
            names = {"PER": people, "LOC": places}.get(slot)
            words = rng.choice(names).split() if names else [slot]
            pairs += [(word, f"I-{slot}" if names else "O") for word in words]
        X.append([word for word, _ in pairs])
        y.append([tag for _, tag in pairs])
    return X, y


X, y = tagged(PEOPLE[:5], PLACES[:5], 16)
X_NEW, Y_NEW = tagged(PEOPLE[5:], PLACES[5:], 24)


@pytest.fixture(scope="module")
def tagger(minilm):
    return mb.FewShotTagger([minilm], random_state=0).fit(X, y)


@pytest.fixture
def tiny(tiny_model):
    return mb.FewShotTagger([tiny_model()], random_state=0)


@pytest.fixture(scope="module")
def token_classifier(tiny_model, tmp_path_factory):
    """A model that calls every word B-PER."""
    import transformers

    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-MISC"]))
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        tiny_model(), id2label=labels
    )
    model.classifier.bias.data[1] = 20
    folder = tmp_path_factory.mktemp("ner")
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(folder)
    return folder


def valid_sequences(length):
    for codes in product(range(len(TAGS.names)), repeat=length):
        names = TAGS.names[list(codes)].tolist()
        if to_bio(names) == names:
            yield list(codes)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.integers(0, 99))
def test_the_lattice_sums_over_every_valid_sequence(sizes, seed):
    rng = np.random.default_rng(seed)
    scores = 3 * rng.normal(size=(sum(sizes), 5))
    start, step = rng.random(5) * TAGS.may_start, rng.random((5, 5)) * TAGS.may_follow
    lattice = Lattice(*map(torch.from_numpy, (scores, start, step)), Spans(sizes))

    marginals, chosen, likelihoods = [], [], []
    for own in Spans(sizes).split(scores):
        sequences = list(valid_sequences(len(own)))
        weights = np.ones(len(sequences))
        for at, codes in enumerate(sequences):
            weights[at] *= np.exp(own[np.arange(len(own)), codes].sum()) * start[codes[:1]].prod()
            for earlier, later in pairwise(codes):
                weights[at] *= step[earlier, later]
        weights /= weights.sum()
        marginals.append(
            sum(w * np.eye(5)[codes] for w, codes in zip(weights, sequences, strict=True))
        )
        pick = rng.integers(len(sequences))
        chosen += sequences[pick]
        likelihoods.append(weights[pick])
    np.testing.assert_allclose(lattice.marginals(), np.concatenate(marginals), atol=1e-12)
    codes = torch.tensor(chosen, dtype=torch.long)
    np.testing.assert_allclose(lattice.log_likelihoods(codes).exp(), likelihoods)


@given(st.integers(0, 4), st.integers(0, 999))
def test_decoding_finds_the_best_valid_sequence(length, seed):
    P = np.random.default_rng(seed).dirichlet(np.ones(5), length)
    best = max(valid_sequences(length), key=lambda codes: P[np.arange(length), codes].sum())
    assert TAGS.decode(P) == TAGS.names[best].tolist()


@given(st.integers(0, 99))
def test_sentences_are_picked_by_their_gain_after_the_earlier_picks(seed):
    rng = np.random.default_rng(seed)
    features, traces = rng.normal(size=(18, 20)), rng.random((12, 6))
    K, groups, costs = features @ features.T, np.arange(12) % 4, rng.uniform(1, 3, 4)
    expected, scores = [], []
    for _ in range(3):
        known = np.flatnonzero(np.isin(groups, expected))
        left = (
            K
            - K[:, known]
            @ np.linalg.inv(K[np.ix_(known, known)] + 0.1 * np.eye(len(known)))
            @ K[known]
        )
        totals = np.zeros(4)
        for n, j in product(range(12), range(6)):
            totals[groups[n]] += left[n, 12 + j] ** 2 / (left[n, n] + 0.1) * traces[n, j]
        totals[expected] = -1
        expected.append((totals / costs).argmax())
        scores.append((totals / costs).max())
    t = torch.from_numpy
    picks = greedy_group_picks(
        t(K[:12, 12:]), t(K[:12, :12]), 0.1, t(traces), t(groups), t(costs), 3
    )
    assert picks == (expected, pytest.approx(scores))


def test_entity_f1_counts_whole_entities_in_any_scheme():
    truth = [["I-PER", "I-PER", "O"], ["S-LOC", "B-LOC", "E-LOC"], []]
    assert mb.entity_f1(truth, [["B-PER", "I-PER", "O"], ["B-LOC", "B-LOC", "I-LOC"], []]) == 1
    assert mb.entity_f1(truth, [["B-PER", "O", "O"], ["B-LOC", "O", "O"], []]) == pytest.approx(0.4)
    with pytest.raises(ValueError, match="3 sentences, but y_pred has 1"):
        mb.entity_f1(truth, truth[:1])
    with pytest.raises(ValueError, match="position 0 has 3 tags in y_true, but 1"):
        mb.entity_f1(truth, [["O"], *truth[1:]])
    with pytest.raises(ValueError, match="lists of tags"):
        mb.entity_f1(["O", "B-PER"], ["O", "B-PER"])
    with pytest.raises(TypeError, match="Entities need tags"):
        mb.entity_f1([[0, 1]], [[0, 1]])


def test_it_finds_new_names_from_io_tags_and_predicts_bio(tagger):
    predicted = tagger.predict(X_NEW)
    assert mb.entity_f1(Y_NEW, predicted) > 0.9
    assert predicted == list(map(to_bio, predicted))
    assert tagger.score(X_NEW, Y_NEW) == tagger.score(X_NEW, list(map(to_bio, Y_NEW))) > 0.95
    assert tagger.classes_.tolist() == ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]


def test_a_sentence_is_predicted_alike_in_any_company(tagger):
    together = tagger.predict_proba([[], *X_NEW, X_NEW[0] * 500])
    assert together[0].shape == (0, 5)
    np.testing.assert_allclose(together[3], tagger.predict_proba([X_NEW[2]])[0], atol=1e-3)
    np.testing.assert_allclose(together[-1].sum(1), np.ones(500 * len(X_NEW[0])))
    assert tagger.predict([[]]) == [[]]


def test_the_draws_average_to_the_probabilities(tagger):
    votes = np.concatenate(tagger.vote_proba(X_NEW))
    np.testing.assert_allclose(
        votes.mean(1), np.concatenate(tagger.predict_proba(X_NEW)), atol=0.02
    )
    assert votes.std(1).max() > 0.01


def test_wrong_tags_are_less_probable(tagger):
    no_entities = [["O"] * len(words) for words in X_NEW]
    right, wrong = (tagger.tag_probability(X_NEW, tags) for tags in (Y_NEW, no_entities))
    assert np.median(right) > 0.5
    assert np.median(wrong) < 0.01


def test_the_labels_order_scheme_and_earlier_fits_change_nothing(tagger):
    twin = clone(tagger).fit(X_NEW, Y_NEW).fit(X[::-1], list(map(to_bio, y[::-1])))
    np.testing.assert_allclose(
        *(np.concatenate(t.predict_proba(X_NEW)) for t in (tagger, twin)), atol=1e-4
    )


def test_past_the_limit_the_words_that_are_kept_do_as_well(tagger, monkeypatch):
    many = tagged(PEOPLE[:5], PLACES[:5], 120)
    monkeypatch.setattr("modal_bemps.fewshot.tags.MIN_KEPT_WORDS", 60)
    monkeypatch.setattr("modal_bemps.fewshot.tags.MAX_KEPT_WORDS", 60)
    assert mb.entity_f1(Y_NEW, clone(tagger).fit(*many).predict(X_NEW)) > 0.9


def test_one_example_of_each_type_is_learned(tagger):
    sentences, tags = [["Annie", "in", "Paris"], ["nothing"]], [["B-PER", "O", "B-LOC"], ["O"]]
    fitted = clone(tagger).fit(sentences, tags)
    assert fitted.predict(sentences) == tags
    assert fitted.predict([["Susan", "in", "Rome"]])[0][0] in ("B-PER", "O")


def test_noise_gives_no_confidence(tagger):
    rng = np.random.default_rng(0)
    sentences = tagged(PEOPLE, PLACES, 100)[0]
    noise = [rng.choice(["B-X", "O"], len(words)).tolist() for words in sentences]
    P = np.concatenate(clone(tagger).fit(sentences, noise).predict_proba(X_NEW))
    assert P.max(1).mean() < 0.65


def test_one_sentence_with_its_entities_unmarked_does_not_outweigh_the_others(tagger):
    sentence = "Nina met Omar in Lisbon , and Paula met Ivan in Chile or Norway"
    crowded = sentence.split()
    fitted = clone(tagger).fit([*X[:8], crowded], [*y[:8], ["O"] * len(crowded)])
    assert mb.entity_f1(Y_NEW, fitted.predict(X_NEW)) > 0.8


@pytest.mark.parametrize(
    "first_tags",
    [
        ["B-PER", "O", "O", "O", "O", "O", "O"],
        ["B-LOC", "O", "B-LOC", "O", "O", "O", "O"],
        ["O"] * 7,
    ],
)
def test_a_wrong_first_label_does_not_silence_a_pretrained_tagger(first_tags):
    tagger = mb.FewShotTagger(["dslim/bert-base-NER"], classes=["PER", "LOC"], unlabelled=X)
    tagger.fit([["Nina", "met", "Omar", "in", "Lisbon", "and", "Chile"]], [first_tags])
    assert mb.entity_f1(Y_NEW, tagger.predict(X_NEW)) > 0.6


def test_a_batch_goes_to_new_names_and_not_to_near_copies(tagger):
    pool = [[], ["It", "rained", "today", "."]]
    for words in (["Xenia", "Kurtz", "met", "Gdansk", "Shipyard"], ["Brazil", "beat", "Zidane"]):
        pool += [[*words, end] for end in ".!?"]

    def first_words(size, **options):
        return {pool[at][0] for at in mb.bemps_coremse(tagger, pool, size, **options)}

    assert first_words(2) == {"Xenia", "Brazil"}
    assert len(first_words(2, diversify=False)) == 1
    assert first_words(1, X_estimation=[["Brazil", "beat", "Pele"]]) == {"Brazil"}


@pytest.mark.parametrize("classes", [["PER", "LOC", "ORG"], ["O", "I-PER", "I-LOC", "B-ORG"]])
def test_classes_are_types_or_tags(tiny, classes):
    tiny.set_params(classes=classes)
    assert tiny.fit([], []).predict([["Oslo"]]) == [["O"]]
    assert len(tiny.fit(X, y).classes_) == 7
    with pytest.raises(ValueError, match="B-DATE"):
        tiny.fit([["May"]], [["I-DATE"]])
    assert len(tiny.classes_) == 7


def test_a_type_may_look_like_a_tag(tiny):
    tiny.set_params(classes=["B-cell"]).fit([["a", "b"]], [["B-B-cell", "O"]])
    assert list(entities(tiny.predict([["a", "b"]])[0])) == [("B-cell", 0, 1)]


@pytest.mark.parametrize("tags", [["NOUN", "VERB"], [3, 7], [True, False]])
def test_other_tags_come_back_as_they_were_given(tiny, tags):
    assert tiny.fit([["tea", "goes"], ["goes", "tea"]], [tags, tags[::-1]]).predict(
        [["tea", "goes"]]
    ) == [tags]


def test_a_token_classifier_suggests_before_any_label_and_yields_to_labels(
    token_classifier, tmp_path
):
    tagger = mb.FewShotTagger([token_classifier], classes=["Person", "date"])
    learner = mb.ActiveLearner(tagger)
    assert learner.predict([["a", "b"]]) == [["B-Person", "B-Person"]]
    assert len(learner.query(X, n_instances=3)[0]) == 3
    tagger.save(tmp_path)
    assert mb.FewShotTagger.load(tmp_path).predict([["a"]]) == [["B-Person"]]
    learner.teach(X, [["O"] * len(words) for words in X])
    assert learner.score(X_NEW, [["O"] * len(words) for words in X_NEW]) > 0.95
    assert "B-MISC" in mb.FewShotTagger([token_classifier]).classes_
    assert mb.FewShotTagger([token_classifier], classes=["drug"]).predict([["a"]]) == [["O"]]


def test_a_learner_starts_cold_and_goes_on_by_coremse(tiny):
    learner = mb.ActiveLearner(tiny)
    with pytest.raises(NotFittedError):
        learner.predict(X)
    positions, batch = learner.query([*X, []], n_instances=4)
    learner.teach(batch, [[*y, []][at] for at in positions])
    assert learner.query_strategy is mb.bemps_coremse
    assert len(learner.query(X_NEW, n_instances=4)[0]) == 4


def test_empty_sentences_only_fill_up_a_cold_start(tiny):
    pool = [[], *X[:6], []]
    assert sorted(mb.bemps_coremse(tiny, pool, 6)) == [1, 2, 3, 4, 5, 6]
    assert sorted(mb.bemps_coremse(tiny, pool, 8)) == list(range(8))


def test_tags_with_the_prefix_last_are_refused(tiny):
    tags = [["PER-B", "PER-I", "O"]]
    with pytest.raises(ValueError, match="'PER-B' as 'B-PER'"):
        tiny.fit([["Li", "Wei", "left"]], tags)
    with pytest.raises(ValueError, match="'PER-B' as 'B-PER'"):
        mb.entity_f1(tags, tags)
    assert list(entities(["B-HEP-B", "I-HEP-B"])) == [("HEP-B", 0, 2)]


def test_a_span_tagger_in_a_learner_says_what_to_use():
    with pytest.raises(TypeError, match=r"FewShotTagger.*spans=True"):
        mb.ActiveLearner(mb.SpanTagger())
    with pytest.raises(TypeError, match="FewShotTagger"):
        mb.bemps_coremse(mb.SpanTagger(), ["Li left"])


def test_a_saved_tagger_predicts_and_picks_alike(tiny, tmp_path):
    tiny.set_params(length_penalty=0.5, classes=["PER", "LOC"]).fit(X, y).save(tmp_path)
    loaded = mb.FewShotTagger.load(tmp_path)
    assert loaded.get_params() == tiny.get_params()
    np.testing.assert_allclose(
        *(np.concatenate(t.vote_proba(X_NEW)) for t in (tiny, loaded)), atol=1e-5
    )
    scores = (mb.bemps_coremse(t, X_NEW, 5, return_scores=True)[1] for t in (tiny, loaded))
    np.testing.assert_allclose(*scores, rtol=0.01)


def test_a_weight_of_zero_leaves_a_sentence_out(tiny):
    weighted = clone(tiny).fit(X, y, sample_weight=[1] * 8 + [0] * 8).predict_proba(X_NEW)
    np.testing.assert_allclose(weighted[0], tiny.fit(X[:8], y[:8]).predict_proba(X_NEW)[0])


def test_bad_input_names_its_cause(tiny):
    with pytest.raises(ValueError, match="lists of words"):
        tiny.fit(["Oslo is cold"], [["B-LOC", "O", "O"]])
    with pytest.raises(ValueError, match="2 words, but y gives it 1 tags"):
        tiny.fit([["a", "b"]], [["O"]])
    with pytest.raises(ValueError, match="no word to learn from"):
        tiny.fit([[]], [[]])
    with pytest.raises(ValueError, match="Hugging Face names or folders"):
        mb.FewShotTagger(["words"]).fit(X, y)


def test_it_works_in_scikit_learn_and_in_experiments(tagger, tmp_path):
    assert cross_val_score(tagger, X, y, cv=2, scoring=make_scorer(mb.entity_f1)).min() > 0.7
    data = {"names": Dataset(X, y, X_NEW, Y_NEW)}
    options = {"seeds": [0], "n_start": 6, "batch_size": 4, "n_rounds": 1}
    results = run_experiment(tmp_path, data, clone(tagger), ["coremse"], **options)
    assert results[["entity_f1", "accuracy"]].to_numpy().min() > 0.7


def test_classes_may_be_the_labels_own_b_tags(tiny_model):
    tagger = mb.FewShotTagger([tiny_model()], classes=["B-PER"]).fit(
        [["ann", "ran"]], [["B-PER", "O"]]
    )
    assert tagger.classes_.tolist() == ["B-PER", "I-PER", "O"]
