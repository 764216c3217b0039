"""Writes the folder 0.2, beside this file, with the formats that release 0.2 adds.

Run it once, with that release. It takes its models from the folder 0.1.
"""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from cases import FEW_SHOT, TEXTS, public_interface

import modal_bemps
from modal_bemps import Campaign

HERE = Path(__file__).resolve().parent / "0.2"


def write_committees():
    outputs = {}
    for name, (kind, options, y) in FEW_SHOT.items():
        model = getattr(modal_bemps, kind)(**options, cache_dir=False).fit(TEXTS, y)
        model.save(f"committees/{name}")
        predict = getattr(model, "predict_proba", model.predict)
        outputs[name] = np.round(predict(TEXTS[::7]), 6).tolist()
    Path("outputs.json").write_text(json.dumps(outputs) + "\n")


def write_campaign():
    source = shutil.copy("../0.1/tickets.csv", tempfile.gettempdir())
    classes = {"billing": "charges and refunds", "account": None, "post": None}
    options = {"multi_label": True, "batch_size": 4, "check_share": 0.5, "double_share": 1}
    campaign = Campaign.create("campaign", source, classes=classes, **options)
    for name, labels in [("A", ["post", "billing;post", "none", "skip"]), ("B", "post")]:
        campaign.add(campaign.next(name=name).assign(label=labels), name=name)
    campaign.update(rename_classes={"post": "delivery"})
    campaign.next()
    campaign.export("export.csv")


def write_team():
    """Its rows are agreed, disputed, decided, corrected, and left open by a removed class."""
    from modal_bemps.campaign.answers import Answer, record
    from modal_bemps.campaign.store import open_store

    table = pd.DataFrame({"text": TEXTS[:9]})
    campaign = Campaign.create("team", table, classes=["a", "b", "old", "gone"])
    for id, label in enumerate(["a", "a", "a", "a", "a", "old", "gone", "a", "old"], 1):
        campaign.label(id, label, name="Ann")
    with open_store(campaign.folder, writes=True) as store:
        rows = store.rows_at(range(9))
        store.set_note(1, "unsure")
        store.claim([0, 1, 2, 3], "Bob", 0)
        record(store, [Answer(row, "b" if row.position else "a") for row in rows[:4]], "Bob")
        record(store, [Answer(rows[2], "old")], "Cy", is_review=True)
        record(store, [Answer(rows[3], "b")], "Bob", is_review=True)
        store.claim([7, 8], "Bob", 0)
        record(store, [Answer(row, "b") for row in rows[7:]], "Bob")
        record(store, [Answer(rows[8], "a")], "Cy", is_review=True)
    campaign.label(8, "b", name="Cy")
    campaign.label(5, "b", name="Bob")
    campaign.label(6, "b", name="Ann")
    campaign.update(rename_classes={"old": "new"}, remove_classes=["gone"])
    campaign.export("team.csv")
    status = campaign.status()
    with closing(sqlite3.connect("team/campaign.sqlite")) as db:
        tables = ("answers", "replaced", "second_answers")
        query = "SELECT id, person, label FROM {} JOIN rows USING (position)"
        said = [row for name in tables for row in db.execute(query.format(name))]
    was = {"counts": status.counts, "agreement": status.agreement, "ever_said": said}
    Path("team.json").write_text(json.dumps(was) + "\n")
    Path("team/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    os.environ["MODAL_BEMPS_PRECISION"] = "float32"
    HERE.mkdir()
    os.chdir(HERE)
    shutil.copytree("../0.1/text_model", "text_model")
    write_committees()
    write_campaign()
    write_team()
    shutil.rmtree("text_model")
    Path("interface.json").write_text(json.dumps(public_interface(), indent=1) + "\n")
    Path("campaign/.lock").unlink(missing_ok=True)
