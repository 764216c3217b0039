"""The routes, without a browser. No model is fitted in the background."""

import html
import io
import os
import queue
import re
import socket
import time
import webbrowser
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from urllib.request import url2pathname

import pandas as pd
import pytest

from modal_bemps import Campaign
from modal_bemps.campaign import checks
from modal_bemps.campaign.browsing import outline
from modal_bemps.campaign.store import Offer, Row, open_store
from modal_bemps.campaign.suspects import Suspect
from modal_bemps.cli.main import main
from modal_bemps.labels.kinds import KINDS
from modal_bemps.web.server import Guard, Server, _listen, create_app
from modal_bemps.web.worker import JobProcess, Worker


def app_of(campaign):
    guard = Guard("secret", 80, "127.0.0.1", takes_any_address=False)
    return create_app(campaign, Worker(campaign.folder, "cpu"), guard)


def enter(app, name="Ann"):
    client = app.test_client()
    client.post("/name?token=secret", data={"name": name})
    return client


def row_of(client):
    return int(re.search(r'data-row="(\d+)"', client.get("/").text)[1])


def answer(client, label, **form):
    row = form.pop("row", None) if "row" in form else row_of(client)
    data = hidden_fields(client.get(f"/row?row={row}")) | {"label": label, **form}
    assert client.post("/answer", data=data).status_code == 303
    return row


def hidden_fields(page):
    return dict(re.findall(r'type="hidden" name="([^"]*)"(?: value="([^"]*)")?', page.text))


def undo(client):
    return client.post("/undo", data=hidden_fields(client.get("/")), follow_redirects=True)


def test_every_route_needs_the_token(start):
    app = app_of(start())
    paths = [re.sub("<.*>", "labels.csv", rule.rule) for rule in app.url_map.iter_rules()]
    for path in [*paths, "/static/pages.js", "/none"]:
        for suffix in ("", "?token=", "?token=wrong", "?token=é"):
            for method in ("GET", "POST"):
                response = app.test_client().open(path + suffix, method=method)
                assert (response.status_code, response.mimetype) == (403, "text/plain")


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "http://localhost"}, 303),
        ({"Origin": "http://localhost:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
    ],
)
def test_the_host_and_the_origin_are_checked(start, headers, code):
    campaign = start()
    response = enter(app_of(campaign)).post(
        "/answer?token=secret", data={"row": 0, "label": "a"}, headers=headers
    )
    assert (response.status_code, campaign.status().n_labelled) == (code, code == 303)


@pytest.mark.parametrize(
    ("form", "code"),
    [
        ({"label": "z"}, 400),
        ({"label": ""}, 400),
        ({"note": "x" * 2001}, 400),
        ({"note": "x" * 300_000}, 413),
        ({"row": 10**30}, 404),
        ({"row": "../0"}, 404),
    ],
)
def test_a_bad_answer_changes_nothing(start, form, code):
    campaign = start()
    response = enter(app_of(campaign)).post("/answer", data={"row": 0, "label": "a"} | form)
    assert (response.status_code, campaign.status().n_labelled) == (code, 0)


def test_it_leads_to_no_other_site_and_serves_no_other_file(start):
    client = enter(app_of(start()))
    for back in (
        "//other.example",
        "/\\other.example",
        "http://other.example",
        "/\t/other.example",
    ):
        assert client.post("/name", data={"name": "Ann", "back": back}).location == "/"
    for path in ("/image?row=0", "/static/../app.py", "/download/campaign.sqlite"):
        assert client.get(path).status_code == 404


def test_a_request_sent_twice_counts_once(start):
    campaign = start()
    client = enter(app_of(campaign))
    first, form = answer(client, "a"), hidden_fields(client.get("/")) | {"label": "b"}
    assert [client.post("/answer", data=form).location for _ in range(2)] == ["/", "/"]
    form = hidden_fields(client.get("/"))
    assert [client.post("/undo", data=form).status_code for _ in range(2)] == [303, 400]
    assert campaign.export().label.dropna().to_dict() == {first: "a"}


def test_undo_keeps_what_another_has_corrected(start):
    campaign = start()
    app = app_of(campaign)
    ann, bob = enter(app), enter(app, "Bob")
    row = answer(ann, "a")
    answer(bob, "b", row=row)
    assert "Undid your answer" in undo(ann).text
    assert campaign.export().label[row] == "b"


def test_a_result_that_nobody_waited_for_is_not_served_later(start, monkeypatch):
    jobs = []
    monkeypatch.setattr("modal_bemps.web.worker.PATIENCE_SECONDS", 0)
    monkeypatch.setattr(JobProcess, "submit", lambda *_: jobs.append(Future()) or jobs[-1])
    client = enter(app_of(start()))
    waiting = client.get("/download/predictions.csv").text
    answer(client, "a")
    page = client.get("/download/predictions.csv").text
    for job, text in zip(jobs, ("old", "new"), strict=True):
        job.set_result(pd.DataFrame({"text": [text]}))
    assert "are ready" in (page := followed(client, page))
    assert "new" in followed(client, page)
    assert "are ready" in followed(client, waiting)


