"""The three guarantees and weak labels on the page, in a real browser."""

import io

import pandas as pd
from playwright.sync_api import expect

WORDS = {"a": "refund", "b": "login"}
TABLE = pd.DataFrame(
    [(f"{WORDS[name]} {n}", f"<i>{n % 2}", name) for n in range(150) for name in WORDS],
    columns=["text", "shop", "llm"],
)
PATIENT = {"timeout": 120_000}


def test_a_file_is_labelled_to_its_target(start, serve, visit):
    campaign = start(TABLE, classes=list(WORDS), weak_label_columns=["llm"])
    campaign.add(pd.DataFrame({"id": range(1, 61), "label": TABLE.llm[:60]}))
    page = visit(serve(campaign))
    page.get_by_role("link", name="Progress").click()
    page.get_by_label("Percent right").first.fill("80")
    page.get_by_role("button", name="Set this target").click()
    expect(page.locator(".advice")).to_contain_text("80%")
    while not campaign.status().guarantee.is_auditing:
        page.wait_for_timeout(500)

    page.get_by_role("link", name="Label", exact=True).click()
    while page.locator("article").count():
        expect(page.locator("#guarantee")).to_contain_text("80%")
        text = page.locator("article .text").inner_text()
        assert "llm" not in page.locator("article").inner_text()
        page.keyboard.press("1" if text.startswith("refund") else "2")
        expect(page.get_by_text(text, exact=True).and_(page.locator("article *"))).to_have_count(0)
    expect(page.locator("main")).to_contain_text("Done. With 95% confidence, at least 80%")
    assert campaign.status().n_labelled < 110
    with page.expect_download(**PATIENT) as download:
        page.get_by_role("link", name="Download every row").click()
    assert pd.read_csv(download.value.path()).final_label.tolist() == TABLE.llm.tolist()


def test_shares_and_a_threshold(start, serve, visit):
    campaign = start(TABLE, classes=list(WORDS), weak_label_columns=["llm"])
    batch = campaign.next(checks=60)
    campaign.add(batch.assign(label=TABLE.llm[batch.id.astype(int) - 1].tolist()))
    page = visit(serve(campaign))
    page.get_by_role("link", name="Progress").click()
    expect(page.locator(".weak-labels")).to_contain_text("llm")
    page.get_by_label("The column to group by").select_option("shop")
    page.get_by_role("button", name="Estimate").click()
    expect(page.locator(".shares")).to_contain_text("<i>1", **PATIENT)
    page.get_by_role("link", name="more check rows").click()
    expect(page.locator("main")).to_contain_text("chosen at random")

    page.get_by_role("link", name="Progress").click()
    page.get_by_label("Percent right").last.fill("90")
    page.get_by_role("button", name="Find out").click()
    expect(page.locator("main")).to_contain_text("are accepted", **PATIENT)
    upload = {"name": "new.csv", "mimeType": "text/csv", "buffer": TABLE.to_csv().encode()}
    page.get_by_label("A table to predict").set_input_files(upload)
    with page.expect_download(**PATIENT) as download:
        page.get_by_role("button", name="Predict this file").click()
    table = pd.read_csv(io.BytesIO(download.value.path().read_bytes()))
    assert table.is_accepted.mean() > 0.4
    assert table.query("is_accepted").eval("prediction == llm").all()
