"""Marking spans in Chromium, against a real server. No model is fitted in the background."""

import json
import threading

import pandas as pd
import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from modal_bemps.campaign import browsing
from modal_bemps.campaign.session import Session
from modal_bemps.campaign.store import Offer, open_store
from modal_bemps.web.server import Guard, create_app
from modal_bemps.web.worker import Worker

TEXT = "Ann Lee flew from New York to Oslo Bergen today"
MARKUP = '</script><img/src=x/onerror="document.title=1">{{7*7}}'
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def begin(start, visit):
    """Return a campaign and its page. The rows come in order, each with its suggestion."""
    servers = []

    def begin(*texts, classes=("person", "place"), suggested=None, reason="pick", **options):
        table = pd.DataFrame({"text": [*texts, "One more row"]})
        campaign = start(table, spans=True, classes=list(classes), check_share=0)
        guesses = [suggested and json.dumps(spans(text, suggested)) for text in texts] + [None]
        with open_store(campaign.folder, writes=True) as store:
            store.add_offers([Offer(n, guess, reason, 60) for n, guess in enumerate(guesses)])
        guard = Guard("secret", 80, "127.0.0.1", takes_any_address=False)
        app = create_app(campaign, Worker(campaign.folder, "cpu"), guard)
        servers.append(server := make_server("127.0.0.1", 0, app, threaded=True))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.link = f"http://127.0.0.1:{server.port}/?token=secret"
        page = visit(server, **options)
        page.wait_for_selector("#words .word")
        return campaign, page

    yield begin
    for server in servers:
        server.shutdown()
        server.server_close()


def spans(text, classes):
    return [
        (text.index(part), text.index(part) + len(part), name) for part, name in classes.items()
    ]


def stored(campaign, position=0):
    """Return a row's spans, or None if it has no label."""
    with open_store(campaign.folder) as store:
        label = store.state(position).label
    return label and browsing.outline(campaign.folder).settings.label_kind.value(label)


def word(page, text):
    return page.locator("#words .word").get_by_text(text, exact=True)


def keys(page, pressed):
    for key in pressed.split():
        page.keyboard.press(key)


def leave(page, pressed="Enter"):
    """Press the keys, and wait for the next page."""
    page.evaluate("document.querySelector('main').id = 'old'")
    keys(page, pressed)
    page.wait_for_selector("main:not(#old)")


def expect_selected(page, *words):
    expect(page.locator("#words .word.selected")).to_have_text(list(words))


def open_row(page, position=0):
    page.goto(f"{page.evaluate('location.origin')}/row?row={position}")


def test_the_mouse_marks_changes_and_removes_spans(begin):
    campaign, page = begin(TEXT)
    keys(page, "1")
    expect(page.locator("#said")).to_contain_text("Select the words first")
    word(page, "Lee").drag_to(word(page, "Ann"))
    page.click(".choice[value=place]")
    word(page, "New").click()
    word(page, "York").click(modifiers=["Shift"])
    keys(page, "2")
    for name in ("Oslo", "Bergen", "today"):
        word(page, name).dblclick()
        keys(page, "2")
    keys(page, "Delete")
    page.locator(".tag").first.click()
    keys(page, "1")
    word(page, "from").drag_to(word(page, "New"))
    keys(page, "1")
    expect(page.locator("#said")).to_contain_text("overlaps New York (place)")
    keys(page, "-")
    expect(page.locator("#said")).to_contain_text("Some words are marked")
    leave(page)
    places = dict.fromkeys(["New York", "Oslo", "Bergen"], "place")
    assert stored(campaign) == spans(TEXT, {"Ann Lee": "person"} | places)
    expect(page.locator(".saved")).to_contain_text("Ann Lee (person), New York (place)")


def test_offsets_count_the_characters_as_they_were_given(begin):
    text = "𝒜𝒷 👩‍👩‍👧 🇳🇴 e\u0301te\u0301\r\n\r\n𠮷 &amp;\tOslo\r\nBergen \r Ann"
    campaign, page = begin(text)
    word(page, "Oslo").drag_to(word(page, "Bergen"))
    keys(page, "2 End 1 Home 1")
    leave(page)
    assert stored(campaign) == spans(
        text, {"𝒜𝒷": "person", "Oslo\r\nBergen": "place", "Ann": "person"}
    )


