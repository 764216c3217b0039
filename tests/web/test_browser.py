"""The pages in Chromium, against a real server."""

import os
import shutil
import socket
import subprocess
import time
from urllib.parse import urlsplit

import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

from modal_bemps.campaign.store import open_store

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>{{7*7}}'


def shown(page):
    return int(page.get_attribute("article", "data-row"))


def press(page, *keys):
    """Press the keys, and return the row that they answered."""
    row = shown(page)
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator(f"article[data-row='{row}']")).to_have_count(0)
    return row


def test_a_job_by_keyboard_with_the_model_behind_it(start, serve, visit, capfd):
    campaign = start(model="sentence-transformers/all-MiniLM-L6-v2")
    page = visit(server := serve(campaign))
    assert "token" not in page.url
    expect(page.locator("dl")).to_contain_text("mail")
    first, skipped = press(page, "1"), press(page, "s")
    press(page, "u")
    assert shown(page) == skipped
    press(page, ".", *"odd", "Enter", "2")
    table = campaign.export()
    assert table.loc[[first, skipped], "label"].tolist() == ["a", "b"]
    assert table.loc[skipped, ["labelled_by", "label_note"]].tolist() == ["Ann", "odd"]

    for _ in range(12):
        press(page, "1" if "refund" in page.inner_text(".text") else "2")
    deadline = time.monotonic() + 120
    while 14 not in campaign.status().curve:  # The model has learned from the last label.
        assert time.monotonic() < deadline
        time.sleep(0.2)
    press(page, "s")  # The row on the screen came with an earlier model's suggestion.
    while not page.locator(".suggested").count():
        press(page, "s")
    assert page.inner_text(".suggested .name") == (
        "a" if "refund" in page.inner_text(".text") else "b"
    )
    assert campaign.status().n_labelled == 14

    page.click("text=Progress")
    expect(page.locator("main")).to_contain_text("95% interval")
    campaign.add(pd.DataFrame({"id": range(1, 41), "label": ["a", "b"] * 20}))
    campaign.label(1, "b")
    page.click("nav >> text=Rows")
    page.click("text=Likely wrong")
    page.locator("a.row").first.click(timeout=60_000)
    doubted = shown(page)
    page.keyboard.press("3")
    page.wait_for_url(lambda url: urlsplit(url).path == "/rows/doubted")
    assert campaign.export().label[doubted] == "c"
    page.click("text=All rows")
    page.locator("text=More like this").first.click()
    expect(page.locator("main")).to_contain_text("Open rows like", timeout=60_000)
    page.click("text=Classes and export")
    with page.expect_download(timeout=60_000) as download:
        page.click("a[href='/download/predictions.csv']")
    assert pd.read_csv(download.value.path()).prediction.count() == 60
    capfd.readouterr()
    server.terminate()
    server.stdout.read()  # The pipe ends when its last process does.
    assert (server.wait(), capfd.readouterr().err) == (0, "")


def test_no_label_is_lost_or_repeated(start, serve, visit):
    campaign = start()
    server = serve(campaign)
    page = visit(server)
    page.dblclick("button[value=a]", delay=100)
    expect(page.locator("#count")).to_contain_text("1 of 60")
    row, tab = shown(page), page.context.new_page()
    page.reload()
    page.click("text=Progress")
    page.wait_for_url("**/progress")
    page.go_back()
    page.wait_for_selector("article")
    tab.goto(page.url)
    assert shown(page) == shown(tab) == row
    assert shown(visit(server, "Bob")) != row
    press(page, "2")
    tab.keyboard.press("3")
    expect(tab.locator(".notice")).to_contain_text("answered meanwhile")
    assert campaign.status().counts == {"a": 1, "b": 1, "c": 0}

    row = shown(page)
    server.kill()
    server.wait()
    page.keyboard.press("3")
    expect(page.locator("#problem")).to_contain_text("Not saved")
    assert shown(page) == row
    page.goto(serve(campaign, urlsplit(server.link).port).link)
    assert press(page, "3") == row
    assert campaign.status().counts == {"a": 1, "b": 1, "c": 1}


def test_a_page_takes_keys_as_soon_as_it_shows(start, serve, visit):
    campaign = start()
    page = visit(serve(campaign))

    def send_late(route):
        page.wait_for_timeout(1000)
        route.continue_()

    page.route("**/pages.js", send_late)
    page.reload(wait_until="commit")
    row = press(page, "2")
    assert campaign.export().label[row] == "b"


