"""The pages in Chromium, against a real server."""

import time
from urllib.parse import urlsplit

import pandas as pd
from PIL import Image
from playwright.sync_api import expect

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
    campaign = start()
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
    page.click("nav >> text=Rows")
    page.click("text=Likely wrong")
    page.locator("a.row").first.click()
    doubted = shown(page)
    page.keyboard.press("3")
    page.wait_for_url(lambda url: urlsplit(url).path == "/rows/doubted")
    assert campaign.export().label[doubted] == "c"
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
    assert page.inner_text("article .text").startswith(MARKUP)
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
    page.click("summary")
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
