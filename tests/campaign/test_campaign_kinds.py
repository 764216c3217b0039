"""Campaigns with several labels per row, with numbers, and of images."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from modal_bemps.cli.main import main


def with_labels(*cells):
    return pd.DataFrame({"text": [f"text {n}" for n in range(len(cells))], "label": cells})


@pytest.mark.parametrize("classes", [None, ["a", "b"]])
def test_every_spelling_of_several_labels(new, classes):
    cells = ["a;b", "b | A", "a#b", '["b", "a"]', "a, b", "a", "none", "[]", "", "NA"]
    campaign = new(with_labels(*cells), classes=classes, multi_label=True)
    assert campaign.export().label.tolist() == [*["a;b"] * 5, "a", "(none)", "(none)", None, None]
    assert (campaign.status().n_labelled, campaign.status().counts) == (8, {"a": 6, "b": 5})
    campaign.export("out.xlsx")
    assert campaign.add("out.xlsx").unchanged == 8


@pytest.mark.parametrize("cell", ["a;b", "a|b", "a#b", '["a", "b"]', "a;c"])
def test_without_the_flag_they_are_no_new_class(new, cell):
    with pytest.raises(ValueError, match=r"row 3: .* several labels.* --multi-label"):
        new(with_labels("a", "b", cell), classes=None)


def test_a_name_may_hold_a_separator(new):
    names = ["C#", "food, drink", "food"]
    assert new(with_labels(*names), classes=None).classes == ["C#", "food", "food, drink"]


def test_several_labels_from_start_to_end(new, work, tickets, monkeypatch):
    words = {"billing": "refund", "account": "login", "delivery": "parcel"}
    truth = tickets.set_index("id").text.map(
        lambda t: [k for k in words if words[k] in t] or "none"
    )
    campaign = new(multi_label=True, batch_size=40)
    work(campaign, 3, truth)
    assert campaign.model().predict(["refund login ticket", "courier ticket"]) == [
        ["account", "billing"],
        [],
    ]
    status = campaign.status()
    assert (status.accuracy.metric, status.accuracy.estimate > 0.9) == ("micro F1", True)
    assert (
        campaign.predict(with_labels("x").assign(text="parcel refund ticket")).prediction[0]
        == "billing;delivery"
    )
    ids = campaign.next().id
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n1322\n-"))
    assert main(["label", "c"]) == 0
    assert campaign.export().set_index("id").label[ids[:3]].tolist() == [
        "billing;delivery",
        "(none)",
        None,
    ]
    campaign.update(rename_classes={"delivery": "a"}, remove_classes=["billing"])
    assert set(campaign.export().label) == {"a", "account", "(none)", None}
    campaign.label("t1", {"account", "a"})
    assert campaign.suspects(1).id[0] == "t1"
    with pytest.raises(ValueError, match="semicolon"):
        campaign.update(add_classes=["x;y"])


def test_numbers_from_start_to_end(new, work, tickets, monkeypatch):
    truth = tickets.set_index("id").text.str.count("refund|invoice") * 1.5 - 1
    campaign = new(numeric=True, batch_size=40)
    work(campaign, 3, truth)
    table = campaign.export("out.csv", predict=True)
    assert np.abs(table.prediction - truth.to_numpy()).mean() < table.spread.mean() < 0.5
    assert campaign.add("out.csv").unchanged == table.label.count() == 120
    status = campaign.status()
    assert (status.accuracy.metric, status.accuracy.high < 0.6) == ("RMSE", True)
    ids = campaign.next().id
    monkeypatch.setattr(sys, "stdin", io.StringIO("1.2.\n-2,5\n99\n"))
    assert main(["label", "c"]) == main(["status", "c"]) == main(["report", "c"]) == 0
    assert campaign.export().set_index("id").label[ids[:2]].tolist() == [-2.5, 99]
    assert campaign.suspects(1).id[0] == ids[1]


@pytest.mark.parametrize(
    ("cell", "cause"), [("1,000", "two numbers"), ("high", "not a number"), ("inf", "not a number")]
)
def test_a_cell_that_is_no_number(new, cell, cause):
    with pytest.raises(ValueError, match=f"row 2: .*{cause}"):
        new(with_labels("5", cell), numeric=True)


@pytest.mark.parametrize("as_table", [False, True])
def test_images(new, tiny_image_model, caplog, as_table):
    Path("pictures/more").mkdir(parents=True)
    shades = {f"more/{n}.PNG": n * 12 for n in range(20)}
    for name, shade in shades.items():
        Image.new("RGB", (20, 20), (shade, 0, 255 - shade)).save(f"pictures/{name}")
    Path("pictures/cut.png").write_bytes(b"no image")
    Path("pictures/list.csv").write_text(
        "\n".join(["id,file", *(f"{n},{n}" for n in [*shades, "cut.png"])])
    )
    options = (
        {"table": "pictures/list.csv", "image_column": "file"}
        if as_table
        else {"table": "pictures"}
    )
    campaign = new(classes=["red", "blue"], model=tiny_image_model(), batch_size=12, **options)
    assert "Left out 1 of the images" in caplog.text
    truth = pd.Series(shades).map(lambda shade: "red" if shade > 115 else "blue")
    batch = campaign.next("b.csv")
    campaign.add(batch.assign(label=batch.id.map(truth)))
    predicted = campaign.predict("pictures").set_index("id").prediction
    assert (predicted == truth[predicted.index]).mean() >= 0.9
    assert campaign.append(options["table"]).added == 0
