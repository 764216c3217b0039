"""Writes the folder 0.3, beside this file, with the formats that release 0.3 adds.

Run it once, with that release. It takes its encoder from the folder 0.1.
"""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import torch
from cases import FEW_SHOT_3, LABELS, TEXTS, outputs_of, public_interface
from transformers import AutoModelForTokenClassification, AutoTokenizer

import modal_bemps
from modal_bemps import Campaign

HERE = Path(__file__).resolve().parent / "0.3"


def write_committees():
    shutil.copytree("../0.1/text_model", "text_model")
    torch.manual_seed(0)
    tags = dict(enumerate(["O", "B-X", "I-X"]))
    AutoModelForTokenClassification.from_pretrained("text_model", id2label=tags).save_pretrained(
        "tag_model"
    )
    AutoTokenizer.from_pretrained("text_model").save_pretrained("tag_model")
    outputs = {}
    for name, (kind, options, X, y) in FEW_SHOT_3.items():
        model = getattr(modal_bemps, kind)(**options, cache_dir=False).fit(X, y)
        model.save(f"committees/{name}")
        outputs[name] = outputs_of(model, X).round(6).tolist()
    Path("outputs.json").write_text(json.dumps(outputs) + "\n")
    shutil.rmtree("text_model")
    shutil.rmtree("tag_model")


def write_weak_labels():
    """A team with weak labels, a feature column, a target and a renamed class."""
    table = pd.DataFrame({"text": TEXTS, "llm": LABELS, "stars": range(len(TEXTS))})
    options = {"weak_label_columns": ["llm"], "feature_columns": ["stars"], "batch_size": 6}
    campaign = Campaign.create("weak", table, classes=["yes", "no"], target_accuracy=0.8, **options)
    truth = dict(zip(TEXTS, LABELS, strict=True))
    for name in ["Ann", "Bob"] * 2:
        batch = campaign.next(name=name)
        campaign.add(batch.assign(label=batch.text.map(truth)), name=name)
    campaign.update(rename_classes={"yes": "liked"})
    return campaign


def write_spans():
    """Its documents are labelled, corrected, without entities, partly labelled and open."""
    texts = ["🎉 Ann left Oslo", "Bo\r\nin Rome", "It rained", "Cy met Di. " * 60, "Ed"]
    table = pd.DataFrame({"text": texts})
    campaign = Campaign.create("spans", table, spans=True, classes=["person", "city"])
    campaign.label(1, [(2, 5, "person"), (11, 15, "city")], name="Ann")
    campaign.label(2, [(7, 11, "city")], name="Ann")
    campaign.label(2, [(0, 2, "person")], name="Bob")
    campaign.label(3, [], name="Bob")
    campaign.label("4#1", [(0, 2, "person")], name="Ann")
    campaign.update(rename_classes={"city": "place"})
    return campaign


if __name__ == "__main__":
    os.environ["MODAL_BEMPS_PRECISION"] = "float32"
    HERE.mkdir()
    os.chdir(HERE)
    write_committees()
    for campaign in (write_weak_labels(), write_spans()):
        name = Path(campaign.folder).name
        campaign.export(f"{name}.jsonl")
        campaign.answers(history=True).to_csv(f"{name}_answers.csv", index=False)
        Path(name, ".lock").unlink(missing_ok=True)
    Path("interface.json").write_text(json.dumps(public_interface(), indent=1) + "\n")
