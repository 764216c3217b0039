import logging
import pickle
import shutil
import subprocess
import sys

import modAL.models
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch import NeuralNet

from modal_bemps import ActiveLearner, TextCommittee, alps_sampling, bemps_coremse, clear_cache
from modal_bemps.networks import modes, training
from modal_bemps.networks.text import TextBackbone

MODES = [0, 1, 2, "all"]
SPORT = ["goal", "match", "coach", "league", "striker", "tennis", "stadium", "referee", "rugby"]
FOOD = ["soup", "bread", "cheese", "recipe", "pasta", "oven", "garlic", "dessert", "salad"]
TOPICS = [
    f"{opening} {word}" for opening in ("the", "what a", "about that") for word in SPORT + FOOD
]
TOPIC_LABELS = (["sport"] * 9 + ["food"] * 9) * 3


@pytest.fixture
def quick(tiny_model):
    defaults = {
        "model": tiny_model(),
        "n_members": 2,
        "max_epochs": 2,
        "random_state": 0,
        "device": "cpu",
    }
    return lambda **options: TextCommittee(**defaults | options)


@pytest.fixture
def data(reviews):
    return reviews[0][:24], reviews[1][:24]


@pytest.fixture
def encoded(monkeypatch):
    """Every text that goes through a tokenizer, and so through the encoder."""
    texts, inputs = [], TextBackbone.inputs
    monkeypatch.setattr(
        TextBackbone, "inputs", lambda self, rows: texts.extend(rows) or inputs(self, rows)
    )
    return texts


@pytest.mark.modal
def test_distilbert_under_modals_own_learner(reviews):
    texts, labels = reviews
    committee = TextCommittee(n_members=3, max_epochs=2, random_state=0)
    learner = modAL.models.ActiveLearner(committee, bemps_coremse, texts[:16], labels[:16])
    positions, batch = learner.query(texts[16:56], n_instances=4)
    learner.teach(batch, [labels[16 + position] for position in positions])
    assert len(set(learner.query(texts[16:56], n_instances=2)[0])) == 2
    assert [isinstance(member, NeuralNet) for member in committee.members_] == [True] * 3


@pytest.mark.parametrize("layers", [0, 1, "all"])
def test_the_defaults_learn_from_few_labels(minilm, layers):
    committee = TextCommittee(minilm, trainable_layers=layers, n_members=1, random_state=0)
    known = np.arange(54) % 9 < 5
    committee.fit(np.array(TOPICS)[known], np.array(TOPIC_LABELS)[known])
    assert committee.score(np.array(TOPICS)[~known], np.array(TOPIC_LABELS)[~known]) > 0.85


@pytest.mark.parametrize("layers", MODES)
def test_every_fit_restarts_from_the_pretrained_weights(quick, data, layers):
    committee = quick(trainable_layers=layers)
    first = committee.fit(*data).vote_proba(data[0])
    committee.fit(TOPICS, TOPIC_LABELS).fit(*data)
    np.testing.assert_array_equal(committee.vote_proba(data[0]), first)
    assert not np.array_equal(first[:, 0], first[:, 1])
    assert not any(net.optimizer_.state or net.train_split for net in committee.members_)
    assert all(w.grad is None for net in committee.members_ for w in net.module_.parameters())


@pytest.mark.parametrize("layers", MODES)
@pytest.mark.parametrize("n_dropout", [0, 3])
def test_votes_do_not_depend_on_batch_or_padding(quick, data, layers, n_dropout):
    committee = quick(trainable_layers=layers, n_dropout=n_dropout).fit(*data)
    odd = ["", "   ", "🎬🎬", "東京物語", "word " * 10_000, "broken \ud83d", "fine"]
    together = committee.vote_proba(odd)
    assert np.unique(together, axis=1).shape == (7, 2 * max(1, n_dropout), 2)
    alone = np.concatenate([committee.vote_proba([text]) for text in odd])
    np.testing.assert_allclose(alone, together, atol=1e-6)


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize(
    ("validation", "sizes"),
    [("dynamic", {6}), ("constant", range(1, 12)), ("none", {0}), ("fixed", {10})],
)
def test_validation_set_ups(quick, data, reviews, layers, validation, sizes, monkeypatch):
    seen, train = [], training.train
    monkeypatch.setattr(
        "modal_bemps.committees.neural.train", lambda *job: seen.append(job) or train(*job)
    )
    extra = (reviews[0][-10:], reviews[1][-10:]) if validation == "fixed" else None
    committee = quick(trainable_layers=layers, validation=validation, validation_data=extra)
    votes = committee.fit(*data).vote_proba(data[0])
    assert not np.array_equal(votes[:, 0], votes[:, 1])

    def shares(examples):
        return [
            {id(examples.rows[at]) for at in column.nonzero()}
            for column in examples.targets.sum(-1).T
        ]

    trained, held = ([share for job in seen for share in shares(job[part])] for part in (1, 2))
    assert all(len(h) in sizes and not h & t for h, t in zip(held, trained, strict=True))
    assert (held[0] != held[1]) == (validation == "dynamic")


