"""Writes the folder 0.2, beside this file, with the formats that release 0.2 adds.

Run it once, with that release. It takes its models from the folder 0.1.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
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


if __name__ == "__main__":
    os.environ["MODAL_BEMPS_PRECISION"] = "float32"
    HERE.mkdir()
    os.chdir(HERE)
    shutil.copytree("../0.1/text_model", "text_model")
    write_committees()
    write_campaign()
    shutil.rmtree("text_model")
    Path("interface.json").write_text(json.dumps(public_interface(), indent=1) + "\n")
    Path("campaign/.lock").unlink(missing_ok=True)