def followed(client, page):
    return client.get(html.unescape(re.search('url=(.*?)"', page)[1])).text


def test_a_killed_model_is_explained_in_plain_words(start, monkeypatch):
    monkeypatch.setattr("modal_bemps.web.worker.PATIENCE_SECONDS", 120)
    submit = JobProcess.submit
    monkeypatch.setattr(JobProcess, "submit", lambda self, _: submit(self, partial(os._exit, 1)))
    page = enter(app_of(start())).get("/rows/doubted")
    assert (page.status_code, "The model was stopped" in page.text) == (503, True)


def test_a_doubted_row_shows_the_lists_suggestion_and_skipping_keeps_it(start, monkeypatch):
    campaign = start()
    campaign.label(1, "a", name="Bob")
    (job := Future()).set_result([Suspect(Row(0, "1", "refund 0"), "a", "c", 3.0, True)])
    monkeypatch.setattr(JobProcess, "submit", lambda *_: job)
    client = enter(app_of(campaign))
    listed = client.get("/rows/doubted").text
    page = client.get(html.unescape(re.search('class="row" href="(.*?)"', listed)[1]))
    assert "The model says c" in listed
    assert re.findall('choice suggested" name="label" value="(.)"', page.text) == ["c"]
    assert (
        client.post("/answer", data=hidden_fields(page) | {"skip": ""}).location == "/rows/doubted"
    )
    assert len(campaign.answers(history=True)) == 1


@pytest.mark.parametrize("was_labelled", [False, True])
def test_an_answer_on_a_page_that_is_out_of_date_is_asked_for_again(start, was_labelled):
    campaign = start()
    if was_labelled:
        campaign.label(1, "a")
    app = app_of(campaign)
    ann, bob = enter(app), enter(app, "Bob")
    form = hidden_fields(ann.get("/row?row=0")) | {"label": "c"}
    answer(bob, "b", row=0, note="his")
    page = ann.post("/answer", data=form, follow_redirects=True)
    assert "answered meanwhile" in page.text
    assert campaign.export().loc[0, ["label", "label_note"]].tolist() == ["b", "his"]
    ann.post("/answer", data=hidden_fields(page) | {"label": "c"})
    assert campaign.export().loc[0, ["label", "labelled_by"]].tolist() == ["c", "Ann"]


def test_suggestions_among_many_classes_come_with_their_keys(start):
    campaign = start(classes=[f"class {n}" for n in range(1, 41)], multi_label=True, check_share=0)
    with open_store(campaign.folder, writes=True) as store:
        store.add_offers([Offer(0, "class 2;class 40", "pick", 60), Offer(1, "(none)", "pick", 60)])
    client = enter(app_of(campaign))
    assert re.findall(r"Suggested</small> <kbd>(\d+)", client.get("/").text) == ["02", "40"]
    assert "Suggested: none apply" in client.get("/row?row=1").text


def test_an_abandoned_row_comes_back_and_the_disagreement_is_settled(start, monkeypatch):
    campaign, now = start(), time.time()
    app = app_of(campaign)
    ann, bob = enter(app), enter(app, "Bob")
    row, form = row_of(ann), hidden_fields(ann.get("/"))
    monkeypatch.setattr(time, "time", lambda: now + 700)
    assert answer(bob, "a", note="mine") == row
    ann.post("/answer", data=form | {"label": "b", "note": "hers"})
    assert campaign.export().loc[row, ["label", "label_note"]].tolist() == ["a", "mine"]
    assert campaign.answers().note.tolist() == ["mine", "hers"]
    assert "Ann said b" in ann.get("/rows/disagreements").text
    assert "Ann</bdi> said" in bob.get(f"/row?row={row}").text
    answer(ann, "b", row=row)
    assert "Ann said b" not in ann.get("/rows/disagreements").text
    assert (campaign.status().counts["b"], campaign.status().agreement.n_agreed) == (1, 0)


def test_the_second_person_does_not_see_the_first_answer(start):
    app = app_of(start(double_share=1))
    ann, bob = enter(app), enter(app, "Bob")
    row = answer(ann, "a")
    assert row_of(bob) == row
    assert "Ann" not in bob.get("/").text + bob.get(f"/row?row={row}").text
    assert 'class="badge"' not in bob.get(f"/rows?q={row + 1}").text
    assert 'class="row"' not in bob.get("/rows?label=a").text
    answer(bob, "b")
    assert 'class="badge">a' in bob.get(f"/rows?q={row + 1}").text