def test_arrows_point_the_right_way_in_text_of_both_directions(begin):
    text = "דנה כהן טסה אל New York אתמול\nזהו\nThen سارة أحمد left"
    campaign, page = begin(text)
    keys(page, "ArrowLeft Shift+ArrowLeft 1")
    for name in ("טסה", "אל", "York", "New"):
        keys(page, "ArrowLeft")
        expect_selected(page, name)
    keys(page, "Shift+ArrowRight 2 ArrowLeft")
    expect_selected(page, "אתמול")
    for key, name in [("Left", "זהו"), ("Left", "Then"), ("Right", "أحمد"), ("Right", "سارة")]:
        keys(page, f"Arrow{key}")
        expect_selected(page, name)
    keys(page, "Shift+ArrowLeft 1 ArrowUp")
    expect_selected(page, "זהו")
    leave(page)
    marked = {"דנה כהן": "person", "New York": "place", "سارة أحمد": "person"}
    assert stored(campaign) == spans(text, marked)


def test_suggestions_count_only_once_they_are_accepted(begin):
    suggested = {"Ann Lee": "person", "New York to": "place", "Oslo": "place"}
    texts = [f"{TEXT} {n}" for n in range(3)]
    campaign, page = begin(*texts, suggested=suggested)
    expect(page.locator("mark.suggestion").first).to_have_css("border-top-style", "dashed")
    keys(page, "Enter")
    expect(page.locator("#said")).to_contain_text("only once you accept them")
    keys(page, "ArrowRight Space ArrowRight ArrowRight ArrowRight Shift+ArrowLeft 2")
    expect(page.locator("#save")).to_contain_text("Save 2, without 1 suggested")
    leave(page)
    leave(page, "End ArrowLeft ArrowLeft ArrowLeft Backspace + Control+z Control+z + Enter")
    leave(page, "-")
    keys(page, "Enter")
    expect(page.locator("#said")).to_contain_text("Nothing is marked")
    leave(page, "s")
    assert [stored(campaign, n) for n in range(4)] == [
        spans(TEXT, {"Ann Lee": "person", "New York": "place"}),
        spans(TEXT, suggested),
        [],
        None,
    ]


def test_a_passage_says_where_it_stands(begin):
    _, page = begin("\n\n".join([f"{TEXT}. " * 6] * 3))
    expect(page.locator("dl")).to_contain_text("Passage 1 of 3")


def test_a_check_row_has_no_suggestion(begin):
    _, page = begin(TEXT, suggested={"Oslo": "place"}, reason="check")
    assert json.loads(page.text_content("#passage"))["suggestions"] == []
    expect(page.locator("#accept-all")).to_be_hidden()


def test_marks_outlast_a_new_class_an_undo_and_a_refusal(begin):
    campaign, page = begin("Oslo is cold", TEXT)
    leave(page, "Home 2 Enter")
    keys(page, "Home Shift+ArrowRight 1 End")
    page.click("#new-class summary")
    leave(page, "d a y Enter")
    keys(page, "3")
    leave(page, "u Enter")
    expect(page.locator(".notice")).to_contain_text("Undid your answer, Oslo (place)")
    leave(page, "Home 1 Enter")
    campaign.update(remove_classes=["day"])
    keys(page, "Enter")
    expect(page.locator("#problem")).to_contain_text("day")
    leave(page, "Delete Enter")
    assert stored(campaign, 0) == [(0, 4, "person")]
    assert stored(campaign, 1) == [(0, 7, "person")]


def test_marks_follow_a_rename_and_a_merge_made_meanwhile(begin):
    campaign, page = begin("Ann saw Oslo", classes=["person", "place", "town"])
    keys(page, "Home 1 End 3")
    campaign.update(rename_classes={"person": "name", "town": "place"})
    leave(page)
    assert stored(campaign) == [(0, 3, "name"), (8, 12, "place")]


