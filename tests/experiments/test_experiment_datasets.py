"""Named data sets, on small files of the hub's layout, and users' own tables."""

import pandas as pd
import pytest
from huggingface_hub import constants

from modal_bemps.experiments import load_dataset, read_dataset

LAYOUTS = {
    "agnews": ("fancyzhx/ag_news", "data/{}-00000-of-00001.parquet", {0: "World", 3: "Sci/Tech"}),
    "imdb": (
        "stanfordnlp/imdb",
        "plain_text/{}-00000-of-00001.parquet",
        {0: "negative", 1: "positive"},
    ),
    "sst5": ("SetFit/sst5", "{}.jsonl", {0: "very negative", 2: "neutral"}),
    "pubmed": ("armanc/pubmed-rct20k", "{}.jsonl", {"methods": "methods", "results": "results"}),
}


def sorted_table(prefix, labels):
    """Forty rows, sorted by label as IMDB's are. Each text ends in its label's name."""
    rows = [(f"{prefix} {n} {name}", label) for label, name in labels.items() for n in range(20)]
    return pd.DataFrame(rows, columns=["text", "label"])


def write_hub_files(folder, name):
    _, pattern, labels = LAYOUTS[name]
    for split in "train", "test":
        file, table = folder / pattern.format(split), sorted_table(split, labels)
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            table.to_parquet(file)
        else:
            table.to_json(file, orient="records", lines=True)


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """Put the real hub client offline, with an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.mark.parametrize("name", LAYOUTS)
def test_hub_files_load_alike_from_the_hubs_cache_and_from_a_folder(name, hub_cache, tmp_path):
    repository, commit = hub_cache / f"datasets/{LAYOUTS[name][0]}".replace("/", "--"), "a" * 40
    write_hub_files(repository / "snapshots" / commit, name)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    write_hub_files(tmp_path / name, name)

    data = load_dataset(name, pool_size=10, test_size=8)
    assert data == load_dataset(name, data_dir=tmp_path, pool_size=10, test_size=8)
    assert data.X_pool == load_dataset(name).X_pool[:10]
    assert len(data.X_test) == 8
    assert set(data.y_pool) == set(data.y_test) == set(LAYOUTS[name][2].values())
    for text, label in zip(data.X_pool, data.y_pool, strict=True):
        assert text.startswith("train") and text.endswith(label)


def test_offline_the_error_says_what_to_download_and_where_to_put_it(tmp_path):
    with pytest.raises(
        OSError, match=r"hf download SetFit/sst5 train.jsonl test.jsonl .*-data-dir"
    ):
        load_dataset("sst5")
    with pytest.raises(FileNotFoundError, match=f"--local-dir {tmp_path / 'imdb'}"):
        load_dataset("imdb", data_dir=tmp_path)
    with pytest.raises(FileNotFoundError, match=r"must hold train\.csv"):
        load_dataset("mine", data_dir=tmp_path)
    with pytest.raises(ValueError, match="agnews, pubmed, imdb, sst5"):
        load_dataset("sst-5")


@pytest.mark.parametrize("line", ['{"text": "a", "lab', '{"text": "a", "label": 7}', '{"a": 1}'])
def test_a_damaged_hub_file_is_named(tmp_path, line):
    write_hub_files(tmp_path / "sst5", "sst5")
    (tmp_path / "sst5" / "test.jsonl").write_text(line)
    with pytest.raises(ValueError, match=r"test\.jsonl is not as SetFit/sst5 publishes it"):
        load_dataset("sst5", data_dir=tmp_path)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz"])
def test_a_folders_csv_files_give_their_first_rows(tmp_path, suffix):
    (tmp_path / "mine").mkdir()
    tables = {split: sorted_table(split, {"NA": "x", "007": "y"}) for split in ("train", "test")}
    for split, table in tables.items():
        table["label"] = ["NA", "007"] * 20
        table.to_csv(tmp_path / "mine" / f"{split}{suffix}", index=False)
    data = load_dataset("mine", data_dir=tmp_path, pool_size=25, test_size=3)
    assert data.X_pool == tables["train"].text[:25].tolist()
    assert data.X_test == tables["test"].text[:3].tolist()
    assert data.y_pool == ["NA", "007"] * 12 + ["NA"]


def test_one_file_is_split_and_no_test_text_stays_in_the_pool(tmp_path, caplog):
    table = sorted_table("row", {"a": "a", "b ": "b"})
    unlabelled = pd.DataFrame({"text": ["not yet"], "label": [" "]})
    table = pd.concat([table, table, unlabelled]).set_axis(["Review", "Stars"], axis=1)
    table.to_csv(tmp_path / "mine.csv", index=False, sep=";")
    data = read_dataset(tmp_path / "mine.csv", text_column="review", label_column="stars")
    assert len(data.X_test) == 16
    assert set(data.y_test) == {"a", "b"}
    assert [text[-1] for text in data.X_pool] == data.y_pool
    assert set(data.X_pool) == set(table.Review) - {*data.X_test, "not yet"}
    assert "no label, the first in row 82" in caplog.text
    assert "also in the test set" in caplog.text


def test_a_test_text_in_other_case_or_spacing_leaves_the_pool(tmp_path):
    (tmp_path / "pool.csv").write_text("text,label\nSo  Good ,yes\nfine,yes\nbad,no\n")
    (tmp_path / "test.csv").write_text("text,label\nso good,yes\nawful,no\n")
    data = read_dataset(tmp_path / "pool.csv", test_file=tmp_path / "test.csv")
    assert (sorted(data.X_pool), data.credit) == (["bad", "fine"], "")


def test_a_class_of_one_row_gets_a_notice(tmp_path, caplog):
    (tmp_path / "mine.csv").write_text("text,label\na,yes\nb,yes\nc,yes.\nd,no\ne,no\n")
    read_dataset(tmp_path / "mine.csv")
    assert "may be mistyped: ['yes.']" in caplog.text


@pytest.mark.parametrize(
    ("cells", "classes", "expected"),
    [
        (["1", "0", "NA"], None, {"0", "1"}),
        (["EU", "NA"], ["EU", "NA"], {"EU", "NA"}),
        (["1", "1.0", "0"], None, {"0", "1"}),
        (["1", "1.0"], ["1", "1.0"], {"1", "1.0"}),
        (["0.0", "1.0"], None, {"0.0", "1.0"}),  # As stored experiments have them.
        (['["fault"]', "['ok']", "[]"], None, {"fault", "ok"}),
        (["caf\xe9", "cafe\u0301", "tea"], None, {"caf\xe9", "tea"}),
    ],
)
def test_labels_as_other_programs_write_them(tmp_path, cells, classes, expected):
    sorted_table("row", dict(zip(cells, "abc", strict=False))).to_csv(tmp_path / "t.csv")
    data = read_dataset(tmp_path / "t.csv", classes=classes)
    assert {*data.y_pool, *data.y_test} == expected


def test_a_sheet_with_no_header(tmp_path):
    table = sorted_table("row", {"a": "a", "b": "b"})[["label", "text"]]
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        table[:2].to_excel(book, sheet_name="Examples", index=False)
        table.to_excel(book, sheet_name="All", index=False, header=False)
    (tmp_path / "test.tsv").write_text("a\tone a\na\ttwo a\nb\tone b\n")
    data = read_dataset(
        tmp_path / "t.xlsx", test_file=tmp_path / "test.tsv", sheet_name="All", header=False
    )
    assert (len(data.X_pool), len(data.X_test)) == (40, 3)
    assert [text[-1] for text in data.X_pool + data.X_test] == data.y_pool + data.y_test


def test_a_test_file_of_another_format(tmp_path):
    sorted_table("train", {1: "a", 2: "b"}).to_csv(tmp_path / "train.csv", index=False)
    sorted_table("test", {1: "a", 2: "b"}).to_excel(tmp_path / "test.xlsx", index=False)
    data = read_dataset(tmp_path / "train.csv", test_file=tmp_path / "test.xlsx", test_size=9)
    assert (len(data.X_pool), len(data.X_test)) == (40, 9)
    assert set(data.y_pool) == set(data.y_test) == {"1", "2"}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,class\na,x\nb,y\n", {}, "no column 'label': its header is 'text', 'class'"),
        ("text,label\na,\nb,\n", {}, "no row with a label"),
        ("text,label\n,x\n,y\n", {}, "no text in the column 'text'"),
        ("text,label\na,Yes\nb,yes\n", {}, "one class spelled in two ways"),
        ("text,label\na,1\nb,01\n", {}, "one class spelled in two ways"),
        ("text,label\na,x\nb,\"['x', 'y']\"\n", {}, "row 3: .* several labels"),
        ("text,label\na,x\nb,z\n", {"classes": ["x", "y"]}, "row 3: the label 'z'"),
        ("x,Hello\ny,See you\n", {}, "--no-header"),
        ("x,Hello\ny,See you\n", {"header": False}, "number of the labels' column"),
        ("text,label\na,x\nb,y\n", {"test_size": 2}, "too few to test on 2"),
        ("text,label\na,x\nb,y\n", {"pool_size": -1}, "pool_size must be"),
        ("text,label\na,x\nb,y\n", {"label_column": "text"}, "different columns"),
    ],
)
def test_an_unusable_file_gets_its_cause(tmp_path, content, options, message):
    (tmp_path / "mine.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_dataset(tmp_path / "mine.csv", **options)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["a"] * 30 + ["b"] * 30, {}),
        (["a"] * 15 + ["a;c"] * 15 + ["b"] * 30, {"multi_label": True}),
        (list(range(60)), {"numeric": True}),
    ],
)
def test_a_sorted_csv_file_is_shuffled_and_any_other_keeps_its_order(tmp_path, labels, options):
    def load(table):
        (tmp_path / "own").mkdir(exist_ok=True)
        for split in "train", "test":
            named = table.assign(text=[f"{split} {n}" for n in table.index])
            named.to_csv(tmp_path / "own" / f"{split}.csv", index=False)
        data = load_dataset("own", data_dir=tmp_path, pool_size=20, test_size=20, **options)
        return [[int(text.split()[1]) for text in X] for X in (data.X_pool, data.X_test)]

    table = pd.DataFrame({"label": labels})
    for numbers in load(table):
        assert 5 <= sum(number < 30 for number in numbers) <= 15
    shuffled = table.sample(frac=1, random_state=1)
    assert load(shuffled) == [shuffled.index[:20].tolist()] * 2
