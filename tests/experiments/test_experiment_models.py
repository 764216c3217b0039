"""Experiments that compare several models."""

import pandas as pd
import pytest
from sklearn.datasets import make_blobs
from sklearn.naive_bayes import GaussianNB

from modal_bemps import ClassifierCommittee, FewShotCommittee
from modal_bemps.cli.main import main
from modal_bemps.experiments import Dataset, read_results, run_experiment, write_report

X, y = make_blobs(120, 3, centers=4, cluster_std=4, random_state=0)
DATA = {"blobs": Dataset(X[:80], y[:80], X[80:], y[80:])}
SMALL = {"seeds": [0, 1], "n_start": 3, "batch_size": 5, "n_rounds": 2}


def test_models_share_their_starts_and_can_be_added_but_not_changed(tmp_path):
    models = {"bayes": ClassifierCommittee(GaussianNB()), "few-shot": FewShotCommittee()}
    run_experiment(tmp_path, DATA, GaussianNB(), ["random"], **SMALL)
    results = run_experiment(tmp_path, DATA, models, ["random", "herding"], **SMALL)
    assert results.model.value_counts().to_dict() == {"bayes": 13, "few-shot": 13, "": 7}
    starts = results.query("round == 0 and seed == 1").start_rows
    assert starts.map(tuple).nunique() == 1
    with pytest.raises(ValueError, match=r"committee few-shot\.n_members was 10 and is now 3"):
        run_experiment(
            tmp_path, DATA, {"few-shot": FewShotCommittee(n_members=3)}, ["random"], **SMALL
        )
    summary = pd.read_csv(write_report(tmp_path, models=models).with_name("summary.csv"))
    assert summary.method.tolist() == [f"{m}, {s}" for m in models for s in ("random", "herding")]
    assert summary.mean_gain.notna().tolist() == [False, True, True, True]


def test_a_few_shot_committee_gets_the_pool_and_a_strategy_the_labelled_rows(tmp_path):
    def strategy(committee, pool, size, random_state, X_labelled):
        assert (committee.unlabelled == X[:80]).all()
        assert committee.classes_.tolist() == [0, 1, 2, 3]
        assert len(X_labelled) + len(pool) == 80
        return range(size)

    results = run_experiment(tmp_path, DATA, FewShotCommittee(), {"mine": strategy}, **SMALL)
    assert "model" not in results


def test_only_a_few_shot_committee_starts_with_no_label(tmp_path):
    lists = [[label, 4] for label in y.tolist()]
    multi_label = {"blobs": Dataset(X[:80], lists[:80], X[80:], lists[80:])}
    options = SMALL | {"n_start": 0, "n_rounds": 1}
    for data, model in (DATA, GaussianNB()), (multi_label, FewShotCommittee()):
        with pytest.raises(ValueError, match="n_start"):
            run_experiment(tmp_path, data, model, ["random"], **options)
    for _ in range(2):  # The second call reads the stored rounds.
        results = run_experiment(
            tmp_path, DATA, FewShotCommittee(), ["random", "coremse"], **options
        )
    assert results.query("strategy == 'coremse'").n_labels.tolist() == [0, 5, 0, 5]
    assert write_report(tmp_path).exists()


def test_the_command_compares_both_committees(tmp_path, reviews, tiny_model, capsys):
    pd.DataFrame({"text": reviews[0], "label": reviews[1]})[:60].to_csv(tmp_path / "reviews.csv")
    common = (
        f"experiment {tmp_path} --file {tmp_path}/reviews.csv --seeds 0 --rounds 1 --batch-size 4"
    )
    options = (
        f"--strategies coremse --model {tiny_model()} --trainable-layers 0 --with-encoders words"
    )
    assert main(f"{common} {options} --committees few-shot text".split()) == 0
    assert set(read_results(tmp_path).model) == {"few-shot", "text"}
    for chosen, cause in (
        ("text", "needs --committees few-shot"),
        ("few-shot", "--committees text"),
    ):
        assert main(f"{common} {options} --committees {chosen}".split()) == 1
        assert cause in capsys.readouterr().err