@pytest.mark.parametrize("layers", [0, 1])
def test_each_member_stops_early_and_keeps_its_best_epoch(quick, data, layers):
    opposite = data[0], ["positive" if label == "negative" else "negative" for label in data[1]]
    committee = quick(trainable_layers=layers, validation="fixed", validation_data=opposite)
    committee.set_params(max_epochs=100, learning_rate=0.02).fit(*data)
    assert all(len(net.history) < 100 for net in committee.members_)
    lowest = np.concatenate([np.min(net.history[:, "valid_loss"], 0) for net in committee.members_])
    truth = np.array(opposite[1]) == "positive"
    loss = -np.log(committee.vote_proba(data[0])[np.arange(24), :, truth.astype(int)]).mean(0)
    np.testing.assert_allclose(loss, lowest, rtol=1e-4)


@pytest.mark.parametrize("layers", [0, 1])
def test_a_frozen_encoder_sees_each_text_once(quick, reviews, encoded, tmp_path, layers):
    texts, labels = reviews[0][:60], reviews[1][:60]
    committee = quick(trainable_layers=layers, cache_dir=tmp_path)
    learner = ActiveLearner(committee)
    for _ in range(3):
        positions, batch = learner.query(texts * 2, n_instances=8)
        learner.teach(batch, [labels[position % 60] for position in positions])
    clone(committee).fit(texts, labels)
    assert sorted(encoded) == sorted(texts)
    clear_cache(tmp_path)
    committee.predict(texts[:1])
    assert len(encoded) == 61


