"""The waits of somebody who labels a campaign of 20,000 rows that has 500 labels.

    python benchmarks/labelling.py DATA/sst5/train.csv.gz

The baseline is a fine-tuning campaign. Its model has DistilBERT's top layer and no others, since
only the first pass over the pool depends on them. All features are cached before the timing.
"""

import argparse
import http.cookiejar
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import numpy as np
import pandas as pd
from campaign import COMMAND
from measure import median_seconds, print_machine, report, timed
from synthetic import write_model
from transformers import AutoTokenizer

from modal_bemps import Campaign, TextCommittee
from modal_bemps.campaign.store import open_store

ROWS, LABELS, PEOPLE, EACH, THINKING = 20_000, 500, 5, 60, (0.3, 1.2)


def start(folder: Path, table: pd.DataFrame, **options: object) -> Campaign:
    known = table.assign(label=table.label.where(table.index < LABELS))
    return Campaign.create(folder, known, **options)


def wait_between_batches(campaign: Campaign, table: pd.DataFrame, n_batches: int) -> float:
    waits = []
    for _ in range(1 + n_batches):
        waits.append(timed(lambda: (campaign.status(), campaign.next())))
        batch = campaign.pending()
        campaign.add(batch.assign(label=table.label.to_numpy()[batch.id.astype(int) - 1]))
    return statistics.median(waits[1:])


def label_in_browser(link: str, table: pd.DataFrame, person: int) -> list[tuple[float, bool]]:
    """Return each answer's seconds until the next row's page, and whether that has a suggestion."""
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor(http.cookiejar.CookieJar()))
    site, rng, results = link.split("?")[0], np.random.default_rng(person), []
    browser.open(link)
    page = browser.open(f"{site}name", f"name=person{person}".encode()).read().decode()
    for _ in range(EACH):
        time.sleep(rng.uniform(*THINKING))
        row, began = int(re.search(r'data-row="(\d+)"', page)[1]), time.perf_counter()
        form = urlencode({"row": row, "label": table.label[row]}).encode()
        page = browser.open(f"{site}answer", form).read().decode()
        results.append((time.perf_counter() - began, "suggested" in page))
    return results


def as_a_team(campaign: Campaign, table: pd.DataFrame) -> None:
    command = [*COMMAND, "serve", campaign.folder, "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = next(found[0] for line in server.stdout if (found := re.search("http:.*", line)))
            while not campaign.status().n_pending:  # The first round.
                time.sleep(0.5)
            with ThreadPoolExecutor(PEOPLE) as people:
                work = people.map(partial(label_in_browser, link, table), range(PEOPLE))
                seconds, suggested = np.concatenate(list(work)).T
        finally:
            server.terminate()
    median, high = 1000 * np.quantile(seconds, [0.5, 0.95])
    report(
        f"{len(seconds)} labels by {PEOPLE} people", f"median {median:.0f} ms, 95% {high:.0f} ms"
    )
    report("    rows with a suggestion", f"{suggested.mean():.0%}")


def status_as_the_log_grows(folder: Path, table: pd.DataFrame) -> None:
    """Correct every label fifty times, by editing one sheet."""
    campaign, sheet = Campaign.create(folder / "growing", table), folder / "sheet.csv"
    before = median_seconds(campaign.status)
    for turn in range(50):
        labels = {"id": table.index + 1, "label": campaign.classes[turn % 2]}
        pd.DataFrame(labels).to_csv(sheet, index=False)
        campaign.add(sheet)
    after = median_seconds(campaign.status)
    n_entries = len(campaign.answers(history=True))
    report(f"Status with {n_entries:,} entries", f"{after / before:.1f} of {1000 * before:.1f} ms")


def status_as_rounds_grow(folder: Path, table: pd.DataFrame) -> None:
    """Label all but 100 rows, and copy that round as if it had been every 20 labels."""
    options = {"strategy": "random", "batch_size": ROWS - 100}
    campaign = Campaign.create(
        folder / "long", table[["text"]], classes=table.label.unique(), **options
    )
    batch = campaign.next()
    campaign.add(batch.assign(label=table.label.to_numpy()[batch.id.astype(int) - 1]))
    campaign.status(refresh=True)
    first, second, *_ = campaign.classes
    jobs = {
        "Status": campaign.status,
        "Progress": partial(campaign.report, folder / "report.html"),
        "A rename": partial(campaign.update, rename_classes={first: second, second: first}),
    }
    with open_store(campaign.folder) as store:
        header = store.round_headers()[-1]
        round, numbers = (
            store.round_predictions(header.number),
            {c.name: c.number for c in store.stored_classes()},
        )
    seconds = []
    for n_rounds in (10, 1000):
        with open_store(campaign.folder, writes=True) as store:
            for each in store.round_headers():
                store.remove_round(each.number)
            for n_labels in np.linspace(20, ROWS - 100, n_rounds, dtype=int).tolist():
                store.add_round(header._replace(n_labels=n_labels, changed=0.0), numbers, round)
        seconds.append({name: median_seconds(job) for name, job in jobs.items()})
    for name, few in seconds[0].items():
        report(f"{name}, 1,000 rounds", f"{seconds[1][name] / few:.1f} of {few:.2f} s with 10")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a CSV file with the columns text and label")
    table = pd.read_csv(parser.parse_args().file, keep_default_na=False)
    table = table.iloc[np.arange(ROWS) % len(table)].reset_index(drop=True)
    table["text"] += " " + table.index.astype(str)
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", n_layers=1)
        AutoTokenizer.from_pretrained(TextCommittee().model).save_pretrained(folder / "model")
        slow = start(folder / "slow", table, fine_tune=True, model=folder / "model", check_share=0)
        baseline = wait_between_batches(slow, table, 1)
        ours = wait_between_batches(campaign := start(folder / "ours", table), table, 3)
        report("Between batches", f"{ours:.2f} s: 1/{baseline / ours:.0f} of {baseline:.1f} s")
        as_a_team(campaign, table)
        status_as_the_log_grows(folder, table[:400])
        status_as_rounds_grow(folder, table)
