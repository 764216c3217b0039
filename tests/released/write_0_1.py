"""Writes the folder 0.1, beside this file, with everything that release 0.1 stores.

Run it once, with that release (commit 5ae0907) first on PYTHONPATH. Never write the folder again
with later code: it stands for what users have on their disks.
"""

import json
import os
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from cases import COMMITTEES, EXPERIMENTS, TEXTS, public_interface, rows_for

import modal_bemps
from modal_bemps import Campaign, TextCommittee

HERE = Path(__file__).resolve().parent / "0.1"
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
TICKETS = """id,text,label,channel
001,I was charged twice,billing,mail
002,The reset link has expired,account,chat
003,Where is my parcel?,,mail
004,=1+1 is what my invoice says,,chat
005,Mon colis est arrivé cassé,,mail
006,"I can't log in, again",,phone
007,Refund the second payment,,mail
008,The courier never rang,,chat
009,Change my e-mail address,,mail
010,Why did the price go up?,,phone
011,Send it to my office instead,,mail
012,Close my account,,chat
"""


def write_models():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens += [prefix + letter for letter in string.ascii_lowercase for prefix in ("", "##")]
    text = transformers.DistilBertConfig(
        vocab_size=len(tokens), max_position_embeddings=40, hidden_dim=8, **SIZES
    )
    image = transformers.Dinov2Config(image_size=8, patch_size=4, mlp_ratio=1, **SIZES)
    torch.manual_seed(0)
    for name, config in (("text_model", text), ("image_model", image)):
        model = transformers.AutoModel.from_config(config)
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
        model.save_pretrained(name)
    vocabulary = {token: at for at, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary).save_pretrained("text_model")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("image_model")


def write_committees():
    votes = {}
    for name, (kind, options) in COMMITTEES.items():
        X, y = rows_for(kind)
        committee = getattr(modal_bemps, kind)(**options, cache_dir=False).fit(X, y)
        committee.save(f"committees/{name}")
        votes[name] = np.concatenate(committee.vote_proba(X[:3])).round(6).tolist()
    Path("votes.json").write_text(json.dumps(votes) + "\n")


def write_cache():
    for layers in (0, 1):
        committee = TextCommittee("text_model", trainable_layers=layers, cache_dir="cache")
        committee.fit(*rows_for("TextCommittee")).predict(TEXTS)


def write_campaign():
    source = Path(tempfile.gettempdir(), "tickets.csv")
    source.write_text(TICKETS, encoding="utf-8")
    shutil.copy(source, "tickets.csv")
    campaign = Campaign.create(
        "campaign",
        source,
        classes=["billing", "account", "delivery"],
        model="sentence-transformers/all-MiniLM-L6-v2",
        batch_size=4,
    )
    campaign.label("003", "account")
    campaign.label("003", "delivery")
    campaign.skip("012")
    for suffix in ("csv", "xlsx"):
        batch = campaign.next(f"batch.{suffix}")
    for id in batch.id[:2]:
        campaign.label(id, "billing")
    campaign.export("export.csv")
    campaign.export("predictions.csv", predict=True)
    shutil.rmtree("campaign/model")  # A cache of 100 MB, which a campaign rebuilds.


if __name__ == "__main__":
    HERE.mkdir()
    os.chdir(HERE)
    write_models()
    write_committees()
    write_cache()
    write_campaign()
    for name, run in EXPERIMENTS.items():
        run(f"experiments/{name}", seeds=[0])
    Path("interface.json").write_text(json.dumps(public_interface(), indent=1) + "\n")
    for lock in list(HERE.rglob(".lock")):
        lock.unlink()