def test_spans_that_cut_through_words_outlast_an_edit(begin):
    text = "Ann saw Oslofjord and Bergensk fish"
    campaign, page = begin(text)
    given = spans(text, {"Oslo": "place", "Bergen": "place", " fi": "place"})
    Session(campaign.folder, "Ann").answer(1, json.dumps(given))
    open_row(page)
    expect(page.locator("mark .word")).to_have_text(["Oslo", "Bergen", "fi"])
    word(page, "Bergen").click()
    keys(page, "Delete")
    expect_selected(page, "Bergensk")
    word(page, "Oslo").click()
    leave(page, "1 Home 1 Enter")
    assert stored(campaign) == spans(text, {"Ann": "person", "Oslo": "person", " fi": "place"})


def test_a_disagreement_is_read_and_decided(begin):
    campaign, page = begin(TEXT)
    Session(campaign.folder, "Bob").answer(1, json.dumps(spans(TEXT, {"Oslo": "place"})))
    leave(page, "Home 1 Enter")
    for path in ("/progress", "/classes", "/rows?label=place", "/rows/disagreements"):
        page.goto(f"{page.evaluate('location.origin')}{path}")
        assert "[[" not in page.inner_text("main")
        expect(page.locator("form[action*=shares], form[action*=threshold]")).to_have_count(0)
    expect(page.locator(".about")).to_contain_text("Oslo (place)")
    expect(page.locator(".about")).to_contain_text("Ann said Ann (person)")
    page.click("a.row")
    expect(page.locator(".version mark")).to_have_text(["Osloplace", "Annperson"])
    page.get_by_label("Use these marks, by Ann").click()
    leave(page, "Home Delete Shift+ArrowRight 1 Enter")
    assert stored(campaign) == spans(TEXT, {"Ann Lee": "person"})
    expect(page.locator(".rows")).to_have_text("There are none.")


def test_a_class_is_found_by_name_and_its_letter_marks_the_right_words(begin):
    campaign, page = begin(TEXT, classes=[f"kind {n}" for n in range(12)] + ["airport"])
    keys(page, "Home a ArrowRight")
    page.keyboard.type("airp\n")
    leave(page, "End b Enter")
    assert stored(campaign) == spans(TEXT, {"Ann": "kind 9", "Lee": "airport", "today": "kind 10"})


def test_touch_with_many_classes_and_markup(begin):
    text = f"{TEXT} {MARKUP} {'and so on ' * 25}"
    classes = [MARKUP, *(f"the class with the very long name {n}" for n in range(39))]
    campaign, page = begin(text, classes=classes, **PHONE)
    for name in ("flew", "flew", "York", "New"):
        word(page, name).tap()
    page.locator(".choice").first.tap()
    word(page, "Oslo").tap()
    expect(page.locator(".choice").first).to_be_in_viewport()
    page.locator(".choice").last.tap()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.evaluate("scrollTo(0, 0)")
    box = page.locator("#words").bounding_box()
    touch = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 5, "touchEnd"]):
        points = [] if kind == "touchEnd" else [{"x": 150, "y": box["y"] + 150 - 20 * step}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(page.locator("html")).not_to_have_js_property("scrollTop", 0)
    expect_selected(page, "Oslo")

    page.tap("#save")
    expect(page.locator(".saved")).to_contain_text(f"New York ({MARKUP})")
    assert stored(campaign) == spans(text, {"New York": MARKUP, "Oslo": classes[-1]})
    open_row(page)
    expect(page.locator("main img")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_after_a_new_class_labelled_rows_come_again_with_their_spans(begin):
    campaign, page = begin(TEXT, "It rained")
    campaign.label(1, [(0, 7, "person")], name="Ann")
    campaign.update(add_classes=["date"])
    page.reload()
    expect(page.locator("#earlier")).to_contain_text("date came after the labels of 1 row")
    page.get_by_text("Go through them").click()
    page.wait_for_url("**/earlier")
    leave(page, "End 3 Enter")
    assert stored(campaign) == spans(TEXT, {"Ann Lee": "person", "today": "date"})
    expect(page.locator("#earlier")).to_have_count(0)

    campaign.update(add_classes=["firm"])
    page.reload()
    page.get_by_text("Their labels are complete").click()
    expect(page.locator("#earlier")).to_have_count(0)
    assert campaign.status().earlier_labels is None
