"""The report, the two commands, the study's scripts and the docs' code."""

import base64
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageColor
from scipy.spatial.distance import pdist
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB

from modal_bemps import ClassifierCommittee
from modal_bemps.cli.main import main
from modal_bemps.experiments import Dataset, read_results, run_experiment, write_report
from modal_bemps.experiments.figures import _short_names, line_styles
from modal_bemps.strategies.table import STRATEGIES

ROOT = Path(__file__).parents[2]
ODD_DATASET, ODD_STRATEGY = "../<script>$\\nope{$", "=1+1 <b>$x^$"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, (X, y) = tmp_path_factory.mktemp("finished"), load_iris(return_X_y=True)
    data = {ODD_DATASET: Dataset(X[::2], y[::2], X[1::2], y[1::2])}
    common = (folder, data, ClassifierCommittee(GaussianNB(), n_members=2))
    options = {"seeds": range(2), "n_start": 9, "batch_size": 3, "n_rounds": 2}
    run_experiment(*common, {"random": "random", ODD_STRATEGY: "margin"}, **options)
    run_experiment(*common, ["random"], validations=["fixed"], n_validation=12, **options)
    return folder


@pytest.fixture(scope="module")
def report(finished):
    return write_report(finished).parent


def test_the_page_holds_every_figure_and_refers_to_nothing(report):
    page = (report / "report.html").read_text()
    inside = {
        base64.b64decode(png) for png in re.findall('src="data:image/png;base64,(.*?)"', page)
    }
    assert inside == {file.read_bytes() for file in report.glob("*.png")}
    assert len(inside) == page.count("src=") == 5
    assert "href" not in page


