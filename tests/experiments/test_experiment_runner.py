"""The protocol, resuming, refusals, and the same picks wherever the rounds are computed."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from joblib import parallel_config
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

from modal_bemps import ClassifierCommittee, bemps_coremse, margin_sampling
from modal_bemps.experiments import Dataset, read_results, run_experiment
from modal_bemps.experiments.descriptions import changes as changes_between
from modal_bemps.experiments.descriptions import describe
from modal_bemps.rows.containers import take

X, CODES = make_classification(
    260, 6, n_informative=4, n_classes=3, weights=[0.6, 0.37], flip_y=0, random_state=0
)
Y = np.array(["big", "middle", "rare"])[CODES]
DATA = Dataset(X[:200], Y[:200], X[200:], Y[200:])
ROW = {row.tobytes(): position for position, row in enumerate(X)}
SEEN = []


def experiment(folder, **changes):
    arguments = {
        "datasets": {"blobs": DATA},
        "committee": ClassifierCommittee(GaussianNB(), n_members=3),
        "strategies": ["coremse", "random"],
        "seeds": [0, 1],
        "n_start": 20,
        "batch_size": 5,
        "n_rounds": 3,
        "n_validation": 10,
    }
    return run_experiment(folder, **arguments | changes)


def untimed(results):
    return results.drop(columns=[*results.filter(like="seconds"), "threads"])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*.json*")}


def positions(rows):
    return [ROW[row.tobytes()] for row in rows]


class Watched(ClassifierCommittee):
    """Notes which rows each step was given."""

    def _fit_members(self, data):
        first = data.splits[0]
        SEEN.append(("fit", positions(data.X), positions(take(data.X, first.validation))))
        return super()._fit_members(data)

    def vote_proba(self, X):
        SEEN.append(("vote", positions(X), None))
        return super().vote_proba(X)


@pytest.fixture
def seen():
    SEEN.clear()
    return SEEN


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    with threadpool_limits(1):
        return untimed(experiment(tmp_path_factory.mktemp("serial")))


def test_a_seed_starts_every_strategy_from_the_same_stratified_labels(serial):
    first = serial.query("round == 0 and strategy != 'all labels'")
    assert first.groupby("seed").log_loss.nunique().tolist() == [1, 1]
    starts = first.start_rows.map(tuple)
    assert starts.groupby(first.seed).nunique().tolist() == [1, 1]
    assert starts.nunique() == 2
    for start in first.start_rows:
        counts = np.bincount(CODES[start], minlength=3)
        assert counts.min() >= 1
        np.testing.assert_allclose(counts, np.bincount(CODES[:200]) / 10, atol=1.5)


def test_the_default_protocol_is_the_papers(tmp_path):
    data = Dataset(np.tile(X, (3, 1)), np.tile(Y, 3), X, Y)
    results = run_experiment(tmp_path, {"d": data}, GaussianNB(), ["random"])
    curves = results.groupby(["strategy", "seed"]).n_labels.agg(list).to_dict()
    assert curves == {("all labels", 0): [780]} | {
        ("random", seed): list(range(26, 527, 50)) for seed in range(5)
    }


@pytest.mark.parametrize("validation", ["dynamic", "constant", "none", "fixed"])
def test_each_step_runs_once_and_sees_only_its_own_rows(tmp_path, seen, validation):
    committee = Watched(GaussianNB(), n_members=3, validation=validation)
    results = experiment(
        tmp_path, committee=committee, strategies=["coremse"], seeds=[0], all_labels=False
    )
    labelled, held, expected = results.start_rows[0], results.validation_rows[0], []
    for picks in results.picks:
        expected += [("fit", labelled + held), ("vote", list(range(200, 260)))]
        if picks:
            expected.append(("vote", sorted(set(range(200)) - {*labelled, *held})))
        labelled = labelled + picks
    assert [step[:2] for step in seen] == expected
    assert len({*labelled, *held}) == 35 + len(held)
    assert set(results.n_extra_labels) == {len(held)} == {10 if validation == "fixed" else 0}

    held_out = [
        {row for row in rows if Y[row] != "rare"} for _, _, rows in seen if rows is not None
    ]
    assert (held_out[0] <= held_out[1] <= held_out[2]) == (validation != "dynamic")


def test_the_metrics_are_those_of_a_fit_on_the_stored_rows(tmp_path):
    y_test = np.where(np.arange(60) < 5, "absent from the pool", Y[200:])
    results = experiment(
        tmp_path,
        datasets={"d": replace(DATA, y_test=y_test)},
        committee=GaussianNB(),
        strategies=["margin"],
        seeds=[3],
        all_labels=False,
    )
    rows = results.start_rows[0] + results.picks.sum()
    assert results.accuracy.iloc[-1] == GaussianNB().fit(X[rows], Y[rows]).score(X[200:], y_test)


def test_a_plain_forest_is_seeded_and_global_state_is_untouched(tmp_path):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    options = {"committee": RandomForestClassifier(3), "strategies": ["bald"], "seeds": [0]}
    first, second = (untimed(experiment(tmp_path / name, **options)) for name in "ab")
    pd.testing.assert_frame_equal(first, second)
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_pandas_reads_the_files_as_they_are(tmp_path):
    results = experiment(tmp_path, seeds=[0])
    stored = pd.read_json(tmp_path / "runs" / "blobs.coremse.dynamic.0.jsonl", lines=True)
    assert set(stored.version) == {1}
    assert stored.picks.tolist() == results.query("strategy == 'coremse'").picks.tolist()


def test_additions_compute_only_what_is_new(tmp_path, seen):
    options = {"committee": Watched(GaussianNB(), n_members=3), "seeds": [0]}
    experiment(tmp_path, strategies=["coremse"], **options)
    before = contents(tmp_path / "runs")
    seen.clear()
    options["committee"].set_params(n_jobs=1, random_state=7)  # Neither changes a result.
    experiment(tmp_path, validations=["dynamic", "none"], **options)
    assert sum(step[0] == "fit" for step in seen) == 3 * 4
    assert before.items() <= contents(tmp_path).items()


def test_overlapping_callers_share_a_folder(tmp_path, serial):
    with threadpool_limits(1), ThreadPoolExecutor() as callers:
        list(callers.map(lambda seeds: experiment(tmp_path, seeds=seeds), [[0], [1, 0]]))
    pd.testing.assert_frame_equal(untimed(read_results(tmp_path)), serial)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 6}, "batch_size was 5 and is now 6"),
        ({"n_rounds": 2}, "n_rounds"),
        ({"n_start": 21, "seeds": [9]}, "n_start"),
        ({"n_validation": 11}, "n_validation"),
        ({"committee": ClassifierCommittee(GaussianNB())}, "n_members was 3"),
        ({"committee": ClassifierCommittee(GaussianNB(var_smoothing=1), n_members=3)}, "smoothing"),
        ({"committee": ClassifierCommittee(GaussianNB(), class_weight="balanced")}, "class_weight"),
        ({"datasets": {"blobs": replace(DATA, X_pool=X[:200] + 1)}}, "pool_digest"),
        ({"datasets": {"blobs": replace(DATA, y_test=Y[:60])}}, "test_digest"),
        ({"strategies": {"coremse": partial(bemps_coremse, diversify=False)}}, "diversify"),
    ],
)
def test_a_changed_configuration_is_refused(tmp_path, change, named):
    options = {"strategies": ["coremse"], "seeds": [0], "n_rounds": 1, "validations": ["fixed"]}
    experiment(tmp_path, **options)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=named):
        experiment(tmp_path, **options | change)
    assert contents(tmp_path) == before


def test_our_strategies_are_known_by_their_public_names_alone(tmp_path, monkeypatch):
    class Rewritten:
        def __call__(self, *args, **options):
            return bemps_coremse(*args, **options)

    before = untimed(experiment(tmp_path, seeds=[0]))
    monkeypatch.setattr("modal_bemps.bemps_coremse", Rewritten())
    pd.testing.assert_frame_equal(untimed(experiment(tmp_path, seeds=[0])), before)


def test_the_multiprocessing_back_end_gives_the_serial_results(tmp_path, serial):
    with threadpool_limits(1), parallel_config("multiprocessing", n_jobs=2):
        pd.testing.assert_frame_equal(untimed(experiment(tmp_path)), serial)


def test_a_users_strategy_is_known_by_its_code_and_closure(tmp_path):
    def from_row(first):
        return lambda model, X, n, random_state: first + np.arange(n)

    for _ in range(2):
        experiment(tmp_path, strategies={"mine": from_row(0)}, seeds=[0])
    for other in from_row(1), lambda model, X, n, random_state: np.arange(n):
        with pytest.raises(ValueError, match="strategy mine"):
            experiment(tmp_path, strategies={"mine": other}, seeds=[0])


def test_a_users_method_is_known_by_its_code(tmp_path):
    class Mine:
        def pick(self, model, X, n):
            return np.arange(n)

    for seed in range(2):
        experiment(tmp_path, strategies={"mine": Mine().pick}, seeds=[seed])

    class Mine:
        def pick(self, model, X, n):
            return np.arange(n) + 1

    with pytest.raises(ValueError, match="strategy mine"):
        experiment(tmp_path, strategies={"mine": Mine().pick}, seeds=[2])


@pytest.mark.parametrize("answer", [[0] * 5, [0, 1], [-1, 0, 1, 2, 3], np.arange(5.0), None])
def test_bad_picks_are_refused_and_bind_no_settings(tmp_path, answer):
    with pytest.raises(ValueError, match="'mine' must return 5 distinct positions"):
        experiment(tmp_path, strategies={"mine": lambda *_, **__: answer})
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_rounds": 50}, "has 200 rows, but the experiment labels 270"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"seeds": 5}, "seeds must be a list"),
        ({"seeds": []}, "seeds is empty"),
        ({"strategies": ["nope"]}, "must be one of 'cover'"),
        ({"strategies": [margin_sampling]}, "in a dict"),
        ({"validations": ["static"]}, "must be one of 'dynamic'"),
        ({"validations": ["none"], "committee": GaussianNB()}, "GaussianNB has none"),
        ({"committee": ClassifierCommittee(GaussianNB(), validation_data=(X, Y))}, "n_validation"),
        ({"committee": "bert"}, "committee must be"),
        ({"datasets": ["sst5"]}, "dict of name to Dataset"),
        ({"datasets": {"d": replace(DATA, y_pool=Y)}}, "200 rows and 260 labels"),
        ({"datasets": {"d": replace(DATA, y_pool=["a"] * 200)}}, "only the class 'a'"),
        ({"datasets": {"d": replace(DATA, y_test=CODES[200:])}}, "Mixed label types"),
        ({"datasets": {"d": replace(DATA, y_test=["x"] * 60)}}, "no class in common"),
    ],
)
def test_bad_arguments_are_named_before_any_work(tmp_path, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        experiment(tmp_path / "new", **change)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30] + "\n", "Line 4 of .* is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.split("\n", 1)[1], "should hold round 0"),
        (lambda text: text.replace('"seed": 0', '"seed": 1'), "belongs in blobs.random"),
        (
            lambda text: text.split("\n")[0].replace('"picks": [', '"picks": [9999, '),
            "not distinct",
        ),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(tmp_path, damage, message):
    experiment(tmp_path, strategies=["random"], seeds=[0], all_labels=False)
    (file,) = (tmp_path / "runs").iterdir()
    file.write_text(text := damage(file.read_text()))
    with pytest.raises(ValueError, match=message):
        experiment(tmp_path)
    assert file.read_text() == text


@pytest.mark.parametrize(("cut", "n_kept"), [(1, 4), (30, 3)])
def test_a_line_that_a_kill_cut_short_is_computed_again(tmp_path, cut, n_kept):
    options = {"strategies": ["random"], "seeds": [0], "all_labels": False}
    whole = untimed(experiment(tmp_path, **options))
    (file,) = (tmp_path / "runs").iterdir()
    file.write_text(file.read_text()[:-cut])
    assert len(read_results(tmp_path)) == n_kept
    pd.testing.assert_frame_equal(untimed(experiment(tmp_path, **options)), whole)
    assert len(pd.read_json(file, lines=True)) == 4


def test_a_round_is_appended_to_the_file_as_it_stands(tmp_path):
    options = {"strategies": ["random"], "seeds": [0], "all_labels": False}
    experiment(tmp_path, **options)
    (file,) = (tmp_path / "runs").iterdir()
    file.write_text(first := file.read_text().splitlines()[0].replace(", ", ",  "))
    inode = file.stat().st_ino
    experiment(tmp_path, **options)
    assert (file.read_text().splitlines()[0], file.stat().st_ino) == (first, inode)
    assert read_results(tmp_path)["round"].tolist() == [0, 1, 2, 3]


def dies_once(marker, model, X, n_instances, random_state):
    """CoreMSE, but the first process to reach the third query after ``marker`` is made dies."""
    if len(X) == 170:
        try:
            Path(marker).unlink()
        except FileNotFoundError:
            pass
        else:
            os.kill(os.getpid(), signal.SIGKILL)
    return bemps_coremse(model, X, n_instances, random_state=random_state)


def deadly_experiment(folder, **changes):
    strategies = {"coremse": partial(dies_once, f"{folder}/marker"), "random": "random"}
    return experiment(folder, strategies=strategies, **changes)


def test_a_change_is_found_and_named_at_any_depth(tmp_path):
    def nested(with_std):
        scaler = StandardScaler(with_std=with_std)
        for _ in range(4):
            scaler = make_pipeline(scaler)
        return ClassifierCommittee(make_pipeline(scaler, GaussianNB()), n_members=2)

    options = {"strategies": ["random"], "seeds": [0], "n_rounds": 1, "all_labels": False}
    experiment(tmp_path, committee=nested(True), **options)
    with pytest.raises(ValueError, match="with_std was True and is now False"):
        experiment(tmp_path, committee=nested(False), **options)


def test_a_parameter_that_is_no_longer_set_is_a_change():
    before, after = (describe(XGBClassifier(**extra)) for extra in ({"eta": 0.01}, {}))
    assert list(changes_between("model", before, after)) == [
        "model.eta was 0.01 and is now not set"
    ]


def test_a_callable_or_a_wrapper_is_known_by_its_code():
    def variants(number):
        kind = type("Mine", (), {"__call__": lambda self: number})
        return kind(), wraps(bemps_coremse)(lambda: number)

    for one, same, other in zip(variants(1), variants(1), variants(2), strict=True):
        assert describe(one) == describe(same) != describe(other)


@pytest.fixture
def children(monkeypatch):
    """Let child processes import this module, and give them the serial run's one thread."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    for library in "OMP", "MKL", "OPENBLAS":
        monkeypatch.setenv(f"{library}_NUM_THREADS", "1")


