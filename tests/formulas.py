"""The definitions as literal float64 loops, and the votes that tests feed them."""

import math

import numpy as np

WORKED = np.array(
    [
        [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]],
        [[0.5, 0.3, 0.2], [0.4, 0.4, 0.2]],
        [[0.1, 0.1, 0.8], [0.6, 0.2, 0.2]],
    ]
)


def entropy(p):
    return -sum(x * math.log(x) for x in p if x > 0)


G = {"mse": lambda p: sum(x * x for x in p) - 1, "log": lambda p: -entropy(p), "mocu": max}


def utility(rule, weights, votes):
    """What one estimation row is worth under these member weights."""
    prediction = [sum(w * p for w, p in zip(weights, column, strict=True)) for column in votes.T]
    if rule != "wmocu":
        return G.get(rule, rule)(prediction)
    regret = sum(w * max(vote) for w, vote in zip(weights, votes, strict=True)) - max(prediction)
    return -(1 - regret) * regret


def gains(rule, P, R=None):
    P, R = (np.asarray(x, dtype=np.float64) for x in (P, P if R is None else R))
    P, R = (x / x.sum(-1, keepdims=True) for x in (P, R))
    _, members, classes = P.shape
    gain = np.zeros((len(P), len(R)))
    for n in range(len(P)):
        for j in range(len(R)):
            for y in range(classes):
                if (total := P[n, :, y].sum()) > 0:
                    gain[n, j] += total / members * utility(rule, P[n, :, y] / total, R[j])
            gain[n, j] -= utility(rule, [1 / members] * members, R[j])
    return gain


def random_votes(rows, members=5, classes=3, spread=1.0, zeros=0.0, seed=0):
    """Members' logits lie ``spread`` apart, and about a share ``zeros`` of the votes are 0."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, 1, classes)) + spread * rng.normal(
        size=(rows, members, classes)
    )
    P = np.exp(logits - logits.max(-1, keepdims=True))
    P[(rng.random(P.shape) < zeros) & (P < 1)] = 0
    return P / P.sum(-1, keepdims=True)


class Table:
    """A committee that looks its votes up by the row's first feature."""

    def __init__(self, votes):
        self.votes, self.classes_ = np.asarray(votes), np.arange(np.shape(votes)[-1])
        self.pool = np.arange(len(votes))[:, None]
        self.calls = 0

    def vote_proba(self, X):
        self.calls += 1
        return self.votes[np.asarray(X)[:, 0].astype(int)]
