"""The examples, the docs' code and the built package, as a user meets them."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import modal_bemps
from modal_bemps import experiments
from modal_bemps.experiments import read_results

ROOT = Path(__file__).parents[1]


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    def run(name, options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *options.split()])
        runpy.run_path(str(ROOT / "examples" / name))
        return [int(count) for count in re.findall(r"(\d+) labels: ", capsys.readouterr().out)]

    return run


def test_quickstart(run_example, tmp_path):
    assert run_example("quickstart.py", "--pool 20 --test 10 --rounds 1 --batch 5") == [26, 31]
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


def test_weak_labels(run_example):
    assert run_example("weak_labels.py", "--pool 20 --test 10 --rounds 1 --batch 5") == [0, 5]


def test_tfidf(run_example):
    assert run_example("tfidf.py", "--rounds 2 --batch 20") == [20, 40, 20, 40]


def test_regression(run_example):
    assert run_example("regression.py", "") == [10, 20, 30, 40, 50] * 2


def test_multi_label(run_example, tmp_path):
    rows = [f"{a} and {b} {n},{a}|{b}" for a in "xyz" for b in "uvw" for n in range(5)]
    (tmp_path / "tags.csv").write_text("\n".join(["text,label", *rows]))
    run_example("multi_label.py", "tags.csv --rounds 1 --batch 5")
    assert read_results("runs/multi_label").f1_micro.min() > 0.8


def test_images(run_example, tiny_image_model):
    options = "--images 90 --seeds 0 1 --rounds 1 --batch 10"
    run_example("images.py", f"--model {tiny_image_model()} {options}")
    assert set(read_results("runs/images").n_labels) == {10, 20, 60}
    assert "badge" in Path("runs/images/report/report.html").read_text()


def test_a_saved_model_predicts_parquet_files_on_two_processes(tiny_model, reviews, tmp_path):
    texts, labels = reviews
    model = modal_bemps.FewShotCommittee([tiny_model(), "words"]).fit(texts[:50], labels[:50])
    model.save(tmp_path / "model")
    table = pd.DataFrame({"id": range(90), "text": [None, *texts[51:140]]})
    (tmp_path / "in").mkdir()
    for start, stop in [(0, 40), (40, 40), (40, 90)]:
        table[start:stop].to_parquet(tmp_path / "in" / f"{start}-{stop}.parquet")
    example = [sys.executable, ROOT / "examples" / "dask_predict.py", "model", "in", "out"]
    subprocess.run(example, cwd=tmp_path, check=True, timeout=300)
    result = pd.read_parquet(tmp_path / "out").sort_values("id")
    assert result.prediction.tolist() == model.predict(table.text.fillna("")).tolist()


def test_entities(run_example, minilm, tmp_path):
    names = ["Ann", "Bo Li", "Cy", "Di van Dam", "Ed"] * 8
    lines = []
    for number, name in enumerate(names):
        lines += [f"{word} NNP I-PER" for word in name.split()]
        lines += [*["left VBD O"] * (1 + number % 3), f"{number} CD O", ""]
    (tmp_path / "names.conll").write_text("\n".join(lines))
    run_example("entities.py", f"names.conll --model {minilm} --seeds 0 1 --rounds 2 --batch 5")
    results = read_results("runs/entities").query("round == 2")
    assert results.n_labels.between(45, 105).all()
    assert results.entity_f1.mean() > 0.8
    assert Path("runs/entities/report/curves_entity_f1.png").exists()


@pytest.mark.parametrize(
    "page",
    [
        "few-shot",
        "weak-labels",
        "committees",
        "extending",
        "images",
        "loop",
        "labels-and-numbers",
        "entities",
    ],
)
def test_the_docs_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = python_in(f"docs/{page}.md")
    assert "modal_bemps" in code
    exec(code, {})


def test_the_campaign_pages_code_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    table = re.search(r"```csv\n(.*?)```", (ROOT / "docs/campaign.md").read_text(), re.DOTALL)
    Path("tickets.csv").write_text(table[1])
    names = {"input": lambda text: "account" if "link" in text else "delivery"}
    exec(python_in("docs/campaign.md"), names)
    assert names["table"].label.tolist() == ["billing", "account", "delivery"]


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in modal_bemps.__all__ if f"`{name}" not in reference] == []
    page = (ROOT / "docs" / "experiments.md").read_text()
    assert [name for name in experiments.__all__ if f"`{name}(" not in page] == []


_A_CAMPAIGN = """
import pandas, modal_bemps
from modal_bemps.web import server, worker
campaign = modal_bemps.Campaign.create("c", pandas.DataFrame({"text": pool}), classes=labels[1:3])
campaign.label(campaign.next().id[0], "good")
assert "Estimated accuracy" in campaign.report().read_text()
guard = server.Guard("t", 80, "localhost", False)
site = server.create_app(campaign, worker.Worker("c", "cpu"), guard)
assert "Estimated accuracy" in site.test_client().get("/progress?token=t").text
print(modal_bemps.__file__)
"""


def test_the_readme_snippet_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "modal_bemps", source / "modal_bemps")
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)  # Builds and unpacks a wheel.
    code = python_in("README.md") + _A_CAMPAIGN
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert str(site) in output.decode()
    for file in ("py.typed", "experiments/report.html", "web/static/pages.js"):
        assert (site / "modal_bemps" / file).exists()