def test_search_finds_ids_and_ignores_accents_and_curly_quotes(start):
    texts = ["Le Café", "I can\u2019t log in", "in log", "cafeteria"]
    client = enter(app_of(start(pd.DataFrame({"id": ["T-7", "b", "c", "d"], "text": texts}))))
    for words, ids in [
        ("t-7", ["T-7"]),
        ("cafe", ["T-7", "d"]),
        ("can't", ["b"]),
        ("\u201clog in\u201d", ["b"]),
    ]:
        assert (
            re.findall("id <bdi>(.*?)<", client.get("/rows", query_string={"q": words}).text) == ids
        )


def test_rows_are_searched_filtered_and_paged(start):
    campaign = start()
    campaign.label(1, "a", name="Ann")
    campaign.label(2, "b", name="Bob")
    campaign.skip(3)
    client = enter(app_of(campaign))
    for query, n_rows in [
        ("", 50),
        ("page=2", 10),
        ("q=refund", 30),
        ("q=refund&state=open", 28),
        ("label=b", 1),
        ("person=Ann", 1),
        ("person=Ann&label=b", 0),
        ("state=skipped", 1),
        ("state=labelled", 2),
    ]:
        assert client.get(f"/rows?{query}").text.count('class="row"') == n_rows, query


def test_classes_change_and_a_merge_is_confirmed_first(start):
    campaign = start(pd.DataFrame({"text": ["=x", "y", "z"], "label": ["a", "b", ""]}))
    client = enter(app_of(campaign))
    change_classes(client, {"name-3": "d", "description-3": "the rest"})
    assert "the rest" in client.get("/").text
    page = change_classes(client, {"name-1": "B"})
    assert "This relabels 1 row," in page.text
    assert campaign.classes == ["a", "b", "d"]
    for _ in range(2):
        assert client.post(page.request.url).status_code == 303
    assert "has been merged into <bdi>b" in client.get(page.request.url).text
    table = pd.read_csv(io.BytesIO(client.get("/download/labels.csv").data))
    assert (table.text.tolist(), table.label.tolist()) == (["'=x", "y"], ["b", "b"])
    answer(client, "d")
    assert "Every row is labelled" in client.get("/").text


def change_classes(client, edits, page=None):
    shown = hidden_fields(page or client.get("/classes"))
    form = shown | {name.removeprefix("was-"): value for name, value in shown.items()}
    return client.post("/classes/change", data=form | edits, follow_redirects=True)


def test_no_description_is_lost(start):
    campaign = start()
    client = enter(app_of(campaign))
    older_tab = client.get("/classes")
    change_classes(client, {"description-1": "one", "description-2": "two"})
    change_classes(client, {"description-3": "three"}, older_tab)
    refusals = [
        change_classes(client, {"description-1": "mine"}, older_tab),
        client.post("/classes/add", data={"name": "A", "description": "mine"}),
        client.post("/classes/add", data={"name": " "}),
    ]
    assert [(page.status_code, "_classes" in page.text) for page in refusals] == [(400, False)] * 3
    assert [each.description for each in outline(campaign.folder).classes] == [
        "one",
        "two",
        "three",
    ]


def test_progress_and_notices_reach_the_page(start):
    app = app_of(start())
    assert "Loading the model" in enter(app).get("/activity").text
    process = app.extensions["site"].worker.process
    process.progress = "Encoding: 45%"
    process.notices = ["Much is <unknown>."]
    page = enter(app).get("/").text
    assert "Encoding: 45%" in page
    assert "Much is &lt;unknown&gt;." in page


@pytest.mark.parametrize(
    ("options", "label", "shown"),
    [
        ({"numeric": True}, 2.5, 'name="label" value="2.5"'),
        ({"multi_label": True}, ["b"], 'value="b" checked'),
    ],
)
def test_a_widget_starts_from_the_rows_label(start, options, label, shown):
    campaign = start(**options)
    campaign.label(1, label)
    client = enter(app_of(campaign))
    assert shown in client.get("/row?row=0").text
    assert shown not in client.get("/row?row=1").text


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_label_has_a_widget(start, kind):
    assert f"widget_{kind}.html" in app_of(start()).jinja_env.list_templates()


@pytest.mark.parametrize(
    "name", ["labels.csv", "labels.xlsx", "labels.jsonl", "labels.conll", "answers.xlsx"]
)
def test_downloaded_spans_are_those_of_an_export(start, tmp_path, name):
    campaign = start(pd.DataFrame({"text": ["=Ann saw Oslo", "Rain", "Open"]}), spans=True)
    campaign.label(1, [(1, 4, "a"), (9, 13, "b")])
    campaign.label(2, [])
    client, file = enter(app_of(campaign)), tmp_path / name
    if "answers" in name:
        campaign.answers(file)
    else:
        campaign.export(file, only_labelled=True)
    assert f"/download/{name}" in client.get("/classes").text
    downloaded = client.get(f"/download/{name}").data
    if file.suffix == ".xlsx":
        read = partial(pd.read_excel, engine="openpyxl")
        assert read(io.BytesIO(downloaded)).equals(read(file))
    else:
        assert downloaded == file.read_bytes()


