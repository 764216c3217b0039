"""The check rows, the figures that come from them, and the advice on stopping."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from modal_bemps import FewShotCommittee
from modal_bemps.campaign import checks, recall
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import open_store
from modal_bemps.cli.main import main
from modal_bemps.labels import estimates


def check_ids(campaign):
    with open_store(campaign.folder) as store:
        offers = [offer.position for offer in store.offers() if offer.reason == "check"]
        return [row.id for row in store.rows_at(offers)]


def test_one_row_in_five_is_the_next_of_one_random_order_and_has_no_suggestion(new, work):
    campaign = new()
    first = campaign.next(suggest=True).set_index("id")
    assert list(campaign.next()) == ["id", "text", "label"]
    assert first.suggestion[check_ids(campaign)].isna().tolist() == [True] * 4
    assert 10 <= first.suggestion.count() <= 16
    work(campaign, 3)
    with open_store(campaign.folder) as store:
        sample = checks.CheckSample(store)
    assert len(check_ids(campaign)) == 12
    assert sample.of_file == sample.order[: len(sample.of_file)].tolist()
    assert len(sample.of_open_rows) == 12


@given(st.sampled_from([0, 0.1, 0.2, 0.5, 1]), st.integers(1, 30))
def test_the_share_holds_at_any_batch_size(share, size):
    settings = Settings(None, 60, 60, ["text"], None, "text", None, check_share=share)
    turns = [turn for at in range(0, 60, size) for turn in checks.check_turns(settings, at, size)]
    assert sum(turns[:60]) == 60 * share


def test_the_status_is_honest_and_is_drawn(new, work, tickets, capsys):
    campaign = new(batch_size=50)
    work(campaign, 4)
    predicted = campaign.export(predict=True)
    truth = (predicted.prediction == tickets.truth)[predicted.label.isna()].mean()
    status = campaign.status()
    assert status.accuracy.low < truth < status.accuracy.high
    assert list(status.curve) == [0, 50, 100, 150, 200]
    assert status.curve[0].high < status.accuracy.low
    scores = status.scores.values()
    assert sum(score.n_true for score in scores) == status.new_row_accuracy.n_rows >= 40
    assert sum(s.n_true - s.n_hits for s in scores) == sum(n for *_, n in status.confusions)
    assert "no longer paying" in status.advice
    campaign.update(add_classes=["<b>legal</b>"])
    assert campaign.status(refresh=True).advice.startswith("Keep labelling")
    assert main(["status", "c", "--refresh"]) == main(["report", "c"]) == 0
    said, page = (
        " ".join(capsys.readouterr().out.split()),
        (campaign.folder / "report.html").read_text(),
    )
    for text in (
        "95% interval",
        "No label yet",
        "not a measurement",
        "precision",
    ):
        assert text in said
        assert text in page
    assert "<polyline" in page
    assert "<b>" not in page


def test_a_report_replaces_only_a_report(new, tmp_path):
    campaign = new()
    assert campaign.report("r.html") == campaign.report("r.html")
    (tmp_path / "mine.html").write_text("<p>Mine")
    with pytest.raises(FileExistsError, match="left as it is"):
        campaign.report("mine.html")


def test_a_rare_class_keeps_the_advice_from_saying_done(new):
    status = replace(new().status(), n_labelled=200, n_checks_needed=0, recent_change=(100, 0.0))
    assert replace(status, counts={"ham": 197, "spam": 3}).advice.startswith("Keep labelling")
    scores = {"spam": estimates.ClassScore(2, 0, 0)}
    status = replace(status, counts={"ham": 190, "spam": 10}, scores=scores)
    assert "may still miss rows of spam" in status.advice
    assert "still paying" in replace(status, recent_change=(100, 0.2)).advice


@pytest.mark.parametrize(("hits", "n"), [(8, 10), (0, 20), (50, 100), (12, 12)])
def test_with_equal_weights_the_interval_is_the_exact_binomial_one(hits, n):
    found = estimates.accuracy(np.arange(n) < hits, estimates.SampleWeights(np.full(n, 1 / n)))
    assert (found.low, found.high) == pytest.approx(tuple(binomtest(hits, n).proportion_ci()))


@given(st.lists(st.tuples(st.booleans(), st.floats(0.01, 1)), min_size=1), st.floats(0, 1))
def test_the_estimate_is_inside_its_interval_and_f1_of_one_label_is_accuracy(rows, unknown):
    hits, values = map(np.array, zip(*rows, strict=True))
    weights = estimates.SampleWeights(values / values.sum(), unknown)
    found = estimates.accuracy(hits, weights)
    assert 0 <= found.low < found.estimate < found.high <= 1 + 1e-12
    assert found.high - found.low >= unknown - 1e-12
    predicted = [["a" if hit else "b"] for hit in hits]
    assert estimates.micro_f1([["a"]] * len(hits), predicted, weights) == pytest.approx(found)


@pytest.mark.parametrize("errors", ["normal", "laplace"])
def test_the_interval_of_an_rmse_holds(errors):
    drawn = getattr(np.random.default_rng(0), errors)(size=(500, 50))
    truth, weights = np.sqrt(np.mean(drawn**2)), estimates.SampleWeights(np.full(50, 1 / 50))
    found = [estimates.rmse(row, np.zeros(50), weights) for row in drawn]
    assert np.mean([each.low < truth < each.high for each in found]) > 0.92


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("ab")), min_size=1))
def test_kappa_is_scikit_learns(pairs):
    first, second = zip(*pairs, ("a", "b"), strict=True)
    observed = np.mean([a == b for a, b in zip(first, second, strict=True)])
    by_chance = np.mean([a == b for a in first for b in second])
    assert estimates.kappa(first, second) == pytest.approx((observed - by_chance) / (1 - by_chance))


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 50), st.integers(1, 60))
def test_the_recall_test_is_the_formulas(ranked, n_seeds, n_open):
    r, values = sum(ranked) + n_seeds, []
    for n in range(1, len(ranked) + 1):
        k, total = sum(ranked[-n:]), n_open + n
        K = r * 20 // 19 + 1 - (r - k)
        ways = sum(
            math.comb(K, i) * math.comb(total - K, n - i) for i in range(k + 1) if total >= K
        )
        values.append(ways / math.comb(total, n))
    assert recall.p_value(n_open, r, ranked) == pytest.approx(min(values))


@pytest.mark.parametrize("padding", ["", " and so on" * 20])
def test_finding_a_class_stops_late_and_has_no_check_rows(new, work, tickets, padding):
    truth = pd.Series(np.where(tickets.text.str.contains("refund"), "yes", "no"), tickets.id)
    campaign = new(
        tickets.assign(text=tickets.text + padding),
        classes=["yes", "no"],
        find="YES",
        batch_size=40,
    )
    while not (finding := campaign.status().finding).is_complete:
        assert "Keep reading" in campaign.status().advice
        work(campaign, truth=truth)
    assert finding.n_found == (truth == "yes").sum()
    assert finding.n_read <= 320
    assert check_ids(campaign) == []
    assert "You can stop" in campaign.status().advice
    campaign.update(find="")
    assert campaign.status().finding is None


def test_the_default_model_suggests_before_any_label_and_leaves_no_copy(new, tmp_path):
    texts = ["I was charged twice", "I forgot my password", "Where is my parcel?"]
    described = {"B": "billing and payments", "A": "logging in", "D": "delivery of parcels"}
    campaign = new(pd.DataFrame({"text": texts}), classes=described, model=None, check_share=0)
    assert campaign.next(suggest=True).sort_values("id").suggestion.tolist() == list("BAD")
    assert sum(file.stat().st_size for file in campaign.folder.rglob("*")) < 200_000
    assert isinstance(campaign.model(), FewShotCommittee)