def test_many_classes_and_markup_on_a_phone(start, serve, visit):
    classes = {f"class {n} of many": f"about {n}" for n in range(76)} | {MARKUP: MARKUP}
    campaign = start(
        pd.DataFrame({"text": [f"{MARKUP} مرحبا {n}" for n in range(9)], MARKUP: MARKUP}),
        classes=classes,
    )
    page = visit(serve(campaign), MARKUP[:60], viewport={"width": 360, "height": 700})
    assert page.inner_text("article > .text").startswith(MARKUP)
    rows = [press(page, "7", "7"), press(page, "/", *"many 41", "Enter"), press(page, "0", "2")]
    assert campaign.export().label[rows].tolist() == [MARKUP, "class 41 of many", "class 1 of many"]
    for key in ("/", *"zz", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#search")).to_be_focused()
    for path in ("/", "/progress", "/rows", "/classes"):
        page.click(f"header nav a[href='{path}']")
        expect(page.locator("main img, main script")).to_have_count(0)
        assert page.title() != "1"
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_several_labels_and_a_new_class(start, serve, visit):
    campaign = start(multi_label=True, classes=list("abcdefghij"))
    page = visit(serve(campaign))
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("Give a label first")
    page.keyboard.type("1232")
    expect(page.locator("#ticked")).to_have_text("a, c")
    rows = [press(page, "Enter"), press(page, "-")]
    page.click("#new-class summary")
    page.fill("details [name=name]", "new")
    second_click = "b => b.dispatchEvent(new MouseEvent('click', {detail: 2, cancelable: true}))"
    assert not page.locator("details button").evaluate(second_click)
    page.keyboard.press("Enter")
    page.wait_for_selector("input[value=new]")
    rows.append(press(page, "b", "Enter"))
    assert campaign.export().label[rows].tolist() == ["a;c", "(none)", "new"]


def test_numbers_for_images(start, serve, visit, tmp_path, tiny_image_model):
    (tmp_path / "pictures").mkdir()
    for n in range(4):
        Image.new("RGB", (30, 20), (60 * n, 0, 0)).save(tmp_path / f"pictures/{n} #?.tif")
    campaign = start(tmp_path / "pictures", numeric=True, model=tiny_image_model())
    page = visit(serve(campaign))
    expect(page.locator("article img")).to_have_js_property("naturalWidth", 30, timeout=60_000)
    rows = [press(page, *"-1,5", "Enter"), press(page, "s"), press(page, "7", "Enter")]
    assert campaign.export().label[rows].fillna(0).tolist() == [-1.5, 0, 7]


INTENTS = ["shipping", "change_pin", "pin_blocked", "top_up_failed", "stolen_card"]
INTENTS += [f"class {n}" for n in range(72)]


@pytest.mark.parametrize(
    ("options", "typed"),
    [
        ({"numeric": True}, ["four", "3 stars", "seven", "under 5"]),
        ({}, ["refunds", "up 2", "u2 tickets", "#1231"]),
        ({"classes": INTENTS[:30]}, ["top up", "a card", "stolen"]),
        ({"classes": INTENTS}, ["top up", "unknown", "stolen"]),
    ],
)
def test_typing_a_word_gives_and_destroys_no_label(start, serve, visit, options, typed):
    campaign = start(**options)
    page = visit(serve(campaign))
    press(page, *{0: ["1", "Enter"], 77: ["0", "1"]}.get(len(campaign.classes), ["1"]))
    for text in typed:
        page.reload()
        page.keyboard.type(text, delay=60)
        page.wait_for_timeout(800)
        assert len(campaign.answers(history=True)) == 1
        for field in page.locator("#search, #number").all():
            expect(field).to_have_value(text)


def test_the_marked_match_is_the_one_that_is_saved(start, serve, visit):
    campaign = start(classes=INTENTS)
    page = visit(serve(campaign))
    page.keyboard.type("/pin")
    names = page.locator(".choice:visible .name")
    expect(names).to_have_text(["pin_blocked", "change_pin", "shipping"])
    expect(page.locator(".best .name")).to_have_text("pin_blocked")
    rows = [press(page, "Enter"), press(page, *"pin", "ArrowDown", "Enter")]
    page.keyboard.press("4")
    page.wait_for_timeout(2000)
    expect(page.locator("#typed")).to_contain_text("Typed 4")
    rows.append(press(page, "Escape", "0", "5"))
    assert campaign.export().label[rows].tolist() == ["pin_blocked", "change_pin", "stolen_card"]


def test_undo_and_a_new_class_keep_what_was_entered(start, serve, visit):
    campaign = start(multi_label=True)
    page = visit(serve(campaign), viewport={"width": 360, "height": 400})
    first = press(page, "1", ".", *"old", "Enter")
    for part in (".saved", "text=Undo"):
        expect(page.locator(part)).to_be_in_viewport()
    page.keyboard.type("2.new")
    page.click("#new-class summary")
    page.keyboard.type("refunds\n")
    page.wait_for_selector("input[value=refunds]")
    second = press(page, "u")
    expect(page.locator(".notice")).to_contain_text("Undid your answer, a")
    assert [press(page, "3", "Enter"), press(page, "Enter")] == [first, second]
    saved = campaign.export().loc[[first, second], ["label", "label_note"]]
    assert saved.to_numpy().tolist() == [["a;c", "old"], ["b", "new"]]


def test_descriptions_are_saved_together_and_back_after_a_merge_tells_the_truth(
    start, serve, visit
):
    campaign = start()
    page = visit(serve(campaign))
    page.click("text=Classes and export")
    for name in "bc":
        page.get_by_label(f"The description of {name}").fill(f"about {name}")
    page.get_by_label("The name of a").fill("b")
    page.locator("text=Save").last.click()
    page.click("button:has-text('Merge')")
    expect(page.get_by_label("The description of c")).to_have_value("about c")
    page.go_back()
    expect(page.locator("h1")).to_have_text("a has been merged into b")


def test_a_list_keeps_its_place_and_long_cells_expand(start, serve, visit):
    table = pd.DataFrame(
        {"text": [f"{n} {'word ' * 5000}end" for n in range(45)], "more": "x " * 200 + "tail"}
    )
    page = visit(serve(start(table)))
    page.click("nav >> text=Rows")
    page.click("#row-40 a.row")
    for part, hidden in [(".expand", ".rest"), ("dd summary", "dd .text")]:
        expect(page.locator(hidden)).to_be_hidden()
        page.click(part)
        expect(page.locator(hidden)).to_be_visible()
    page.keyboard.press("2")
    expect(page.locator("#row-40 .badge")).to_be_in_viewport()


def test_the_server_notices_other_commands_and_shows_the_models_notices(
    start, serve, visit, minilm
):
    campaign = start(pd.DataFrame({"text": ["สวัสดีครับ"]}), model=minilm)
    page = visit(serve(campaign))
    press(page, "1")
    expect(page.locator("h1")).to_have_text("Every row is labelled or skipped")
    campaign.append(pd.DataFrame({"text": [f"ขอบคุณมาก{'ก' * n}" for n in range(30)]}))
    page.wait_for_selector("article")
    campaign.add(pd.DataFrame({"id": range(2, 14), "label": "b"}), name="Bob")
    expect(page.locator("footer")).to_contain_text("use a multilingual model", timeout=120_000)
    deadline = time.monotonic() + 120
    while 13 not in [each.n_labels for each in rounds_of(campaign)]:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def rounds_of(campaign):
    with open_store(campaign.folder) as store:
        return store.round_headers()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def nginx(tmp_path):
    program, started = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin"), []
    if not program and not os.environ.get("REQUIRE_BROWSER"):
        pytest.skip("nginx is not installed.")

    def nginx(port, location):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        folders = "".join(f"{kind}_temp_path {tmp_path}/{kind};" for kind in kinds)
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ {folders}"
            f"access_log off; server {{ listen 127.0.0.1:{port}; {location} }} }}"
        )
        started.append(subprocess.Popen([program, "-e", "stderr", "-c", tmp_path / "nginx.conf"]))
        while not (tmp_path / "pid").exists():
            assert started[-1].poll() is None
            time.sleep(0.05)

    yield nginx
    for process in started:
        process.terminate()
        process.wait()


