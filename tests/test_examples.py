"""The examples, the docs' code and the built package, as a user meets them."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import modal_bemps

ROOT = Path(__file__).parents[1]


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    def run(name, options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *options.split()])
        runpy.run_path(str(ROOT / "examples" / name))
        return [int(count) for count in re.findall(r"(\d+) labels: ", capsys.readouterr().out)]

    return run


def test_quickstart(run_example, tmp_path):
    assert run_example("quickstart.py", "--pool 20 --test 10 --rounds 1 --batch 5") == [26, 31]
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


def test_tfidf(run_example):
    assert run_example("tfidf.py", "--rounds 2 --batch 20") == [20, 40, 20, 40]


@pytest.mark.parametrize("page", ["strategies", "committees", "extending", "pitfalls", "modes"])
def test_the_docs_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = python_in(f"docs/{page}.md")
    assert "modal_bemps" in code
    exec(code, {})


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in modal_bemps.__all__ if f"`{name}" not in reference] == []


def test_the_readme_snippet_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "modal_bemps", source / "modal_bemps")
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    subprocess.run([*pip, site, source], check=True)  # pip builds the wheel and unpacks it.
    code = python_in("README.md") + "\nimport modal_bemps; print(modal_bemps.__file__)"
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert str(site) in output.decode()
    assert (site / "modal_bemps" / "py.typed").exists()
