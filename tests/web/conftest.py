"""A real server on a small campaign, and a real browser."""

import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from playwright.sync_api import Error, sync_playwright

from modal_bemps import Campaign

SERVE = "import sys; from modal_bemps.cli.main import main; sys.exit(main())"


@pytest.fixture
def start(tmp_path, tiny_model):
    def start(table=None, **options):
        texts = [f"{word} {n}" for n in range(30) for word in ("refund", "login")]
        table = pd.DataFrame({"text": texts, "channel": "mail"}) if table is None else table
        defaults = {
            "model": tiny_model(),
            "classes": None if "numeric" in options else ["a", "b", "c"],
        }
        return Campaign.create(tmp_path / "c", table, **defaults | options)

    return start


@pytest.fixture
def serve():
    servers = []

    def serve(campaign, port=0, *options):
        command = [
            sys.executable,
            "-c",
            SERVE,
            "serve",
            campaign.folder,
            "--no-browser",
            "--port",
            str(port),
            *options,
        ]
        environment = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
        servers.append(
            server := subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        )
        server.link = next(
            found[0] for line in server.stdout if (found := re.search("http:.*", line))
        )
        return server

    yield serve
    for server in servers:
        server.kill()
        server.communicate()


@pytest.fixture(scope="module")
def browser():
    installed = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    with sync_playwright() as playwright:
        try:
            chromium = playwright.chromium.launch(
                executable_path=installed, args=["--disable-background-networking"]
            )
        except Error:
            if os.environ.get("REQUIRE_BROWSER"):
                raise
            pytest.skip(
                "No browser was found. Install Chromium, or run: playwright install chromium"
            )
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    contexts, errors = [], []

    def visit(server, name="Ann", **options):
        contexts.append(context := browser.new_context(**options))
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.goto(server.link)
        page.fill("#name", name)
        page.keyboard.press("Enter")
        page.wait_for_selector("article")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert errors == []
