"""Are the figures in ``status`` true? Campaigns on public data, whose labels stand in for a person.

    python benchmarks/status_figures.py DATA [CASE ...] [--runs 200] [--results runs/status]

DATA holds NAME/train.csv.gz. Each run has its own rows and its own seed. Finished runs are kept, so
a stopped case goes on where it was, and several processes can each take other cases.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import modal_bemps as mb
from modal_bemps.campaign.status import Status

QUICK_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Results = Iterator[tuple[str, dict[str, float]]]


@cache
def read(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(folder / name / "train.csv.gz", keep_default_na=False)[:3300]


class Run:
    """One campaign, and the true label of each of its rows."""

    def __init__(self, data: Path, seed: int, home: str) -> None:
        self.data, self.seed, self.home, self.rng = data, seed, home, np.random.default_rng(seed)

    def rows(self, name: str) -> pd.DataFrame:
        return read(self.data, name).sample(frac=1, random_state=self.seed)

    def start(self, rows: pd.DataFrame, known: object = False, **options: object) -> None:
        """``known`` marks the rows that come with their labels."""
        self.truth = rows.label.to_numpy()
        table = rows.assign(label=np.where(known, rows.label, None))
        classes = sorted(set(rows.label) - {"skip"})
        defaults = {"classes": classes, "model": QUICK_MODEL, "batch_size": 150}
        self.campaign = mb.Campaign.create(
            self.home, table, random_state=self.seed, **defaults | options
        )

    def append(self, rows: pd.DataFrame) -> None:
        rows = rows[~rows.text.isin(self.campaign.export().text)].drop_duplicates("text")
        self.campaign.append(rows[["text"]])
        self.truth = np.r_[self.truth, rows.label]

    def label(self, n_batches: int = 1, **options: object) -> None:
        for _ in range(n_batches):
            self.answer(self.campaign.next(**options))

    def answer(self, sheet: pd.DataFrame, **options: object) -> None:
        if len(sheet):
            self.campaign.add(sheet.assign(label=self.truth[sheet.id.astype(int) - 1]), **options)

    def judged(self, new_rows: pd.DataFrame | None = None) -> dict[str, float]:
        """Compare the status with the predictions that an export gives for the open rows."""
        status, table = self.campaign.status(), self.campaign.export(predict=True)
        if not status.is_current and status.accuracy:
            status = self.campaign.status()
        answered = self.campaign.answers().id
        table = table.assign(truth=self.truth)[~table.id.isin(answered)]
        if (found := status.accuracy) is None:
            return {"withheld": 1}
        truth = (table.prediction == table.truth).mean()
        result = {
            "truth": truth,
            "holds": found.low <= truth <= found.high,
            "bias": found.estimate - truth,
            "error": abs(found.estimate - truth),
            "width": found.high - found.low,
            "says stop": "no longer" in status.advice,
        }
        if new_rows is not None:
            truth = self.campaign.model().score(new_rows.text, new_rows.label)
            found = status.new_row_accuracy
            result |= {"new holds": found.low <= truth <= found.high}
            result |= {"new bias": found.estimate - truth} | ranking(status, table)
        return result


def ranking(status: Status, open_rows: pd.DataFrame) -> dict[str, float]:
    """The misses of the first fifth of the classes, as a share of those of the truly worst."""
    missed = open_rows.truth[open_rows.prediction != open_rows.truth].value_counts()
    missed = missed.reindex(status.counts, fill_value=0)
    n_worst, weak = round(len(missed) / 5), pd.Series(status.weak_classes)[missed.index]
    on_checks = pd.Series({name: s.n_true - s.n_hits for name, s in status.scores.items()})
    orders = {"ours": weak, "checks": on_checks, "few labels": -pd.Series(status.counts)}
    found = {
        f"worst by {name}": missed[order.nlargest(n_worst).index].sum()
        / missed.nlargest(n_worst).sum()
        for name, order in orders.items()
    }
    return found | {
        "worst at random": n_worst * missed.mean() / missed.nlargest(n_worst).sum(),
        "rank correlation": spearmanr(weak, missed).statistic,
    }


def plain(name: str, run: Run) -> Results:
    rows = run.rows(name)
    run.start(rows[:1500], model=None)
    run.label(2)
    yield name, run.judged(rows[1500:2500])


def noise(run: Run) -> Results:
    rows = run.rows("banking77")[:800]
    run.start(rows.assign(label=run.rng.choice(list("abcdefghijkl"), len(rows))))
    run.label(2)
    yield "noise, 12 classes", run.judged()


def overlapping(run: Run) -> Results:
    rows = run.rows("sst5")[:800]
    grades = ["very negative", "negative", "neutral", "positive", "very positive"]
    stars = 2 * rows.label.map(grades.index) + run.rng.integers(1, 3, len(rows))
    run.start(rows.assign(label=stars.astype(str)))
    run.label(2)
    yield "10 overlapping classes", run.judged()


def appended(run: Run) -> Results:
    rows = run.rows("banking77")
    names = run.rng.permutation(sorted(set(rows.label)))[:60]
    run.start(rows[rows.label.isin(names[:15])], classes=sorted(names))
    run.label(2)
    run.campaign.status(refresh=True)
    run.append(rows[rows.label.isin(names[15:])][:1200])
    yield "just appended", run.judged()
    run.label()
    yield "appended, a batch later", run.judged()


def skipped(run: Run) -> Results:
    rows = run.rows("banking77")[:800]
    named = rows.label.value_counts().index[:20]
    run.start(rows.assign(label=rows.label.where(rows.label.isin(named), "skip")))
    run.label(2)
    yield "most rows skipped", run.judged()
    run.campaign.update(skipped_as="other")
    run.truth = np.where(run.truth == "skip", "other", run.truth)
    run.campaign.status(refresh=True)
    yield "skips made a class", run.judged()


def copies(run: Run) -> Results:
    rows = run.rows("trec")[:200].sample(1500, replace=True, random_state=run.seed)
    run.start(rows, batch_size=80)
    run.label(2)
    yield "copies of 200 texts", run.judged()


def mostly_labelled(run: Run) -> Results:
    run.start(run.rows("agnews")[:600])
    run.label(3)
    yield "450 of 600 labelled", run.judged()


def labelled_beforehand(run: Run) -> Results:
    rows = run.rows("banking77")[:800]
    left_out = run.rng.permutation(sorted(set(rows.label)))[:15]
    run.start(rows, known=~rows.label.isin(left_out) & (run.rng.random(len(rows)) < 0.93))
    run.label(checks=True)
    yield "75% labelled beforehand", run.judged()


def imported(run: Run) -> Results:
    rows = run.rows("trec")[:1000]
    run.start(rows, known=np.arange(len(rows)) < 150)
    run.label(checks=True)
    yield "150 imported", run.judged()
    table = run.campaign.export()
    easy = pd.Series(run.truth).isin(run.rng.permutation(sorted(set(run.truth)))[:3])
    run.answer(table[easy & table.label.isna()][["id"]])
    assert run.campaign.status().accuracy is None or easy.mean() < 0.4
    run.label(checks=True)
    yield "three classes added by hand", run.judged()


def screening(run: Run) -> Results:
    """One search meets a colleague, an append and another class. How often is a stop early?"""
    rows = run.rows("banking77")
    first, second = run.rng.choice(sorted(set(rows.label)), 2, replace=False)
    # Long texts are ranked by their words alone, which is quick, and weaker than the encoders.
    rows = rows.assign(
        text=rows.text + " ." * 60, label=rows.label.where(rows.label.isin([first, second]), "rest")
    )
    late = pd.concat([rows[rows.label == first][:5], rows[rows.label == "rest"][:20]])
    run.start(rows.drop(late.index), find=first, batch_size=20, model=None)

    def read_until(sign: str) -> dict[str, float]:
        while not getattr(found := run.campaign.status().finding, sign):
            run.answer(run.campaign.next(name="a"), name="a")
        recall = found.n_found / (run.truth == found.name).sum()
        return {"early": found.is_complete and recall < 0.95, "read": found.n_read / len(run.truth)}

    held = run.campaign.next(name="b")
    run.campaign.update(batch_size=150)
    yield "find, while a colleague holds 20", read_until("is_nearly_complete")
    run.answer(held, name="b")
    yield "find", read_until("is_complete")
    run.append(late)
    yield "find, then append", read_until("is_complete")
    run.campaign.update(find=second)
    yield "find another class", read_until("is_complete")


CASES: dict[str, Callable[[Run], Results]] = {
    **{name: partial(plain, name) for name in ("agnews", "banking77", "pubmed", "sst5")},
    **{
        case.__name__: case
        for case in (
            noise,
            overlapping,
            appended,
            skipped,
            copies,
            mostly_labelled,
            labelled_beforehand,
            imported,
            screening,
        )
    },
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--results", type=Path, default=Path("runs/status"))
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    lines = []
    for case in args.cases or CASES:
        (file := args.results / f"{case}.jsonl").touch()
        for seed in range(len(file.read_text().splitlines()), args.runs):
            with tempfile.TemporaryDirectory() as home:
                results = list(CASES[case](Run(args.data, seed, home)))
            found = [
                {"case": name} | {k: float(v) for k, v in each.items()} for name, each in results
            ]
            with file.open("a") as stream:
                print(json.dumps(found), file=stream)
        lines += [each for line in file.read_text().splitlines() for each in json.loads(line)]
    by_case = pd.DataFrame(lines).groupby("case", sort=False)
    print((100 * by_case.mean()).round(1).assign(runs=by_case.size()).to_string(na_rep=""))
