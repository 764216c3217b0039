"""Campaigns on made-up tickets, whose words say their class. A tiny encoder keeps them quick."""

import numpy as np
import pandas as pd
import pytest

from modal_bemps import Campaign

WORDS = {
    "billing": ["charged", "invoice", "refund"],
    "account": ["login", "password", "username"],
    "delivery": ["parcel", "courier", "shipping"],
}


@pytest.fixture(scope="session")
def tickets():
    """The label is in the column "truth". One in ten has words of another class."""
    rng = np.random.default_rng(0)
    truth = rng.choice(list(WORDS), 400)
    shown = np.where(rng.random(400) < 0.1, rng.choice(list(WORDS), 400), truth)
    texts = [f"{' '.join(rng.choice(WORDS[name], 2))} ticket {n}" for n, name in enumerate(shown)]
    return pd.DataFrame({"id": [f"t{n}" for n in range(400)], "text": texts, "truth": truth})


@pytest.fixture
def new(tmp_path, monkeypatch, tickets, tiny_model):
    monkeypatch.chdir(tmp_path)

    def new(table=tickets, **options):
        defaults = {} if options.get("numeric") else {"classes": list(WORDS)}
        return Campaign.create("c", table, **defaults | {"model": tiny_model()} | options)

    return new


@pytest.fixture
def work(tickets):
    def work(campaign, n_batches=1, truth=None, checks=False, **who):
        truth = tickets.set_index("id").truth if truth is None else truth
        for _ in range(n_batches):
            batch = campaign.next(checks=checks, **who)
            campaign.add(batch.assign(label=batch.id.map(truth)), **who)
        return batch

    return work
