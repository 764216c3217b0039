"""What a request's handler works with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode

from flask import abort, current_app, redirect, render_template, request
from werkzeug import Response

from modal_bemps.campaign.answers import Report, checked_name
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.store import Row, Store
from modal_bemps.web.worker import Worker

NAME_COOKIE = "name"


class Done(NamedTuple):
    """An answer that can be undone."""

    row: Row
    label: str | None
    report: Report
    is_review: bool


@dataclass
class Site:
    """What the server holds between requests. Everything else is in the campaign."""

    campaign: Campaign
    worker: Worker
    done: dict[str, list[Done]] = field(default_factory=dict)
    """By person, oldest first."""


def site() -> Site:
    """Return the running server's."""
    return current_app.extensions["site"]


def person() -> str:
    """Return the name that this browser gave, or "" if it has given none."""
    try:
        return checked_name(unquote(request.cookies.get(NAME_COOKIE, "")))
    except ValueError:
        return ""


def requested_row(store: Store) -> Row:
    """Return the row whose position the request has. An id could be altered by a form."""
    position = request.values.get("row", -1, type=int)
    rows = store.rows_at([position]) if 0 <= position < store.settings().n_rows else []
    return rows[0] if rows else abort(404, "There is no such row.")


def way_back(default: str = "/") -> str:
    """Return the page that the request wants to go on to, if it is one of ours."""
    path = request.values.get("back", "")
    is_ours = path.startswith("/") and path[1:2] not in ("/", "\\") and path.isprintable()
    return path if is_ours else default


def this_page(**more: str) -> str:
    """Return the request's own address, without the token, and with these arguments."""
    kept = {name: value for name, value in request.args.items() if name not in ("token", "waiting")}
    query = urlencode(kept | more)
    return quote(request.path) + f"?{query}" * bool(query)


def go_to(path: str) -> Response:
    """Answer a change with another page, so that a reload doesn't send the change again."""
    return redirect(path, 303)


def from_model(key: str, job: Callable[[], Any]) -> Any:
    """Return the result of a job in the model's process, or None if it is not there yet."""
    return site().worker.result(key, job, is_waiting="waiting" in request.args)


def waiting(title: str) -> str:
    """Return a page that loads itself again, until the model has its answer."""
    return render_template("waiting.html", title=title)
