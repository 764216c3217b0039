"""Looking through the rows: search, filters, doubted labels and disagreements."""

import io
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flask import Blueprint, abort, render_template, request, send_file
from werkzeug import Response

from modal_bemps.campaign.search import with_words
from modal_bemps.campaign.store import Row, Store, open_store
from modal_bemps.campaign.store.answers import Given
from modal_bemps.inputs.pixels import load
from modal_bemps.web.context import from_model, requested_row, site, waiting

routes = Blueprint("rows", __name__)

PAGE_SIZE = 50

_THUMBNAIL, _LARGE = 160, 1600


class Line(NamedTuple):
    """A listed row, its answer if it has one, and what the list adds to that."""

    row: Row
    given: Given | None
    remark: str = ""


@routes.get("/rows")
def browse() -> str:
    """List the rows that fit the words and the filters."""
    words, state, label, name = (
        request.args.get(key, "") for key in ("q", "state", "label", "person")
    )
    with open_store(site().campaign.folder) as store:
        answers, finder = {each.row.position: each for each in store.answered()}, store.finder()

        def fits(row: Row) -> bool:
            if (given := answers.get(row.position)) is None:
                return state in ("", "open") and not (label or name)
            has_class = not label or label in finder.classes_in(given.label or "")
            is_in_state = state in ("", "labelled" if given.label else "skipped")
            return is_in_state and has_class and name in ("", given.person)

        only_answered = state in ("labelled", "skipped") or label or name
        source = (each.row for each in answers.values()) if only_answered else store.all_rows()
        rows = filter(fits, source)
        found = with_words(rows, words) if words.strip(' "') else list(rows)
        return _list(store, "all", [Line(row, answers.get(row.position)) for row in found])


@routes.get("/rows/like")
def like() -> str:
    """List the open rows that are most like one row."""
    campaign, worker = site().campaign, site().worker
    with open_store(campaign.folder) as store:
        example = requested_row(store)
    job = partial(campaign.search, like=example.id, n=PAGE_SIZE, device=worker.device)
    if (found := from_model(f"like {example.position}", job)) is None:
        return waiting("Comparing the rows")
    with open_store(campaign.folder) as store:
        return _list(store, "like", _lines(store, dict.fromkeys(found.id, "")), example=example)


@routes.get("/rows/doubted")
def doubted() -> str:
    """List the labels that are likely to be wrong."""
    campaign, worker = site().campaign, site().worker
    job = partial(campaign.suspects, PAGE_SIZE, device=worker.device)
    if (found := from_model("doubted", job)) is None:
        return waiting("Going through the labels")
    remarks = {
        each.id: f"The model says {each.suggestion}"
        if each.suggestion not in (None, each.label)
        else ""
        for each in found.itertuples()
    }
    with open_store(campaign.folder) as store:
        return _list(store, "doubted", _lines(store, remarks))


@routes.get("/rows/disagreements")
def disagreements() -> str:
    """List the rows that two people labelled differently, until somebody has decided."""
    with open_store(site().campaign.folder) as store:
        seconds = [each for each in store.second_answers() if each.label != each.first_label]
        answers = {
            each.row.position: each for each in store.answered([s.position for s in seconds])
        }
        lines = [
            Line(given.row, given, f"{second.person} said {second.label}")
            for second in seconds
            if (given := answers.get(second.position)) and not given.is_confirmed
        ]
        return _list(store, "disagreements", lines)


@routes.get("/image")
def image() -> Response:
    """Send a row's image. It is encoded anew, so that nothing but pixels leaves the server."""
    with open_store(site().campaign.folder) as store:
        settings, row = store.settings(), requested_row(store)
    if settings.image_folder is None:
        abort(404, "This campaign has no images.")
    picture, content = load(Path(settings.model_input(row.text))), io.BytesIO()
    picture.thumbnail((_THUMBNAIL if "small" in request.args else _LARGE,) * 2)
    picture.save(content, "JPEG", quality=92, subsampling=0)
    return send_file(io.BytesIO(content.getvalue()), "image/jpeg")


def _lines(store: Store, remarks: dict[str, str]) -> list[Line]:
    rows = {row.id: row for row in store.rows_with_ids(list(remarks))}
    answers = {
        each.row.id: each for each in store.answered([row.position for row in rows.values()])
    }
    return [Line(rows[id], answers.get(id), remark) for id, remark in remarks.items()]


def _list(store: Store, view: str, lines: list[Line], example: Row | None = None) -> str:
    n_pages = max(1, -(-len(lines) // PAGE_SIZE))
    page = min(max(1, request.args.get("page", 1, type=int)), n_pages)
    return render_template(
        "rows.html",
        view=view,
        lines=lines[(page - 1) * PAGE_SIZE :][:PAGE_SIZE],
        n_lines=len(lines),
        page=page,
        n_pages=n_pages,
        filters={key: request.args.get(key, "") for key in ("q", "state", "label", "person")},
        example=example,
        classes=store.classes(),
        people=store.person_counts(),
        has_images=store.settings().image_folder is not None,
    )