def test_a_killed_run_resumes_without_recomputing_a_round(tmp_path, serial, children):
    (tmp_path / "marker").touch()
    code = f"import {Path(__file__).stem} as tests; tests.deadly_experiment({str(tmp_path)!r})"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert len(read_results(tmp_path)) == 8
    for file in (tmp_path / "runs").iterdir():  # A recomputed round would lose this mark.
        lines = [json.loads(line) | {"fit_seconds": -1} for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with threadpool_limits(1):
        results = deadly_experiment(tmp_path)
    assert (results.fit_seconds == -1).sum() == 8
    pd.testing.assert_frame_equal(untimed(results), serial)


def test_worker_processes_give_the_serial_picks(tmp_path, serial, children):
    with parallel_config("loky", idle_worker_timeout=1):
        pd.testing.assert_frame_equal(untimed(experiment(tmp_path, n_jobs=2)), serial)


def test_a_dask_cluster_that_loses_a_worker_gives_the_serial_picks(tmp_path, serial, children):
    (tmp_path / "marker").touch()
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
        parallel_config("dask"),
    ):
        first_workers = set(client.nthreads())
        with get_task_stream(client) as stream:
            results = deadly_experiment(tmp_path)
        assert len(first_workers - set(client.nthreads())) == 1
    assert not (tmp_path / "marker").exists()
    assert any("fit_member" in str(task["key"]) for task in stream.data)
    pd.testing.assert_frame_equal(untimed(results), serial)
