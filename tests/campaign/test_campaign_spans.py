"""Campaigns of spans: entities in raw texts, long documents, and other tools' files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign.browsing import disagreements
from modal_bemps.campaign.session import Session
from modal_bemps.cli.main import main
from modal_bemps.fewshot.span_tagger import SpanTagger
from modal_bemps.tables.conll import read_conll

NAMES = {"Ann": "person", "Bob Li": "person", "Paris": "place", "Quito": "place"}
LONG = "".join(f"On day {n} 😀 we saw Ann go to Paris by train.\r\n" for n in range(20))
ODD = [
    "  😀 Ann\r\nin Paris \t",
    "@Ann =1 in Quito",
    "'-Ann",
    "\tZoe\u0308 \x01\x1b _x000D_ 👨‍👩‍👧 Ann\n\n",
    'שלום "Paris",\u2028Ann\r',
    "nothing here",
    f"- {LONG}",
]


def marked(text):
    return sorted(
        (at, at + len(name), kind)
        for name, kind in NAMES.items()
        for at in range(len(text))
        if text.startswith(name, at)
    )


@pytest.fixture
def start(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)

    def start(table, folder="c", **options):
        table = pd.DataFrame({"text": table}) if isinstance(table, list) else table
        defaults = {"spans": True, "classes": ["person", "place"], "model": tiny_model()}
        return Campaign.create(folder, table, **defaults | options)

    return start


def jsonl(*records, name="in.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def records_in(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def with_labels(texts):
    return pd.DataFrame({"text": texts, "label": list(map(marked, texts))})


# Labels


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ([(0, 3, "person"), (2, 6, "place")], "overlap"),
        ([(7, 13, "place")], "outside the text, which has 12"),
        ([(-1, 3, "person")], "outside the text"),
        ([(3, 3, "person")], "empty"),
        ([(3, 4, "person")], "empty"),
        ([(0, 3, "persn")], "Did you mean 'person'"),
        ([(0, 3, "")], "not a class"),
        ([(0, 3, "(unlabelled)")], "needs a class"),
        ([(0, 2.5, "person")], "not a span"),
        ("person", "not a list of spans"),
        (None, "not a list of spans"),
    ],
)
def test_a_bad_label_is_refused_with_the_reason(start, label, cause):
    campaign = start(["Ann in Paris"])
    with pytest.raises(ValueError, match=cause):
        campaign.label(1, label)
    assert campaign.status().n_labelled == 0


def test_no_entities_is_a_label_and_a_span_stays_as_given(start):
    campaign = start(["Annie in Paris", "nothing", "open", "skipped"])
    campaign.label(1, [(9, 14, "Place"), (np.int64(0), 3, "person")])
    campaign.label(2, [])
    campaign.skip(4)
    assert campaign.export().label.tolist() == [
        [(0, 3, "person"), (9, 14, "place")],
        [],
        None,
        None,
    ]
    status = campaign.status()
    assert (status.n_labelled, status.n_skipped) == (2, 1)
    assert status.counts == {"person": 1, "place": 1}
    (predicted,) = campaign.model().predict(["Annie in Paris"])
    assert [span[:2] for span in predicted] == [(0, 5), (9, 14)]  # It learns the whole word.


def test_renames_merges_removals_and_undo(start):
    campaign = start(with_labels(["Ann in Paris", "Quito"]))
    session = Session(campaign.folder)
    session.answer(1, '[[0,3,"place"]]')
    campaign.update(rename_classes={"person": "place", "place": "person"})
    assert campaign.export().label[0] == [(0, 3, "person")]
    session.undo()
    assert campaign.export().label[0] == [(0, 3, "place"), (7, 12, "person")]
    campaign.update(add_classes=['a;"b'], rename_classes={"place": 'a;"b'})
    campaign.update(remove_classes=["person"], add_classes=["other"])
    assert campaign.export().label.tolist() == [[(0, 3, 'a;"b')], []]


def test_a_team_disagrees_and_decides(start):
    campaign = start(["Ann in Paris"], double_share=1, check_share=0)
    for name, label in {"Al": marked("Ann in Paris"), "Bo": [(0, 3, "person")]}.items():
        Session(campaign.folder, name).take_one(60)
        campaign.label(1, label, name=name)
    status = campaign.status()
    assert (status.n_disputed, status.agreement) == (1, (1, 0, None))
    assert status.agreement_f1 == pytest.approx(2 / 3)
    assert disagreements(campaign.folder, "Cy")[0].remark == "Bo said Ann (person)"
    assert "Entity F1 between people is 0.67" in campaign.report().read_text()
    campaign.label(1, [], name="Cy")
    assert campaign.export()[["label", "label_status"]].to_numpy().tolist() == [[[], "decided"]]


@pytest.mark.parametrize(
    "option",
    [
        {"fine_tune": True},
        {"find": "person"},
        {"target_accuracy": 0.9},
        {"strategy": "badge"},
        {"weak_label_columns": ["more"]},
        {"feature_columns": ["more"]},
        {"multi_label": True},
        {"numeric": True},
        {"image_column": "text"},
        {"text_column": ["text", "more"]},
    ],
    ids=str,
)
def test_options_that_make_no_sense_are_refused_before_anything_is_made(start, option):
    with pytest.raises(ValueError, match=r"[Ss]pans"):
        start(pd.DataFrame({"text": ["Ann"], "more": ["x"]}), **option)
    assert not Path("c").exists()


def test_calls_that_make_no_sense_are_refused(start):
    campaign = start(["Ann"])
    for call in (
        campaign.shares,
        lambda: campaign.update(skipped_as="other"),
        lambda: campaign.update(fine_tune=True),
        lambda: campaign.export(probabilities=True),
        lambda: campaign.next("batch.csv"),
        lambda: campaign.predict(pd.DataFrame({"text": ["a"]}), min_accuracy=0.9),
    ):
        with pytest.raises(ValueError, match=r"[Ss]pans"):
            call()
    with pytest.raises(ValueError, match="Predicting needs an entity"):
        campaign.model()


@pytest.mark.parametrize(
    "command", ["label c", "next c -o b.csv", "review c", "search c Ann --label"]
)
def test_the_terminal_and_sheets_point_to_the_browser(start, capsys, command):
    campaign = start(["Ann"])
    assert main(command.split()) != 0
    assert "in the browser" in capsys.readouterr().err
    assert campaign.pending().empty


# Long documents


def test_a_document_is_offered_in_passages_and_exported_whole(start, caplog):
    table = pd.DataFrame({"id": ["a", "a#1"], "text": [LONG, "Ann"], "from": ["x", "y"]})
    campaign = start(table)
    passages = campaign.search("Paris").sort_values("id")
    assert passages.id.tolist() == ["a##1", "a##2", "a##3", "a##4"]
    assert "".join(passages.text) == campaign.text("a") == LONG
    task = Session(campaign.folder).view("a##2", None, may_review=False).task
    assert (task.passage, task.others) == (("a", 2, 4), {"from": "x"})

    for id, text in zip(passages.id[1:], passages.text[1:], strict=True):
        campaign.label(id, marked(text), name="Al")
    n_open = len(passages.text.iloc[0])
    later = [span for span in marked(LONG) if span[0] >= n_open]
    document = campaign.export().iloc[0]
    assert (document.id, document.text, document.label) == ("a", LONG, None)
    assert (document.partial_label, document.unlabelled_ranges) == (later, [(0, n_open)])
    assert campaign.export(only_labelled=True).empty
    assert "1 partly labelled documents are left out" in caplog.text
    answers = campaign.answers()
    assert set(answers.id) == {"a"}
    assert [span for label in answers.label for span in label] == later

    campaign.label("a##1", marked(passages.text.iloc[0]), name="Bo")
    assert campaign.export(only_labelled=True).to_dict("records") == [
        {"id": "a", "text": LONG, "from": "x", "label": marked(LONG), "labelled_by": "Bo; Al"}
    ]


def test_a_document_s_id_labels_skips_and_clears_all_its_passages(start):
    campaign = start([LONG])
    assert campaign.label(1, marked(LONG)).labelled == 4
    assert campaign.export().label[0] == marked(LONG)
    with pytest.raises(ValueError, match="in no passage"):
        campaign.label(1, [(0, len(LONG) - 3, "person")])
    campaign.clear(1)
    assert campaign.skip(1).skipped == campaign.status().n_skipped == 4


def test_an_imported_span_is_never_cut(start):
    label = [(100, len(LONG) - 300, "place")]
    campaign = start(pd.DataFrame({"text": [LONG], "label": [label]}))
    assert campaign.status().n_rows > 1
    assert campaign.export().label[0] == label


def test_append_knows_documents_again_and_numbers_on(start):
    campaign = start([LONG, "Quito"])
    result = campaign.append(with_labels([LONG, f"New. {LONG}", "Ann"]))
    assert (result.repeats, result.added, result.labelled) == (["1"], 5, 9)
    table = campaign.export()
    assert table.id.tolist() == ["1", "2", "3", "4"]
    assert table.label.tolist() == [
        marked(text) if text != "Quito" else None for text in table.text
    ]


def test_copies_of_a_document_that_are_labelled_in_different_parts_are_appended(start):
    campaign = start([LONG, LONG])
    for id in ("1#1", "2#2"):
        campaign.label(id, marked(campaign.text(id)))
    assert campaign.append(campaign.export()).added == 0
    assert len(campaign.export().partial_label[0]) == len(
        marked(campaign.text("1#1") + campaign.text("1#2"))
    )


def test_an_old_export_undoes_no_later_correction(start):
    campaign = start([LONG])
    for number, name in enumerate(["Al", "Bo", "Al", "Bo"], 1):
        campaign.label(f"1#{number}", marked(campaign.text(f"1#{number}")), name=name)
    campaign.export("old.jsonl")
    campaign.label("1#2", [], name="Bo")
    before = campaign.export().label[0]
    report = campaign.add("old.jsonl", name="Cy")
    assert (report.unchanged, report.blank, campaign.export().label[0]) == (4, 0, before)


# Files


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".xlsx", ".parquet", ".ndjson"])
def test_every_format_reads_back_exactly_with_partial_work(start, suffix):
    campaign = start(with_labels(ODD), empty_lists="none")
    campaign.append(pd.DataFrame({"text": ["-open"]}))
    campaign.clear("7#2")
    table = campaign.export(f"out{suffix}", prodigy=suffix == ".ndjson")
    assert table.text.tolist() == [*ODD, "-open"]
    assert table.label.tolist() == [*map(marked, ODD[:-1]), None, None]

    again = start(f"out{suffix}", "again", quotes=True).export()
    pd.testing.assert_frame_equal(again[table.columns], table)
    unlabelled = start([*ODD, "-open"], "unlabelled")
    assert unlabelled.add(f"out{suffix}", quotes=True).labelled == campaign.status().n_labelled
    pd.testing.assert_frame_equal(unlabelled.export(), table)


@pytest.mark.parametrize("formula_guard", [True, False])
def test_offsets_in_csv_are_right_for_whoever_reads_it(start, formula_guard):
    start(with_labels(["@Ann in Paris", "Quito"])).export("out.csv", formula_guard=formula_guard)
    for text, label in pd.read_csv("out.csv")[["text", "label"]].to_numpy():
        assert list(map(tuple, json.loads(label))) == marked(text)


@pytest.mark.parametrize(
    "cells",
    [
        {"label": [[2, 5, "person"]]},
        {"labels": [[2, 5, "person"]], "label": "sport"},
        {"entities": [{"id": 7, "start_offset": 2, "end_offset": 5, "label": "person"}]},
        {"spans": [{"start": 2, "end": 5, "label": "person"}], "answer": "accept", "label": []},
        {"label": "[(2, 5, 'person')]"},
    ],
    ids=["doccano", "old doccano", "doccano with relations", "Prodigy", "pandas"],
)
def test_other_tools_spans(start, cells):
    campaign = start(jsonl({"text": "😀 Ann", **cells}), classes=None)
    campaign.export("out.jsonl")
    assert records_in("out.jsonl")[0]["label"] == [[2, 5, "person"]]
    assert campaign.classes == ["person"]


@pytest.mark.parametrize(
    "span",
    [{"start": 0.0, "end": "3", "label": "person"}, {"start": 0, "end": 3, "type": "person"}],
)
def test_spans_in_other_spellings_are_not_passed_over(start, span):
    campaign = start(jsonl({"text": "Ann flew", "spans": [span]}))
    assert campaign.export().label.tolist() == [[(0, 3, "person")]]
    with pytest.raises(ValueError, match="is not a span"):
        start(jsonl({"text": "Ann flew", "entities": [{"from": 0, "to": 3}]}), "d")


def test_a_prodigy_file_in_which_nothing_was_marked(start):
    records = [{"text": a, "answer": a, "_view_id": "ner_manual"} for a in ("accept", "ignore")]
    assert start(jsonl(*records)).export().label.tolist() == [[], None]


def test_only_what_prodigy_accepted_is_a_label(start):
    ann = {"start": 0, "end": 3, "label": "person"}
    tasks = [
        {"spans": [ann], "answer": "accept", "meta": {"page": 1}},
        {"answer": "accept"},
        {"spans": [ann | {"answer": "reject"}], "answer": "accept"},
        {"spans": [ann], "answer": "reject"},
        {"spans": [], "answer": "ignore"},
        {"spans": [ann], "answer": "accept", "_view_id": "ner"},
    ]
    campaign = start(jsonl(*({"text": f"Ann {n}", **task} for n, task in enumerate(tasks))))
    table = campaign.export("out.jsonl", prodigy=True)
    assert table.label.tolist() == [[(0, 3, "person")], [], [], None, None, None]
    written = records_in("out.jsonl")
    assert (written[0]["spans"], written[0]["meta"]) == ([ann], {"page": 1})
    assert [task["answer"] for task in written] == ["accept"] * 3 + ["ignore"] * 3
    assert start("out.jsonl", "again").export().label.tolist() == table.label.tolist()


def test_an_empty_list_that_could_mean_two_things(start):
    file = jsonl({"text": "Ann", "label": [[0, 3, "person"]]}, {"text": "Bob Li", "label": []})
    with pytest.raises(ValueError, match="--empty-lists"):
        start(file)
    assert start(file, "a", empty_lists="open").export().label[1] is None
    assert start(file, "b", empty_lists="none").export().label[1] == []


@pytest.mark.parametrize(
    ("text", "span", "cause"),
    [
        ("😀 Ann is here", [3, 6], "UTF-16"),
        ("😀😀 Ann", [5, 8], "outside the text.*UTF-16"),
        ("Zoë and Anna go", [9, 13], "bytes"),
        ("Hi\r\nAnn is here", [3, 6], "CR and LF"),
        ("Hi\nAnna here", [4, 8], "LF alone"),
        ("Zoe\u0308 and Anna go", [8, 12], "NFC"),
        ("  Anna is here", [0, 4], "without the blanks"),
        ("Ann", [0, 4], "outside the text"),
    ],
)
def test_offsets_that_were_counted_another_way(start, text, span, cause):
    file = jsonl({"id": 1, "text": text, "label": [[*span, "person"]]})
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        start(file)
    campaign = start([text])
    for call in (campaign.add, campaign.append):
        with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
            call(file)


def test_a_selected_blank_is_no_fault_but_many_cut_words_get_a_notice(start, caplog):
    start(jsonl({"text": "Zoë is here", "label": [[0, 4, "person"]]}))
    assert not caplog.text
    campaign = start(jsonl({"text": "<b>Anna</b> is here", "label": [[0, 4, "person"]]}), "d")
    assert "1 of the 1 spans start or end within a word" in caplog.text
    assert campaign.export().label[0] == [(0, 4, "person")]


def test_spans_beside_an_edited_text_are_refused(start):
    campaign = start(["Ann met Bob"])
    with pytest.raises(ValueError, match="not exactly"):
        campaign.add(jsonl({"id": 1, "text": "Bob met Ann", "label": [[0, 3, "person"]]}))


@pytest.mark.parametrize("name", ["in.conll", "train.txt", "eng.train"])
@pytest.mark.parametrize("head", ["", "-DOCSTART- O\n\n"], ids=["sentences", "documents"])
def test_conll_comes_back_with_its_words(start, name, head):
    Path(name).write_text(f"{head}U.S. B-place\nAnn B-person\n's O\n\nBy O\n\n{head}Li B-person\n")
    campaign = start(name, classes=None)
    table = campaign.export("out.conll")
    assert table.label[0] == [(0, 4, "place"), (5, 8, "person")]
    assert len(table) == (2 if head else 3)
    assert read_conll("out.conll") == read_conll(name)


@pytest.mark.parametrize("name", ["in.bio", "train.txt"])
@pytest.mark.parametrize(
    ("head", "line", "tag"),
    [
        ("", "{tag}\t{word}", "B-person"),  # MIT's corpora.
        ("# text = text Ann now\n", "{n}\t{word}\t{tag}\t-\tsue", "B-person"),  # Universal NER.
        ("Word\tTag\n", "{word}\t{tag}", "B-person"),
        ("", "{word} NN B-NP {tag}", "person"),
        ("", "{word} {tag}", "B_person"),
    ],
)
def test_conll_s_columns_are_found(start, name, head, line, tag):
    tagged = {"text": "O", "Ann": tag, "now": "O"}.items()
    lines = [line.format(n=n, word=word, tag=own) for n, (word, own) in enumerate(tagged, 1)]
    Path(name).write_text(head + "\n".join(lines))
    table = start(name).export()
    assert (table.text.tolist(), table.label.tolist()) == (["text Ann now"], [[(5, 8, "person")]])


def test_lines_with_no_tags_are_no_conll(start):
    lines = ["O gato dorme", "O rio corre", "I like Plan B"]
    for name in ("in.txt", "in.conll"):
        Path(name).write_text("\n".join(lines))
    assert start("in.txt").export().text.tolist() == lines
    with pytest.raises(ValueError, match="one of tags"):
        start("in.conll", "d")


def test_conll_has_what_is_labelled_and_nothing_else(start):
    campaign = start(["Annie left early. Bob Li too", "open", LONG])
    campaign.label(1, [(0, 3, "person"), (18, 24, "person")])
    campaign.label("3#2", marked(campaign.text("3#2")))
    campaign.export("out.conll")
    short, long = read_conll("out.conll")
    assert short == [
        (["Ann", "ie", "left", "early", "."], ["B-person", "O", "O", "O", "O"]),
        (["Bob", "Li", "too"], ["B-person", "I-person", "O"]),
    ]
    assert [words[2] for words, _ in long] == ["6", "7", "8", "9", "10", "11"]


def test_a_file_of_spans_asks_for_the_option(start):
    Path("in.conll").write_text("Ann B-person\nflew O\n")
    for name in ("in.conll", jsonl({"text": "Ann", "label": [[0, 3, "person"]]})):
        with pytest.raises(ValueError, match="with --spans"):
            start(name, spans=False)


def test_a_folder_of_texts(start):
    Path("texts/old").mkdir(parents=True)
    Path("texts/a.txt").write_bytes(LONG.encode("utf-8-sig"))
    Path("texts/old/b.txt").write_bytes(" Ann\n".encode("utf-16"))
    table = start("texts").export()
    assert table[["id", "text"]].to_numpy().tolist() == [["a.txt", LONG], ["old/b.txt", " Ann\n"]]


# The model


def sentences(n, seed=0):
    rng = np.random.default_rng(seed)
    forms = ["we met {} there", "so {} it is", "{} and then {}", "nothing new"]
    return [f"{rng.choice(forms).format(*rng.choice(list(NAMES), 2))} {at}" for at in range(n)]


def test_from_raw_texts_to_figures_and_predictions(start, capsys):
    campaign = start([*sentences(150), " "], batch_size=15)
    for _ in range(2):
        batch = campaign.next(suggest=True)
        campaign.add(batch.assign(label=batch.text.map(marked)))
    assert any("person" in suggestion for suggestion in batch.suggestion.dropna())
    batch = campaign.next(checks=True)
    campaign.add(batch.assign(label=batch.text.map(marked)))
    status = campaign.status(refresh=True)
    assert status.accuracy.metric == "entity F1"
    assert 0.6 < status.accuracy.low < status.accuracy.estimate < status.accuracy.high
    assert status.scores["place"].recall > 0.7
    main(["status", "c"])
    assert "entities" in capsys.readouterr().out
    assert "Paris" in "".join(campaign.search(for_class="place", n=200).text)

    paragraph = "we met Bob Li there " * 10 + "\r\n\r\n"
    new = ["@ so Quito it is", "", paragraph * 3]
    pd.DataFrame({"id": list("abc"), "text": new}).to_json(
        "new.jsonl", orient="records", lines=True
    )
    for output in ("out.jsonl", "out.csv", "out.conll"):
        assert not main(["predict", "c", "new.jsonl", "-o", output])
    predicted = campaign.predict("new.jsonl").prediction.tolist()
    assert (5, 10, "place") in predicted[0]
    assert predicted[1] == []
    (alone,) = campaign.model().predict([paragraph])
    starts = range(0, len(new[2]), len(paragraph))
    assert alone
    assert predicted[2] == [(at + a, at + b, name) for at in starts for a, b, name in alone]
    assert [list(map(tuple, row["prediction"])) for row in records_in("out.jsonl")] == predicted
    assert (
        start("out.csv", "d", label_column="prediction", empty_lists="none").export().label[0]
        == predicted[0]
    )
    assert sum(tags.count("B-place") for _, tags in read_conll("out.conll")[0]) > 0

    campaign.model().save("model")
    assert SpanTagger.load("model").predict(new) == predicted
    table = campaign.export("all.parquet", predict=True)
    assert SpanTagger.load("model").score(table.text, table.prediction) == 1


def test_a_wrong_span_is_the_first_suspect(start):
    table = with_labels([f"we met {name} there {n}" for n in range(8) for name in ("Paris", "Ann")])
    table.at[0, "label"] = [(7, 12, "person")]
    suspect = start(table, check_share=0).suspects(1).iloc[0]
    assert (suspect.id, suspect.label) == ("1", '[[7,12,"person"]]')


def test_the_figure_for_new_documents_gains_nothing_from_names_that_passages_share(start):
    """Each document's name has a class of its own, which no other document teaches."""
    names = ["Ann", "Quito", "Zed", "Umbrex", "Jojo"]
    texts = ["".join(f"{'a ' * 40}{name} {n}\n\n" for n in range(3)) for name in names]
    labels = [
        [(at, at + len(name), name) for at in range(len(text)) if text.startswith(name, at)]
        for name, text in zip(names, texts, strict=True)
    ]
    campaign = start(pd.DataFrame({"text": texts, "label": labels}), classes=names)
    assert campaign.model().score(texts, labels) > 0.9
    figure = campaign.status().accuracy
    assert (figure.n_rows, figure.low) == (15, 0)
    assert "Nor had it seen any other passage" in figure.method


def test_a_span_tagger_takes_numbers_as_classes_and_refuses_o(tiny_model):
    tagger = SpanTagger([tiny_model()], classes=[1, 2]).fit(["Ann flew"], [[(0, 3, 1)]])
    assert tagger.classes_.tolist() == ["1", "2"]
    with pytest.raises(ValueError, match="O stands for no entity"):
        SpanTagger([tiny_model()]).fit(["Ann flew"], [[(0, 3, "O")]])


def test_an_export_to_conll_counts_only_the_rows_that_it_holds(new, capsys):
    new(spans=True).label("t0", [])
    assert main(["export", "c", "--output", "out.conll"]) == 0
    assert "out.conll: 1 row in full" in capsys.readouterr().out
