"""Looking through the rows: search, filters, doubted labels and disagreements."""

import io
from functools import partial
from pathlib import Path

from flask import Blueprint, abort, render_template, request, send_file
from werkzeug import Response

from modal_bemps.campaign import browsing
from modal_bemps.campaign.browsing import Filters, ListedRow
from modal_bemps.campaign.suspects import ranked_suspects
from modal_bemps.rows.images import thumbnail
from modal_bemps.web.context import folder, from_model, person, requested_row, site, waiting

routes = Blueprint("rows", __name__)

PAGE_SIZE = 50

_THUMBNAIL, _LARGE = 160, 1600


@routes.get("/rows")
def browse() -> str:
    """List the rows that fit the words and the filters."""
    return _list("all", browsing.matching(folder(), person(), _filters()))


@routes.get("/rows/like")
def like() -> str:
    """List the open rows that are most like one row."""
    campaign, example = site().campaign, requested_row()
    job = partial(campaign.search, like=example.id, n=PAGE_SIZE, device=site().worker.device)
    if (found := from_model(f"like {example.position}", job)) is None:
        return waiting("Comparing the rows")
    return _list("like", browsing.with_ids(folder(), person(), found.id.tolist()), example)


@routes.get("/rows/doubted")
def doubted() -> str:
    """List the labels that are likely to be wrong."""
    if (
        found := from_model("doubted", partial(ranked_suspects, folder(), site().worker.device))
    ) is None:
        return waiting("Going through the labels")
    suggestions = {each.row.id: each.suggestion for each in found if each.is_doubted}
    lines = browsing.with_ids(folder(), person(), list(suggestions))
    shown = [line._replace(suggestion=suggestions[line.row.id]) for line in lines if line.answer]
    return _list("doubted", shown)


@routes.get("/rows/helpful")
def helpful() -> str:
    """List the open rows that would teach the model most about one class."""
    campaign, name = site().campaign, request.args.get("name", "")
    job = partial(campaign.search, for_class=name or None, n=PAGE_SIZE, device=site().worker.device)
    if (found := from_model(f"helpful {name}", job)) is None:
        return waiting("Looking for rows")
    return _list("helpful", browsing.with_ids(folder(), person(), found.id.tolist()))


@routes.get("/rows/disagreements")
def disagreements() -> str:
    """List the rows that two people labelled differently, until somebody has decided."""
    return _list("disagreements", browsing.disagreements(folder(), person()))


@routes.get("/image")
def image() -> Response:
    """Send a row's image. It is encoded anew, so that nothing but pixels leaves the server."""
    settings, row = browsing.outline(folder()).settings, requested_row()
    if settings.image_folder is None:
        abort(404, "This campaign has no images.")
    longest, content = _THUMBNAIL if "small" in request.args else _LARGE, io.BytesIO()
    picture = thumbnail(Path(settings.model_input(row.text)), longest)
    picture.save(content, "JPEG", quality=92, subsampling=0)
    return send_file(io.BytesIO(content.getvalue()), "image/jpeg")


def _filters() -> Filters:
    return Filters(*(request.args.get(key, "") for key in Filters._fields))


def _list(view: str, lines: list[ListedRow], example: browsing.Row | None = None) -> str:
    outline, n_pages = browsing.outline(folder()), max(1, -(-len(lines) // PAGE_SIZE))
    page = min(max(1, request.args.get("page", 1, type=int)), n_pages)
    return render_template(
        "rows.html",
        view=view,
        lines=lines[(page - 1) * PAGE_SIZE :][:PAGE_SIZE],
        n_lines=len(lines),
        page=page,
        n_pages=n_pages,
        filters=_filters()._asdict(),
        example=example,
        status=outline.status,
        people=browsing.people(folder()),
        has_images=outline.settings.image_folder is not None,
    )
