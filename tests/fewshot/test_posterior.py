"""The Gaussian process and its closed-form gain, against literal loops over the formulas."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import entr, softmax
from sklearn.datasets import make_blobs
from sklearn.preprocessing import normalize

import modal_bemps as mb
from modal_bemps.fewshot.features import Features, neighbours_mean
from modal_bemps.fewshot.gaussian_process import Regression, tune
from modal_bemps.fewshot.names import estimate_shares, sinkhorn_bias
from modal_bemps.fewshot.posterior import Draws
from modal_bemps.scoring.posterior import brier_trace, greedy_picks, log_trace
from modal_bemps.strategies.closed_form import SHARPNESS

SEEDS = st.integers(0, 10_000)
RULES = [(brier_trace, lambda p: (p**2).sum() - 1), (log_trace, lambda p: -entr(p).sum())]
X, y = make_blobs(60, 5, centers=3, cluster_std=6, random_state=0)


def features(n_rows, rng):
    words = normalize(sparse.csr_matrix(rng.random((n_rows, 6)) > 0.6, dtype=float))
    return Features([torch.tensor(rng.normal(size=(n_rows, 3))), words], torch.device("cpu"))


def literal_gain(G, p, r, step):
    """The expected gain at r, if a label y at p moves r's logits by ``step (e_y - p)``."""
    moved = [softmax(np.log(r) + step * (np.eye(len(p))[label] - p)) for label in range(len(p))]
    return sum(chance * G(q) for chance, q in zip(p, moved, strict=True)) - G(p @ np.array(moved))


@given(SEEDS)
def test_the_kernel_is_a_weighted_sum_over_views(seed):
    rows = features(5, np.random.default_rng(seed))
    dense, words = rows.views[0].numpy(), rows.views[1].toarray()
    expected = np.zeros((5, 5))
    for a, b in np.ndindex(5, 5):
        distance = ((dense[a] - dense[b]) ** 2).sum()
        expected[a, b] = 0.1 + 0.7 * np.exp(-distance / 2) + 0.3 * words[a] @ words[b]
    assert rows.kernel(rows, [0.7, 0.3]).numpy() == pytest.approx(expected)
    assert rows.kernel_diagonal([0.7, 0.3]).numpy() == pytest.approx(expected.diagonal())


@given(SEEDS, st.integers(1, 12))
def test_with_every_row_inducing_the_regression_is_the_exact_process(seed, n_rows):
    rng = np.random.default_rng(seed)
    rows = features(n_rows, rng)
    K, Y = rows.kernel(rows, [0.5, 0.5]), torch.tensor(rng.normal(size=(n_rows, 3)))
    noise = torch.tensor(rng.uniform(0.1, 1, n_rows))
    process, A = Regression(K, K, Y, 1 / noise), torch.linalg.inv(K + noise.diag())
    assert torch.allclose(K @ process.coefficients(), K @ A @ Y, atol=5e-3)
    assert torch.allclose(K @ process.explained() @ K, K @ A @ K, atol=5e-3)


@given(SEEDS, st.integers(2, 10))
def test_leaving_rows_out_equals_a_fit_without_them(seed, n_inducing):
    rng = np.random.default_rng(seed)
    rows = features(10, rng)
    K, Y = rows.kernel(rows[:n_inducing], [0.5, 0.5]), torch.tensor(rng.normal(size=(10, 2)))
    precision, everything = torch.tensor(rng.uniform(1, 9, 10)), torch.arange(10)

    def fit(kept, inducing=everything[:n_inducing]):
        return Regression(K[inducing][:, inducing], K[kept][:, inducing], Y[kept], precision[kept])

    def as_a_new_row(at):
        others = everything[everything != at]
        inducing = others[others < n_inducing]
        return K[at, inducing] @ fit(others, inducing).coefficients()

    refitted = torch.stack([as_a_new_row(at) for at in range(10)])
    assert torch.allclose(fit(everything).leave_one_out(everything), refitted, atol=5e-3)
    without = fit(everything).coefficients_without(everything[:3])
    assert torch.allclose(without, fit(everything[3:]).coefficients())


def test_tuning_weighs_the_view_that_predicts_and_trusts_a_prior_that_does():
    rows = features(150, np.random.default_rng(0))
    targets = (rows.views[0][:, :1] > 0) * torch.tensor([1.0, -1.0]).double() - torch.tensor(
        [0.5, -0.5]
    )
    ones = torch.ones(150).double()
    assert tune(rows, targets, 0 * targets, ones, ones).view_weights[0] > 0.9
    assert tune(rows, targets, targets, ones, ones).prior_trust.min() > 0.9
    assert tune(rows, targets, targets.roll(1, 0), ones, ones).prior_trust.max() < 0.1


@given(SEEDS, st.integers(2, 6))
def test_the_balancing_bias_gives_each_class_its_share(seed, n_classes):
    rng = np.random.default_rng(seed)
    shares, logits = rng.dirichlet(np.ones(n_classes)), rng.normal(size=(50, n_classes))
    logits[:, 0] += 30
    bias = sinkhorn_bias(torch.tensor(shares), torch.tensor(logits)).numpy()
    assert softmax(logits + bias, 1).mean(0) == pytest.approx(shares, abs=1e-3)