@pytest.mark.parametrize("name", ["labels.csv", "labels.jsonl", "labels.conll"])
def test_a_download_has_the_labels_of_an_unfinished_document(start, tmp_path, name):
    campaign = start(pd.DataFrame({"text": ["Open", "Ann saw it rain. " * 30]}), spans=True)
    campaign.label("2#1", [(0, 3, "a")])
    (tmp_path / name).write_bytes(enter(app_of(campaign)).get(f"/download/{name}").data)
    again = Campaign.create(tmp_path / "again", tmp_path / name, spans=True)
    assert again.status().counts == {"a": 1}
    assert "Open" not in again.export().text.tolist()


def test_the_browser_gets_the_token_through_a_private_file(start, monkeypatch):
    opened = queue.Queue()
    monkeypatch.setattr(webbrowser, "open", opened.put)
    server = Server(start(), "127.0.0.1", 0, "cpu")
    server.open_in_browser()
    file = Path(url2pathname(opened.get(timeout=10).removeprefix("file://")))
    assert server.link in file.read_text()
    assert not (file.stat().st_mode | file.parent.stat().st_mode) & 0o77
    server.__exit__()
    assert not file.exists()


@pytest.mark.parametrize("url", ["example.org/label", "ftp://example.org", "http://a/?b", ""])
def test_a_public_url_must_be_a_plain_address(start, capsys, url):
    assert main(["serve", str(start().folder), "--public-url", url]) == 1
    assert "--public-url must be like" in capsys.readouterr().err


def test_a_port_in_use_and_an_open_host_are_explained(start, capsys, caplog):
    campaign = start()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(campaign.folder), "--port", str(taken.getsockname()[1])]) == 1
    assert "another --port" in capsys.readouterr().err
    Server(campaign, "0.0.0.0", 0, "cpu").__exit__()
    assert "no TLS" in caplog.text


@pytest.fixture
def without_a_process(monkeypatch):
    monkeypatch.setattr(Worker, "result", lambda self, key, job: job())


def test_the_label_screen_says_how_many_were_found_and_when_to_stop(start):
    campaign = start(pd.DataFrame({"text": ["one", "two", "three"]}), find="a")
    client = enter(app_of(campaign))
    answer(client, "a")
    assert "Keep reading: 1 of the 1 row read" in client.get("/").text
    answer(client, "b")
    answer(client, "", skip="")
    assert "the 1 row skipped" in client.get("/").text
    assert "Read the skipped rows again" in client.get("/progress").text
    client.post("/classes/skipped")
    answer(client, "b")
    assert "You can stop" in client.get("/").text


def test_progress_turns_skips_into_a_class(start):
    client = enter(app_of(campaign := start()))
    for id in range(1, 13):
        campaign.skip(id)
    assert "Label the 12 rows that were skipped" in client.get("/progress").text
    client.post("/classes/skipped", data={"label": "other"})
    assert campaign.status().counts["other"] == 12


def test_progress_leads_through_the_check_rows_and_back(start, monkeypatch):
    monkeypatch.setattr(checks, "ENOUGH", 3)
    labels = ["a", "b"] * 30 + [None] * 20
    campaign = start(pd.DataFrame({"text": [f"row {n}" for n in range(80)], "label": labels}))
    client = enter(app_of(campaign))
    assert 'href="/checks"' in client.get("/progress").text
    page = client.get("/checks")
    for _ in range(2):
        form = hidden_fields(page) | {"label": "a"}
        page = client.post("/answer", data=form, follow_redirects=True)
        assert page.request.path == "/checks"
    form = hidden_fields(page) | {"label": "a"}
    assert client.post("/answer", data=form, follow_redirects=True).request.path == "/progress"


def test_likely_wrong_lists_only_doubted_labels_and_a_class_links_to_rows(start, without_a_process):
    client = enter(app_of(campaign := start(model="sentence-transformers/all-MiniLM-L6-v2")))
    campaign.add(pd.DataFrame({"id": range(1, 41), "label": ["a", "b"] * 20}))
    assert "There are none" in client.get("/rows/doubted").text
    campaign.label(1, "b")
    assert re.findall(r'id="row-(\d+)"', client.get("/rows/doubted").text) == ["0"]
    assert "/rows/helpful?name=c" in client.get("/progress").text
    assert client.get("/rows/helpful?name=c").text.count('id="row-') == 20


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_every_address_of_ipv6_includes_those_of_ipv4():
    with _listen("::", 0) as listener:
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