def test_names_stay_text(finished, report):
    page = (report / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page
    assert "&lt;script&gt;" in page and "&lt;b&gt;$x^$" in page
    assert f"'{ODD_STRATEGY}, dynamic" in set(pd.read_csv(report / "summary.csv").method)
    assert len(list((finished / "runs").glob("*.jsonl"))) == 7


def test_the_curves_are_means_and_count_the_fixed_sets_labels(finished, report):
    curve = pd.read_csv(report / "curves.csv").query("method == 'random, fixed (+12 labels)'")
    assert curve.labels.tolist() == [21, 24, 27]
    means = read_results(finished).query("validation == 'fixed'").groupby("round").accuracy.mean()
    assert curve.accuracy.tolist() == pytest.approx(means.tolist(), abs=1e-6)


def test_an_unfinished_run_is_left_out_and_stale_figures_go(finished, report, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    file = next((tmp_path / "runs").glob("*.random.dynamic.1.jsonl"))
    file.write_text(file.read_text().splitlines()[0])
    assert (
        main(["report", str(tmp_path), "--strategies", "random", "--validations", "dynamic"]) == 0
    )
    summary = pd.read_csv(tmp_path / "report" / "summary.csv")
    assert summary[["method", "n_seeds"]].to_numpy().tolist() == [["random", 1]]
    page = (tmp_path / "report" / "report.html").read_text()
    assert "Unfinished runs left out: 1" in page and ">nan" not in page
    assert len(list(tmp_path.glob("report/*.png"))) == 2


def test_a_stopped_experiment_is_reported_up_to_the_round_that_most_runs_reached(
    finished, tmp_path
):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    for file in sorted((tmp_path / "runs").glob("*.[01].jsonl"))[2:]:
        file.write_text("\n".join(file.read_text().splitlines()[:2]))
    curves = pd.read_csv(write_report(tmp_path).with_name("curves.csv"))
    assert (curves.method.nunique(), set(curves.n_seeds), set(curves["round"])) == (3, {2}, {0, 1})


def test_long_names_that_differ_in_the_middle_stay_apart():
    names = [f"{'a' * 30}{middle}{'z' * 30}" for middle in "12"]
    assert len(set(_short_names(names))) == 2


def test_no_two_strategies_have_nearly_one_colour():
    swatches = Image.new("RGB", (len(STRATEGIES), 1))
    styles = line_styles({name: name for name in STRATEGIES}).values()
    swatches.putdata([ImageColor.getrgb(style["color"]) for style in styles])
    lab = np.asarray(swatches.convert("LAB"))[0]
    assert pdist(np.c_[lab[:, 0] / 2.55, lab[:, 1:].astype(np.int8)]).min() > 40


def test_ten_strategies_differ_in_colour_and_in_shape_and_keep_their_look():
    styles = line_styles({name: name for name in STRATEGIES})
    for aspect in "color", "marker":
        assert len({style[aspect] for style in styles.values()}) == len(styles)
    few = line_styles({"mine": "mine", "coremse": "coremse", "coremse, none": "coremse"})
    assert few["coremse"] == styles["coremse"]
    assert len({style["color"] for style in few.values()}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report {}/nowhere", "holds no finished round"),
        ("report {} --strategies bald", "No chosen run has the strategy 'bald'"),
        ("experiment {} --test-file a.csv", "--test-file needs --file"),
        ("experiment {} --validation-size 9", "needs --validations fixed"),
        ("experiment {} --file a.csv --data-dir b", "--data-dir needs --datasets"),
        ("experiment {0} --file {0}/absent.csv", "absent.csv"),
    ],
)
def test_commands_name_the_mistake(finished, capsys, arguments, message):
    assert main([word.format(finished) for word in arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def data_dir(tmp_path, reviews):
    table, folder = pd.DataFrame({"text": reviews[0], "label": reviews[1]}), tmp_path / "data"
    (folder / "reviews").mkdir(parents=True)
    table[:280].to_csv(folder / "reviews" / "train.csv", index=False)
    table[280:300].to_csv(folder / "reviews" / "test.csv", index=False)
    return folder


def test_one_command_goes_from_a_users_file_to_a_report(tmp_path, data_dir, minilm, capsys):
    command = (
        f"experiment {tmp_path}/out --file {data_dir}/reviews/train.csv --pool-size 40 "
        f"--test-size 10 --model {minilm} --trainable-layers 0 --members 2 --strategies coremse "
        "--seeds 4 --start 8 --batch-size 2 --rounds 1"
    ).split()
    assert main(command) == 0
    assert str(tmp_path / "out" / "report" / "report.html") in capsys.readouterr().out
    results = read_results(tmp_path / "out")[["dataset", "seed", "n_labels"]]
    assert results.to_numpy().tolist() == [["train", 0, 40], ["train", 4, 8], ["train", 4, 10]]
    assert main([*command, "--trainable-layers", "auto"]) == 1
    assert "trainable_layers was 0" in capsys.readouterr().err
    assert main([word for word in command if word not in ("--strategies", "coremse")]) == 0
    assert "ALPS is left out" in capsys.readouterr().err
    assert set(read_results(tmp_path / "out").strategy) == {*STRATEGIES, "all labels"} - {"alps"}


@pytest.mark.parametrize(
    ("script", "pool_size", "n_curves", "last_labels"),
    [("batch_50", 80, 11, {76}), ("batch_1", 30, 8, {27}), ("validation", 280, 4, {76, 276})],
)
def test_the_studys_scripts_run_small(
    script, pool_size, n_curves, last_labels, tmp_path, data_dir, tiny_model, monkeypatch
):
    arguments = (
        f"{script} --folder {tmp_path}/out --datasets reviews --data-dir {data_dir} --seeds 0 "
        f"--pool-size {pool_size} --model {tiny_model()} --trainable-layers 0 --rounds 1"
    )
    monkeypatch.setattr(sys, "argv", arguments.split())
    monkeypatch.syspath_prepend(ROOT / "examples" / "study")
    runpy.run_path(str(ROOT / "examples" / "study" / f"{script}.py"), run_name="__main__")
    (file,) = tmp_path.glob("out/*/curves.csv")
    last = pd.read_csv(file).query("round == 1")
    assert (last.method.nunique(), set(last.labels)) == (n_curves, last_labels)


def test_the_docs_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "experiments.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    summary = pd.read_csv(tmp_path / "runs" / "digits" / "report" / "summary.csv")
    assert set(summary.method) == {"random", "coremse", "top rows"}
    assert summary.accuracy.min() > 0.5
