"""Showing a row, and taking its answer."""

from urllib.parse import quote

from flask import Blueprint, abort, render_template, request
from werkzeug import Response

from modal_bemps.campaign import batches, rounds
from modal_bemps.campaign.answers import (
    Answer,
    checked_answer,
    checked_name,
    conflicts,
    record,
    undo,
)
from modal_bemps.campaign.keys import keys_for
from modal_bemps.campaign.status import counts_in
from modal_bemps.campaign.store import Row, Store, open_store
from modal_bemps.web.context import (
    NAME_COOKIE,
    Done,
    go_to,
    person,
    requested_row,
    site,
    way_back,
)

routes = Blueprint("label", __name__)

CLAIM_SECONDS = 600
"""A row that somebody leaves on the screen for so long goes to the next person."""
MAX_NOTE_LENGTH = 2000

_YEAR = 365 * 24 * 3600


@routes.before_request
def require_name() -> str | None:
    """Every answer is stored with a name."""
    if person() or request.endpoint == "label.name":
        return None
    if request.method == "POST":
        abort(400, "Give your name first: reload the page.")
    return render_template("name.html", back=request.full_path if request.path == "/row" else "/")


@routes.route("/name", methods=["GET", "POST"])
def name() -> str | Response:
    """Ask for a name, and keep it in this browser."""
    if request.method == "GET":
        return render_template("name.html", back="/")
    response, given = go_to(way_back()), checked_name(request.form.get("name", ""))
    response.set_cookie(NAME_COOKIE, quote(given), _YEAR, httponly=True, samesite="Lax")
    return response


@routes.get("/")
def next_row() -> str:
    """Show the row that this person holds, or give them one."""
    folder = site().campaign.folder
    with open_store(folder) as store:  # It is usually claimed with the last answer.
        if rows := batches.held_by(store, person()):
            return _page(store, rows[0])
    with open_store(folder, writes=True) as store:
        return _page(store, _claim_next(store))


@routes.get("/row")
def chosen_row() -> str:
    """Show any row, to label it or to correct it."""
    with open_store(site().campaign.folder) as store:
        return _page(store, requested_row(store), may_review=True)


@routes.post("/answer")
def answer() -> Response:
    """Store an answer. It is on disk before the response goes out."""
    is_review, note = "review" in request.form, request.form.get("note", "").strip()
    if len(note) > MAX_NOTE_LENGTH:
        raise ValueError(f"A note can have {MAX_NOTE_LENGTH:,} characters.")
    with open_store(site().campaign.folder, writes=True) as store:
        given = _answer_in_form(store)
        position = given.row.position
        if not is_review and conflicts(store, given, person()):
            return go_to(f"/row?row={position}&conflict&back={quote(way_back(), safe='')}")
        report = record(store, [given], person(), is_review=is_review)
        if note or is_review:
            store.set_note(
                position, note if is_review else _with_earlier_note(store, position, note)
            )
        if way_back() == "/":
            _claim_next(store)
    if is_review or not report.unchanged:
        site().done.setdefault(person(), []).append(Done(*given, report, is_review))
        site().worker.refit()
    return go_to(way_back())


@routes.post("/undo")
def undo_last() -> Response:
    """Take back this person's last answer, if it is the one that their page showed."""
    done = site().done.get(person(), [])
    with open_store(site().campaign.folder, writes=True) as store:
        row = requested_row(store)
        if done and done[-1].row == row:
            last = done.pop()
            given = Answer(row, last.label)
            if not undo(store, given, last.report, person(), is_review=last.is_review):
                return go_to(f"/row?row={row.position}&conflict")
    site().worker.refit()
    return go_to(f"/row?row={row.position}")


def _answer_in_form(store: Store) -> Answer:
    row, labels = requested_row(store), request.form.getlist("label")
    if "skip" in request.form:
        return Answer(row, None)
    if "none" in request.form:
        return checked_answer(store, row.id, [])
    if not any(map(str.strip, labels)):
        raise ValueError("Give a label first.")
    return checked_answer(store, row.id, labels if store.settings().kind == "labels" else labels[0])


def _with_earlier_note(store: Store, position: int, note: str) -> str:
    """The person who answers a row second hasn't seen the first one's note."""
    earlier = store.answered([position])[0].note
    return note if not earlier else earlier if note in earlier else f"{earlier}\n{note}"


def _claim_next(store: Store) -> Row | None:
    if not (rows := batches.hand_out(store, person(), CLAIM_SECONDS, size=1)):
        rounds.offer_at_random(store)
        rows = batches.hand_out(store, person(), CLAIM_SECONDS, size=1)
    return rows[0] if rows else None


def _page(store: Store, row: Row | None, *, may_review: bool = False) -> str:
    done = site().done.get(person())
    shown = {"status": counts_in(store), "last": done[-1] if done else None}
    if row is None:
        return render_template("finished.html", **shown)
    finder, descriptions = store.finder(), store.descriptions()
    (task,) = batches.tasks_for(store, [row], show=None)
    # Somebody who gives a second answer must not see the first.
    is_second_turn = store.second_turns(person()).get(row.position, (True,))[0] is False
    answered = store.answered([row.position]) if may_review and not is_second_turn else []
    current = answered[0] if answered else None
    seconds = store.second_answers() if current else []
    return render_template(
        "label.html",
        task=task,
        settings=store.settings(),
        keys=keys_for(list(descriptions)),
        descriptions=descriptions,
        suggested=finder.classes_in(task.suggestion) if task.suggestion else [],
        current=current,
        seconds=[each for each in seconds if each.position == row.position],
        chosen=finder.classes_in(current.label) if current and current.label else [],
        max_note_length=MAX_NOTE_LENGTH,
        **shown,
    )
