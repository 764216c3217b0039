"""Other tools' exports are read as they are meant, or refused with the option that settles it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from modal_bemps import Campaign
from modal_bemps.cli.main import main
from modal_bemps.experiments import read_dataset
from modal_bemps.rows import images
from modal_bemps.tables import reading
from modal_bemps.tables.reading import read_in_parts, read_table


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def json_lines(name, records):
    return write(name, "\n".join(map(json.dumps, records)))


def labels_of(campaign):
    return [None if pd.isna(label) else label for label in campaign.export().label]


@pytest.fixture
def read(new):
    def read(cells, **options):
        table = pd.DataFrame({"text": [f"row {n}" for n in range(len(cells))], "label": cells})
        table.to_csv("in.csv", index=False)
        return labels_of(new("in.csv", **{"classes": None} | options))

    return read


SEVERAL = {"multi_label": True}
FEES = ["Price, fees and charges", "Delivery"]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (
            ["[1,0,0]", "[0, 1, 1]", "[1. 0. 1.]"],
            SEVERAL | {"classes": list("cab")},
            ["c", "a;b", "b;c"],
        ),
        (["[1,0]", "[0,1]"], {"classes": list("ba")}, ["b", "a"]),
        (["[1,0]", "[0,1]"], SEVERAL | {"classes": list("01")}, ["0", "1"]),
        (["1,0,0", "[0,0,0]"], SEVERAL | {"classes": list("abc")}, ["a", "(none)"]),
        (["[0, 1]", "[2]"], SEVERAL, ["0;1", "2"]),
        (
            ['{"baking": 1.0, "eggs": 0.0}', "{'baking': False, 'eggs': True}"],
            {},
            ["baking", "eggs"],
        ),
        (['{"a": 1, "b": 1}', '{"a": 0, "b": 0}', ""], SEVERAL, ["a;b", "(none)", None]),
        (['["a"]', "[]"], SEVERAL | {"empty_lists": "open"}, ["a", None]),
        (['["a"]', "[]"], SEVERAL | {"empty_lists": "none"}, ["a", "(none)"]),
        (
            [", ".join(FEES), ",".join(FEES[::-1])],
            SEVERAL | {"classes": FEES},
            [";".join(FEES[::-1])] * 2,
        ),
        (["a", "b", ".", ".a", "#NULL!"], {}, ["a", "b", None, None, None]),
        (["0", "-1", "-1.0"], {"classes": ["0", "1"]}, ["0", None, None]),
        (["0", "-1", "1"], {}, ["0", "-1", "1"]),
        (["0,125", "1.250", "2,5"], {"numeric": True}, [0.125, 1250, 2.5]),
        (["1,250.75", "1,250", "1.250"], {"numeric": True}, [1250.75, 1250, 1.25]),
        (["1.250,75", "1 250", "1,250", "."], {"numeric": True}, [1250.75, 1250, 1.25, None]),
        (["1.250", "3"], {"numeric": True}, [1.25, 3]),
        (["12.000", "2,5"], {"numeric": True}, [12000, 2.5]),
    ],
)
def test_the_column_decides_what_its_cells_mean(read, cells, options, expected):
    assert read(cells, **options) == expected


@pytest.mark.parametrize(
    ("cells", "options", "cause"),
    [
        (["[1,0,0]", "[0,1,0]", "[1,1,0]"], SEVERAL, "3 classes.*--classes"),
        (["[1,0]", "[0,1]"], SEVERAL, "2 classes.*--classes"),
        (["1,0,0", "0,1,0"], SEVERAL, "3 classes"),
        (['["1","0","0"]', "(1, 0, 0)"], SEVERAL, "3 classes"),
        (["a", "[0.9, 0.1]"], SEVERAL, "is an object"),
        (["[1,0,0]"], SEVERAL | {"classes": list("ab")}, "3 classes"),
        (["a", "b", '[{"start": 0, "end": 1, "label": "X"}]'], {}, "is an object"),
        (["a", '{"start": 0, "end": 1}'], SEVERAL, "is an object"),
        (["a", '[[0, 4, "PER"]]'], SEVERAL, "is an object"),
        (["a", '{"a": 0.7, "b": 0.3}'], SEVERAL, "is an object"),
        (['["a"]', '["b"]', *["[]"] * 20], SEVERAL, "--empty-lists"),
        (["1,250", "3"], {"numeric": True}, "two numbers"),
        (["1.125", "2,5"], {"numeric": True}, "two numbers"),
    ],
)
def test_an_unclear_column_is_refused(read, cells, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(cells, **options)


def test_prodigys_labels_count_where_they_were_accepted(new):
    answers = ["accept", "reject", "ignore"]
    records = [{"text": f"row {a}", "label": "BILLING", "answer": a} for a in answers]
    campaign = new(json_lines("in.jsonl", records))
    assert labels_of(campaign) == ["billing", None, None]
    campaign.append(json_lines("more.jsonl", [records[1] | {"text": "more"}]))
    campaign.label(2, "delivery")
    assert campaign.export("out.csv").label_original.tolist() == ["BILLING"] * 4
    assert labels_of(Campaign.create("again", "out.csv")) == ["billing", "delivery", None, None]


@pytest.mark.parametrize(
    ("classes", "expected"), [(None, ["pos", None]), (["0", "1"], ["1", None])]
)
def test_hugging_faces_class_names_are_taken(new, classes, expected):
    features = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(
        pa.table({"text": ["a", "b"], "label": [1, -1]}, metadata=about), "in.parquet"
    )
    campaign = new("in.parquet", classes=classes)
    assert (labels_of(campaign), campaign.classes) == (expected, classes or ["neg", "pos"])


@pytest.mark.parametrize("ids", ["", '"{""ImportId"":""_recordId""}","{""ImportId"":""QID1""}"\n'])
def test_qualtrics_header_rows_are_no_responses(new, ids):
    file = write("in.csv", f"ResponseId,Q1\nResponse ID,How was it?\n{ids}R_1,Fine\n")
    assert new(file, text_column="Q1").export().Q1.tolist() == ["Fine"]


def test_append_tells_papers_apart_by_doi_and_keeps_a_repeats_label(new, caplog):
    papers = pd.DataFrame({"title": "Editorial", "abstract": "", "doi": ["10.1/a", "10.1/b"]})
    campaign = new(papers)
    assert "1 of the rows repeat" in caplog.text
    more = papers.assign(doi=["https://doi.org/10.1/B", "10.1/c"], label=["billing", ""])
    assert campaign.append(more)[:3] == (1, 1, ["2"])
    assert labels_of(campaign) == [None, "billing", None]
    campaign.append(more.assign(label="account"))
    assert labels_of(campaign) == [None, "billing", "account"]
    assert "have another label" in caplog.text


def test_an_empty_sheet_is_refused_as_such(new):
    with pytest.raises(ValueError, match="has no rows"):
        new().add(write("sheet.csv", ""))


def test_prodigys_choices_count_where_they_were_accepted_also_in_later_rows(new):
    def choices(name):
        records = [{"text": name + a, "accept": ["billing"], "answer": a} for a in answers]
        return json_lines(name, records)

    answers = ["accept", "reject"]
    campaign = new(choices("in.jsonl"), label_column="accept")
    campaign.append(choices("more.jsonl"))
    assert labels_of(campaign) == ["billing", None, "billing", None]


def test_an_experiment_refuses_several_labels_as_a_campaign_does(new):
    with pytest.raises(ValueError, match="a;b is several labels"):
        read_dataset(write("in.csv", "text,label\none,a\ntwo,b\nthree,a;b\n"))


def test_predict_gives_our_own_export_back_as_it_was(new):
    campaign = new(pd.DataFrame({"text": ["=two", "'=three"]}))
    campaign.export("out.csv")
    assert campaign.predict("out.csv").text.tolist() == ["=two", "'=three"]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("t.tsv", 'id\ttext\n1\ta\n2\tb\n3\t"Best TV\n4\tc\n', {}),
        ("t.csv", "id,text,\n1,a,\n2,b,\n3,c,late\n", {}),
        ("t.csv", "Title\n\nid,text\n1,a\n\n2,b\n3,c\n", {}),
        ("t.csv", "1,a\n2,b\n3\n4\n5,e\n6,f\n7,g\n", {"header": False}),
        ("t.csv", ("id,text\n" + "1,a\n" * 9 + "2,é\n").encode("cp1252"), {}),
        ("t.jsonl", '{"text": "a"}\n{"text": "b"}\n{"text": "c", "late": 1}\n', {}),
        ("t.txt", "a\nb\n\nc\n", {}),
        ("t.csv", "id,text\n", {}),
    ],
)
def test_a_file_reads_the_same_in_parts(new, monkeypatch, name, content, options):
    monkeypatch.setattr(reading, "PART_ROWS", 2)
    whole = read_table(write(name, content), **options)
    assert pd.concat(read_in_parts(name, **options)).to_dict("split") == whole.to_dict("split")


@pytest.mark.parametrize("index", [pd.RangeIndex(10, 20, 2), pd.Index(list("abcde"))])
def test_a_named_index_survives_the_parts_of_a_parquet_file(new, monkeypatch, index):
    monkeypatch.setattr(reading, "PART_ROWS", 2)
    pd.DataFrame({"text": list("vwxyz")}, index.rename("id")).to_parquet("t.parquet")
    assert pd.concat(read_in_parts("t.parquet")).id.tolist() == list(map(str, index))


@pytest.mark.parametrize(
    ("content", "option"),
    [
        ("text\nhttps://example.org/reviews/item/0 Спасибо\n".encode("cp1251"), "--encoding"),
        ("text\ncafé\n".encode() + b"x\x92y\x92\n", "--encoding"),
        (b'id,text\n1,"Never again\n2,fine\n3,I got the 12"\n4,fine\n', "--no-quotes"),
        ("text\nit’s fine\n".encode() + b"plain\n" * 300 + b"x\x92y\n", "line 303.*--encoding"),
        (
            ("id,text\n" + "1,where is it\n" * 2000 + "2,Привет, как дела\n").encode("cp1251"),
            "--encoding",
        ),
    ],
)
def test_a_file_that_would_be_misread_is_refused(new, content, option):
    with pytest.raises(ValueError, match=option):
        read_table(write("t.csv", content))


RIS = """Exported today

