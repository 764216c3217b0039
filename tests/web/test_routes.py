"""The routes, without a browser. The model's process is never started."""

import io
import multiprocessing
import re
import socket
import time
from concurrent.futures import Future

import pandas as pd
import pytest

from modal_bemps.campaign.store import open_store
from modal_bemps.campaign.store.offers import Offer
from modal_bemps.cli.main import main
from modal_bemps.web.app import create_app
from modal_bemps.web.guard import Guard
from modal_bemps.web.server import Server
from modal_bemps.web.worker import Worker, _ProgressLine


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
    assert client.post("/answer", data={"row": row, "label": label, **form}).status_code == 303
    return row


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
    first, second = answer(client, "a"), answer(client, "b")
    answer(client, "b", row=second)
    for _ in range(2):
        client.post("/undo", data={"row": second})
    assert campaign.export().label.dropna().to_dict() == {first: "a"}


def test_undo_keeps_what_another_has_corrected(start):
    campaign = start()
    app = app_of(campaign)
    ann, bob = enter(app), enter(app, "Bob")
    row = answer(ann, "a")
    answer(bob, "b", row=row, review="")
    page = ann.post("/undo", data={"row": row}, follow_redirects=True)
    assert "answered meanwhile" in page.text
    assert campaign.export().label[row] == "b"


def test_a_result_that_nobody_waited_for_is_not_served_later(start, monkeypatch):
    jobs = []
    monkeypatch.setattr("modal_bemps.web.worker._PATIENCE", 0)
    monkeypatch.setattr(Worker, "_submit", lambda *_: jobs.append(Future()) or jobs[-1])
    client = enter(app_of(start()))
    for text in ("old", "new"):
        page = client.get("/download/predictions.csv").text
        jobs[-1].set_result(pd.DataFrame({"text": [text]}))
    assert "new" in client.get(re.search('url=(.*?)"', page)[1]).text


def test_suggestions_among_many_classes_come_with_their_keys(start):
    campaign = start(classes=[f"class {n}" for n in range(1, 41)], multi_label=True, check_share=0)
    with open_store(campaign.folder, writes=True) as store:
        store.add_offers([Offer(0, "class 2;class 40", "pick"), Offer(1, "(none)", "pick")])
    client = enter(app_of(campaign))
    assert re.findall(r'for="key-(\d+)"', client.get("/").text) == ["02", "40"]
    assert "Suggested: none apply" in client.get("/row?row=1").text


def test_an_abandoned_row_comes_back_and_the_disagreement_is_settled(start, monkeypatch):
    campaign, now = start(), time.time()
    app = app_of(campaign)
    ann, bob = enter(app), enter(app, "Bob")
    row = row_of(ann)
    monkeypatch.setattr(time, "time", lambda: now + 700)
    assert answer(bob, "a", note="mine") == row
    answer(ann, "b", row=row, note="hers")
    assert campaign.export().loc[row, ["label", "label_note"]].tolist() == ["a", "mine\nhers"]
    assert "Ann said b" in ann.get("/rows/disagreements").text
    assert "Ann</bdi> said" in bob.get(f"/row?row={row}").text
    answer(ann, "b", row=row, review="")
    assert "Ann said b" not in ann.get("/rows/disagreements").text
    assert (campaign.status().counts["b"], campaign.status().agreement.n_agreed) == (1, 0)


def test_the_second_person_does_not_see_the_first_answer(start):
    app = app_of(start(double_share=1))
    ann, bob = enter(app), enter(app, "Bob")
    row = answer(ann, "a")
    assert row_of(bob) == row
    assert "Ann" not in bob.get("/").text + bob.get(f"/row?row={row}").text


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
    client.post("/classes/change", data={"old": "c", "name": "d", "description": "the rest"})
    assert "the rest" in client.get("/").text
    merge = {"old": "a", "name": "B"}
    assert "Merge" in client.post("/classes/change", data=merge).text
    assert campaign.classes == ["a", "b", "d"]
    client.post("/classes/change", data=merge | {"confirmed": ""})
    table = pd.read_csv(io.BytesIO(client.get("/download/labels.csv").data))
    assert (table.text.tolist(), table.label.tolist()) == (["'=x", "y"], ["b", "b"])
    answer(client, "d")
    assert "Every row is labelled" in client.get("/").text


@pytest.mark.parametrize(
    ("bar", "shown"),
    [
        ("Encoding:  45%|██  | 9/20 [00:02]", "Encoding: 45%"),
        ("(…)4d41/model.bin:  46%|█ | 4M/9M [00:01, 4MB/s]", "Downloading the model: 46%"),
        ("Reconstruction complete: 100%|██|", "Loading the model"),
    ],
)
def test_a_progress_bar_reaches_the_page(start, bar, shown):
    app = app_of(start())
    assert "Loading the model" in enter(app).get("/activity").text
    _ProgressLine(app.extensions["site"].worker._line).write(f"\r{bar}")
    assert shown in enter(app).get("/").text


def test_a_port_in_use_and_an_open_host_are_explained(start, capsys, caplog):
    campaign = start()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(campaign.folder), "--port", str(taken.getsockname()[1])]) == 1
    assert "another --port" in capsys.readouterr().err
    Server(campaign, "0.0.0.0", 0, "cpu").__exit__()
    assert "no TLS" in caplog.text


def test_stopping_leaves_the_programs_other_processes_running(start):
    other = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(60,))
    other.start()
    try:
        Worker(start().folder, "cpu").stop()
        other.join(0.2)
        assert other.is_alive()
    finally:
        other.kill()