@pytest.mark.parametrize(
    "target", ["/;", "; proxy_set_header Host $host;"], ids=["strips", "keeps"]
)
def test_behind_a_reverse_proxy_under_a_prefix(start, serve, visit, nginx, target):
    campaign, front, back = start(), free_port(), free_port()
    nginx(front, f"location /user/ann/ {{ proxy_pass http://127.0.0.1:{back}{target} }}")
    public = f"http://127.0.0.1:{front}/user/ann/"
    page, seen = visit(serve(campaign, back, "--public-url", public)), []
    page.on("response", lambda response: seen.append((response.url, response.status)))
    first, second = press(page, "1"), press(page, "2")
    press(page, "u")
    for name in ("Progress", "Rows", "Classes and export"):
        page.click(f"header nav >> text={name}")
        expect(page.locator("header [aria-current]")).to_have_text(name)
        addresses = "all => all.map(each => each.href ?? each.src ?? each.action)"
        links = page.eval_on_selector_all("body a, form, script", addresses)
        assert all(link.startswith(public) for link in links)
    with page.expect_download() as download:
        page.click("a[href$='labels.csv']")
    assert pd.read_csv(download.value.path()).id.tolist() == [first + 1] != [second + 1]
    assert all(url.startswith(public) and status < 400 for url, status in seen)
    assert {cookie["path"] for cookie in page.context.cookies()} == {"/user/ann/"}