@given(SEEDS)
def test_shares_are_found_whatever_the_names_levels(seed):
    rng = np.random.default_rng(seed)
    names, shares = np.eye(4, 20), rng.permutation([0.7, 0.1, 0.1, 0.1])
    rows = names[rng.choice(4, 1000, p=shares)] + rng.normal(0, 0.3, (1000, 20))
    rows += rng.normal(0, 0.1, 20)  # So that some names are closer to every row.
    found = estimate_shares(*(torch.tensor(each - rows.mean(0)) for each in (rows, names)))
    assert found.numpy() == pytest.approx(shares, abs=0.07)


@given(SEEDS)
def test_a_row_moves_to_a_weighted_mean_of_its_seven_nearest_others(seed):
    pool = normalize(np.random.default_rng(seed).normal(size=(30, 12)))
    for at, moved in enumerate(neighbours_mean(torch.tensor(pool), torch.tensor(pool))):
        others = sorted(np.delete(pool, at, 0), key=lambda other: -other @ pool[at])
        weights = [(other - others[7]) @ pool[at] for other in others[:7]]
        assert moved.numpy() == pytest.approx(np.average(others[:7], 0, weights))


@pytest.mark.parametrize(("trace", "G"), RULES)
@given(SEEDS, st.integers(2, 6))
def test_the_trace_is_the_literal_gain_of_a_small_step(trace, G, seed, n_classes):
    p, r = np.random.default_rng(seed).dirichlet(np.ones(n_classes), (2, 3))
    expected = [[literal_gain(G, a, b, 1e-3) / 1e-6 for b in r] for a in p]
    result = trace(torch.tensor(p), torch.tensor(r)).numpy()
    assert result == pytest.approx(np.array(expected), rel=1e-2, abs=1e-8)


def test_worked_values():
    p, r = (4 * torch.tensor([[[0.6, 0.3, 0.1]], [[0.2, 0.5, 0.3]]]).double()).softmax(-1)
    gains = [(4 * 0.01) ** 2 * trace(p, r).item() for trace, _ in RULES]
    assert gains == pytest.approx([6.1724e-5, 1.01823e-4], rel=1e-4)


@given(SEEDS)
def test_greedy_picks_equal_refitting_after_each_pick(seed):
    rng = np.random.default_rng(seed)
    rows = features(12, rng)
    K, traces, picks = rows.kernel(rows, [0.5, 0.5]).numpy(), rng.random((7, 5)), []
    for _ in range(4):
        known = K[np.ix_(picks, picks)] + 0.2 * np.eye(len(picks))
        cov = K - K[:, picks] @ np.linalg.solve(known, K[picks])
        gain = [(cov[n, 7:] / (cov[n, n] + 0.2)) ** 2 @ traces[n] for n in range(7)]
        picks.append(max(set(range(7)) - set(picks), key=gain.__getitem__))
    parts = torch.tensor(K[:7, 7:]), torch.tensor(K[:7, :7])
    assert greedy_picks(*parts, 0.2, torch.tensor(traces), 4) == picks


@pytest.mark.parametrize("others", [None, X[50:]])
@pytest.mark.parametrize("rule", ["mse", "log"])
def test_scores_are_the_mean_gain_at_the_other_rows(rule, others):
    committee, pool = mb.FewShotCommittee(device="cpu").fit(X[:30], y[:30]), X[30:50]
    model, estimation = committee.state_.posterior, pool if others is None else others
    known = model.inducing.kernel(model.inducing, model.view_weights).numpy()
    a, b = model.at(pool), model.at(np.r_[pool, estimation])
    cov = a.features.kernel(b.features, model.view_weights).numpy()
    cov -= a.kernel.numpy() @ np.linalg.solve(known + model.noise * np.eye(30), b.kernel.numpy().T)
    logits = np.r_[a.outputs.numpy(), SHARPNESS * b.outputs[20:].numpy()]
    S = [np.diag(p) - np.outer(p, p) for p in softmax(logits, 1)]
    expected = np.zeros(20)
    for n, j in np.ndindex(20, len(estimation)):
        s, S_j = cov[n, 20 + j] / (cov[n, n] + model.noise), S[20 + j]
        trace = np.trace(S_j @ S[n] @ S_j) if rule == "mse" else np.trace(S_j @ S[n]) / 2
        if others is not None or n != j:
            expected[n] += (model.temperature * s) ** 2 * trace / len(estimation)
    options = {"rule": rule, "X_estimation": others, "return_scores": True}
    positions, scores = mb.bemps_sampling(committee, pool, 20, **options)
    assert scores == pytest.approx(expected[positions], rel=2e-2, abs=1e-9)
    assert mb.bemps_sampling(committee, pool, 1, **options)[0] == expected.argmax()


@pytest.mark.parametrize(
    "rows", [X, sparse.hstack([sparse.csr_matrix(X)] * 60, "csr")], ids=["dense", "sparse"]
)
def test_draws_have_the_posteriors_covariance(rows):
    model = mb.FewShotCommittee(device="cpu").fit(rows[:20], y[:20]).state_.posterior
    points = model.at(rows[15:27])
    draws = torch.cat(
        [Draws(model, 100, seed).deviations(points).flatten(1) for seed in range(20)], 1
    )
    covariance = points.covariance(points)
    assert torch.allclose(points.variance, covariance.diagonal())
    assert (draws @ draws.T / draws.shape[1] - covariance).abs().max() < 0.12 * covariance.max()