def test_a_second_process_starts_warm_without_importing_transformers(quick, data, tmp_path):
    committee = quick(trainable_layers=0, cache_dir=tmp_path / "cache").fit(*data)
    (tmp_path / "job").write_bytes(pickle.dumps((committee, data, committee.vote_proba(data[0]))))
    code = """
import pickle, sys
committee, data, votes = pickle.load(open("job", "rb"))
assert (committee.fit(*data).vote_proba(data[0]) == votes).all()
assert not {"transformers", "matplotlib"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 0


def test_changed_weights_or_settings_are_not_served_from_the_cache(
    quick, data, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    committee = quick(model=folder, trainable_layers=0)
    first = committee.fit(*data).vote_proba(data[0])
    short = clone(committee).set_params(max_length=4).fit(*data).vote_proba(data[0])
    shutil.copytree(tiny_model("bert"), tmp_path / "other")
    shutil.rmtree(folder)
    (tmp_path / "other").rename(folder)
    assert not np.allclose(short, first)
    assert not np.allclose(committee.fit(*data).vote_proba(data[0]), first)


def test_a_cold_start_covers_the_pools_topics(minilm, caplog):
    pool = [*FOOD, "football", "soccer match"] + ["soup"] * 30
    for labels in ([], ["food"]):
        learner = ActiveLearner(TextCommittee(minilm, trainable_layers=0, random_state=0))
        learner.teach(pool[: len(labels)], labels)
        batch = learner.query(pool, n_instances=3)[1]
        assert {"football", "soccer match"} & set(batch)
        assert len(set(batch)) == 3
    assert "spread over the pool's embeddings" in caplog.text
    assert learner.predict(["rice"]).tolist() == ["food"]


def test_few_labels_among_many_declared_classes(quick, reviews):
    committee = quick(classes=[f"intent {number:02}" for number in range(77)])
    committee.fit(reviews[0][:26], [f"intent {3 * number:02}" for number in range(26)])
    votes = committee.vote_proba(reviews[0][26:60])
    assert np.flatnonzero(votes.sum((0, 1))).tolist() == list(range(0, 77, 3))
    assert np.isfinite(bemps_coremse(committee, reviews[0][26:60], 5, return_scores=True)[1]).all()


def test_auto_is_logged_and_kept(quick, data, tiny_model, caplog):
    with caplog.at_level(logging.INFO):
        assert quick().fit(*data).trainable_layers_ == 1
    assert "trainable_layers='auto' is 1" in caplog.text
    assert quick(model=tiny_model("mpnet")).fit(*data).trainable_layers_ == 0


def test_another_architecture_trains_whole_and_says_what_it_cannot(quick, data, tiny_model):
    committee = quick(model=tiny_model("mpnet"), trainable_layers="all", n_dropout=2).fit(*data)
    votes = committee.vote_proba(["short", "a much longer text " * 40])
    np.testing.assert_allclose(committee.vote_proba(["short"]), votes[:1], atol=1e-6)
    with pytest.raises(ValueError, match=r"mpnet. Use 0 or 'all'"):
        committee.set_params(trainable_layers=1).fit(*data)


def test_model_selection(minilm):
    committee = TextCommittee(minilm, trainable_layers=0, random_state=0)
    assert cross_val_score(committee, pd.DataFrame(TOPICS), TOPIC_LABELS, cv=3).mean() > 0.9
    search = GridSearchCV(committee, {"learning_rate": [1e-9, 1e-2]}, cv=2, scoring="neg_log_loss")
    assert search.fit(TOPICS, TOPIC_LABELS).best_params_ == {"learning_rate": 1e-2}


def test_members_trained_in_other_processes_are_the_same(quick, data):
    serial, parallel = (quick(n_jobs=n).fit(*data).vote_proba(data[0]) for n in (None, 2))
    np.testing.assert_allclose(parallel, serial, atol=1e-5)


def test_repr_and_clone_load_nothing():
    committee = TextCommittee("no/such-model", n_members=3)
    assert repr(clone(committee)) == "TextCommittee(model='no/such-model', n_members=3)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable_layers": 4}, "only 3 layers"),
        ({"trainable_layers": "top"}, "'auto', 'all' or a number"),
        ({"max_epochs": 0}, "max_epochs"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": 1e30}, "training loss is"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"max_length": 1}, "max_length"),
        ({"cache_dir": 3}, "cache_dir"),
        ({"device": "cuda:99"}, "Use device='auto' or 'cpu'"),
        ({"model": "not a/valid/name"}, "Check the spelling and the network"),
        ({"model": "."}, "no config.json"),
        ({"model": torch.nn.Linear(1, 1)}, "name or a folder"),
    ],
)
def test_a_failed_fit_names_the_cause_and_changes_nothing(quick, data, options, message):
    committee = quick().fit(*data)
    before = committee.vote_proba(data[0])
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        committee.set_params(**options).fit(TOPICS, TOPIC_LABELS)
    np.testing.assert_array_equal(committee.vote_proba(data[0]), before)
    assert committee.classes_.tolist() == ["negative", "positive"]


def test_a_model_that_is_not_there_offline(data, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"distilbert-bsae.*offline, pass a folder"):
        TextCommittee("distilbert-bsae").fit(*data)


def test_a_models_own_code_is_never_run(quick, data, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}'
    )
    with pytest.raises((OSError, ValueError), match="custom code"):
        quick(model=folder).fit(*data)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("rows", [["a", None], [1, 2], ["a", b"b"], np.ones((2, 3)), "ab"])
def test_rows_must_be_texts(quick, rows):
    with pytest.raises((ValueError, TypeError), match=r"must be texts|one string"):
        quick().fit(rows, [0, 1])


def test_ctrl_c_stops_the_fit_and_keeps_the_old_members(quick, data, monkeypatch):
    committee = quick().fit(*data)
    members, calls = committee.members_, []

    def interrupt(*_):
        calls.append(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(modes.FineTuned, "logits", interrupt)
    with pytest.raises(KeyboardInterrupt):
        committee.fit(*data)
    assert committee.members_ is members
    assert len(calls) == 1


def test_training_goes_on_with_smaller_batches_after_running_out_of_memory(
    quick, data, monkeypatch
):
    logits = modes.FineTuned.logits

    def small_gpu(self, features):
        if self.training and len(features) > 5:
            raise torch.OutOfMemoryError
        return logits(self, features)

    monkeypatch.setattr(modes.FineTuned, "logits", small_gpu)
    assert [net.batch_size for net in quick().fit(*data).members_] == [4, 4]


def test_other_files_in_the_models_folder_do_not_matter(quick, data, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    committee = quick(model=folder).fit(*data)
    (folder / "notes.txt").touch()
    (folder / "modules.json").touch()
    assert committee.vote_proba(["never seen before"]).shape == (1, 2, 2)


@pytest.mark.parametrize("strategy", [bemps_coremse, alps_sampling])
def test_a_pipeline_may_pick_the_text_column_before_any_label(quick, data, strategy):
    model = make_pipeline(FunctionTransformer(lambda table: table.text), quick())
    table = pd.DataFrame({"id": range(24), "text": data[0]})
    assert strategy(model, table, 4).tolist() == strategy(quick(), data[0], 4).tolist()


@pytest.mark.parametrize(("layers", "rates"), [(1, [16e-4, 16e-4, 4e-4]), ("all", [2e-5] * 3)])
def test_only_the_top_layer_modes_train_attention_faster(quick, data, layers, rates):
    net = quick(trainable_layers=layers).fit(*data).members_[0]
    assert [group["initial_lr"] for group in net.optimizer_.param_groups] == pytest.approx(rates)


def test_a_pickle_holds_the_weights_once(minilm, data):
    committee = TextCommittee(minilm, trainable_layers=1, n_members=1, max_epochs=2).fit(*data)
    weights = sum(weight.nbytes for weight in committee.members_[0].module_.parameters())
    assert weights < len(pickle.dumps(committee)) < 1.05 * weights
