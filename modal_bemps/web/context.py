"""What a request's handler works with."""

import io
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode

import pandas as pd
from flask import abort, current_app, g, redirect, render_template, request, send_file, url_for
from werkzeug import Response

from modal_bemps.campaign import browsing
from modal_bemps.campaign.answers import checked_name
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.outputs import Output
from modal_bemps.campaign.session import Session, UndoEntry
from modal_bemps.tables.cells import folded
from modal_bemps.web.worker import Job, Worker

NAME_COOKIE = "name"

_FOR_ONE_VISIT = ("token", "version", "conflict")


@dataclass
class Site:
    """What the server holds between requests. Everything else is in the campaign."""

    campaign: Campaign
    worker: Worker
    sessions: dict[str, Session] = field(default_factory=dict)


def site() -> Site:
    """Return the running server's campaign, worker and sessions."""
    return current_app.extensions["site"]


def folder() -> Path:
    """Return the campaign's folder."""
    return site().campaign.folder


def person() -> str:
    """Return the name that this browser gave, or "" if it has given none."""
    try:
        return checked_name(unquote(request.cookies.get(NAME_COOKIE, "")))
    except ValueError:
        return ""


def session() -> Session:
    """Return this person's session, which all their tabs share."""
    return site().sessions.setdefault(folded(person()), Session(folder(), person()))


def last_answer() -> UndoEntry | None:
    """Return the answer that this person can undo."""
    return session().last_answer() if person() else None


def requested_row() -> browsing.Row:
    """Return the row whose position the request has. An id could be altered by a form."""
    row = browsing.row_at(folder(), request.values.get("row", -1, type=int))
    return row or abort(404, "There is no such row.")


def way_back(default: str = "label.next_row") -> str:
    """Return the page that the request wants to go on to, if it is one of ours."""
    path = request.values.get("back", "")
    is_ours = path.startswith(f"{request.script_root}/") and path[1:2] not in ("/", "\\")
    return path if is_ours and path.isprintable() else url_for(default)


def this_page(**more: str) -> str:
    """Return the request's own address, without the token, and with these arguments."""
    kept = {name: value for name, value in request.args.items() if name not in _FOR_ONE_VISIT}
    query = urlencode(kept | more)
    path = quote(request.script_root + request.path)
    return f"{path}?{query}" if query else path


def go_to(path: str) -> Response:
    """Answer a change with another page, so that a reload doesn't send the change again."""
    return redirect(path, 303)


def from_model(name: str, job: Job) -> Any:
    """Return the result of a job in the model's process, or None if it is not there yet.

    It is never older than the request that first asked, whose version a waiting page passes on.
    """
    g.version = request.args.get("version") or browsing.version(folder())
    return site().worker.result(f"{name} {g.version}", job)


def waiting(title: str) -> str:
    """Return a page that loads itself again, until the model has its answer."""
    return render_template("waiting.html", title=title, again=this_page(version=g.version))


def as_download(table: pd.DataFrame, name: str) -> Response:
    """Return a table as a file to save, written as an export is."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, name)
        Output(folder(), file, force=False, formula_guard=True).write(table)
        return send_file(io.BytesIO(file.read_bytes()), as_attachment=True, download_name=name)