TY  - JOUR

TI  - First
AB  - An abstract
  on two lines
N1  - ASReview_relevant
ER  - TY  - CHAP
CT\xa0 \u2013 Second
BT  - A book
N1  - RAYYAN-INCLUSION: {"A"=>"Excluded", "B"=>"Excluded"} | RAYYAN-LABELS: x
ER  -
TY  - BOOK
BT  - Third
AU  - One, A.
AU  - Two, B.
N1  - RAYYAN-INCLUSION: {"A"=>"Included", "B"=>"Excluded"}
ER  -
"""
PUBMED = """
PMID- 1
TI  - A title on
      two lines
AB  - An abstract.
FAU - One, Ann
AID - 10.1/a [doi]
PMID- 2
BTI - A book

PMID- 3
TI  - Third
"""


@pytest.mark.parametrize("name", ["refs.ris", "refs.txt", "refs.csv", "refs"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_references_are_read_under_any_name(new, name, ending):
    ris = read_table(write(name, RIS.replace("\n", ending)))
    assert ris.title.tolist() == ["First", "Second", "Third"]
    assert ris.abstract[1] == "An abstract on two lines"
    pubmed = read_table(write(name, PUBMED.replace("\n", ending)))
    assert pubmed.title.tolist() == ["A title on two lines", "A book", "Third"]
    assert pubmed.loc[1, ["doi", "authors"]].tolist() == ["10.1/a", "One, Ann"]


def test_screening_decisions_come_in_and_go_out_as_notes(new):
    campaign = new(write("refs.txt", RIS), classes=["Relevant", "Irrelevant"])
    assert labels_of(campaign) == ["Relevant", "Irrelevant", None]
    campaign.label(1, "irrelevant")
    campaign.label(3, "relevant")
    campaign.clear(2)
    campaign.export("out.ris")
    written = Path("out.ris").read_text()
    assert (written.count("ASReview_"), written.count("AU  - ")) == (2, 2)
    again = Campaign.create("again", "out.ris")
    assert labels_of(again) == ["Irrelevant", None, "Relevant"]
    assert again.export().title.equals(campaign.export().title)


@pytest.mark.parametrize(
    ("notes", "label"),
    [
        ('<p>modal-bemps label: "include"</p>', "include"),
        ('ASReview_not_seen | RAYYAN-INCLUSION: {"Ann"=>"Included"}', "include"),
        ('ASReview_irrelevant; modal-bemps label: "include"', None),
        ('RAYYAN-INCLUSION: {"Ann"=>"Maybe"}', None),
    ],
)
def test_decisions_that_went_through_several_tools(new, notes, label):
    table = pd.DataFrame({"text": ["a", "b"], "notes": [notes, "ASReview_irrelevant"]})
    assert labels_of(new(table, classes=["include", "not relevant"])) == [label, "not relevant"]


def test_a_text_that_starts_like_a_reference_is_a_text(new):
    assert len(read_table(write("t.csv", "text,label\na,x\nPMID- 123 is missing,y\nb,x\n"))) == 3


def test_our_exports_come_back_whole_beside_prodigys_answers_and_line_breaks(new):
    records = [{"text": "Hello, I need help\r\nThanks, Bob", "answer": "reject"}]
    campaign = new(json_lines("in.jsonl", records))
    campaign.label(1, "billing")
    campaign.export("out.csv")
    assert campaign.add("out.csv").unchanged == 1
    assert labels_of(Campaign.create("again", "out.csv", classes=campaign.classes)) == ["billing"]


def test_texts_in_another_language_get_the_multilingual_model(new, caplog):
    texts = [
        "Makanannya enak sekali dan pelayanannya sangat ramah",
        "Saya kecewa dengan pengiriman yang lambat",
    ]
    campaign = new(pd.DataFrame({"text": texts}), model=None)
    assert "multilingual" in campaign.status().model
    assert "not in English" in caplog.text
    campaign.update(model="default")
    assert campaign.status().model is None
    english = pd.DataFrame({"text": ["No login", "Charged twice", "refund 3", "12345"]})
    assert Campaign.create("english", english, classes=["a", "b"]).status().model is None


class TestImages:
    @pytest.fixture(autouse=True)
    def photos(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        for n in range(8):
            Path(f"job/photos/{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 32), (250 * (n % 2), n, 0)).save(
                f"job/photos/{'ab'[n % 2]}/{n}.png"
            )

    def test_heic_jfif_and_linked_folders_are_read_and_other_files_counted(self, caplog):
        Path("elsewhere").mkdir()
        shutil.copy(Path(__file__).parents[1] / "tables" / "red.heic", "elsewhere/red.HEIC")
        Image.new("RGB", (32, 32)).save("elsewhere/x.jfif")
        write("job/photos/notes.txt", "")
        for link, target in [
            ("linked", "elsewhere"),
            ("a/loop", "job"),
            ("0twice", "job/photos/a"),
        ]:
            Path("job/photos", link).symlink_to(Path(target).absolute())
        ids = Campaign.create("c", "job/photos", classes=["a", "b"]).export().id.tolist()
        assert (len(ids), ids[0], ids[-2:]) == (10, "a/0.png", ["linked/red.HEIC", "linked/x.jfif"])
        assert "Left out 1 of the files" in caplog.text
        assert "--label-column folder" in caplog.text
        assert images.load(Path("elsewhere/red.HEIC")).getpixel((5, 5))[0] > 180

    def test_subfolders_are_labels_if_asked(self):
        campaign = Campaign.create("c", "job/photos", label_column="folder", fine_tune=True)
        assert campaign.status().counts == {"a": 4, "b": 4}
        assert "dinov2" in campaign.report().read_text()

    def test_a_lost_image_costs_its_own_row(self):
        campaign = Campaign.create("c", "job/photos", classes=["a", "b"], batch_size=3)
        campaign.add(
            pd.DataFrame(
                {"id": ["a/0.png", "a/2.png", "b/1.png", "b/3.png"], "label": list("aabb")}
            )
        )
        Path("job/photos/a/0.png").unlink()
        write("job/photos/b/5.png", "damaged")
        table = campaign.export("out.csv", predict=True).set_index("id")
        assert table.index[table.prediction.isna()].tolist() == ["a/0.png", "b/5.png"]
        assert len(campaign.suspects()) == len(campaign.search(like="a/2.png")) == 3
        while len(batch := campaign.next()):
            campaign.add(batch.assign(label="skip"))
        assert campaign.status().n_open == 0

    def test_a_campaign_follows_its_images(self):
        Campaign.create("job/c", "job/photos", label_column="folder")
        Path("job").rename("moved")
        assert Campaign("moved/c").export(predict=True).prediction.notna().all()
        Path("moved/photos").rename("apart")
        with pytest.raises(FileNotFoundError, match="--image-folder"):
            Campaign("moved/c").model()
        assert main(["update", "moved/c", "--image-folder", "moved"]) == 1
        assert main(["update", "moved/c", "--image-folder", "apart"]) == 0
        assert Campaign("moved/c").export(predict=True).prediction.notna().all()

    @pytest.mark.parametrize("white", [4095, 65535])
    def test_twelve_bits_in_sixteen_are_not_black(self, white):
        Image.fromarray(np.array([[0, white // 2, white]], np.uint16)).save("deep.png")
        assert np.asarray(images.load(Path("deep.png")))[0, :, 0].tolist() == [0, 127, 255]

    def test_a_thumbnail_has_nothing_but_pixels(self):
        Image.new("RGB", (800, 400)).save("x.jpg", comment="private")
        (small := images.thumbnail(Path("x.jpg"), 160)).save("small.jpg")
        assert small.size == (160, 80)
        assert b"private" not in Path("small.jpg").read_bytes()
