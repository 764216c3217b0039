"""Showing a row, and taking its answer."""

from urllib.parse import quote

from flask import Blueprint, abort, render_template, request, url_for
from werkzeug import Response

from modal_bemps.campaign import browsing
from modal_bemps.campaign.answers import MAX_NOTE_LENGTH, checked_name
from modal_bemps.campaign.session import OutOfDateError, RowView, Sight
from modal_bemps.web.context import (
    NAME_COOKIE,
    folder,
    go_to,
    person,
    requested_row,
    session,
    site,
    this_page,
    way_back,
)

routes = Blueprint("label", __name__)

CLAIM_SECONDS = 600
"""A row that somebody leaves on the screen for so long goes to the next person."""

_YEAR = 365 * 24 * 3600


@routes.before_request
def require_name() -> str | None:
    """Every answer is stored with a name."""
    if person() or request.endpoint == "label.name":
        return None
    if request.method == "POST":
        abort(400, "Give your name first: reload the page.")
    return render_template("name.html", back=this_page())


@routes.route("/name", methods=["GET", "POST"])
def name() -> str | Response:
    """Ask for a name, and keep it in this browser."""
    home = url_for("label.next_row")
    if request.method == "GET":
        return render_template("name.html", back=home)
    response, given = go_to(way_back()), checked_name(request.form.get("name", ""))
    response.set_cookie(NAME_COOKIE, quote(given), _YEAR, path=home, httponly=True, samesite="Lax")
    return response


@routes.get("/")
def next_row() -> str:
    """Show the row that this person holds, or give them one."""
    row = session().take_one(CLAIM_SECONDS)
    if row is None:
        return render_template("finished.html", status=browsing.outline(folder()).status)
    return _page(session().view(row.id, show=None, may_review=False))


@routes.get("/checks")
def next_check_row() -> str | Response:
    """Show a check row, until there are enough to judge the model."""
    if not (rows := session().take_checks(CLAIM_SECONDS, most=1)):
        return go_to(url_for("progress"))
    return _page(session().view(rows[0].id, show=None, may_review=False), back=this_page())


@routes.get("/row")
def chosen_row() -> str:
    """Show any row, to label it or to correct it."""
    return _page(session().view(requested_row().id, show=None, may_review=True))


@routes.post("/answer")
def answer() -> Response:
    """Store an answer. It is on disk before the response goes out."""
    form, row = request.form, requested_row()
    note, sight = form.get("note", "").strip(), Sight(form.get("seen", 0, int), "review" in form)
    try:
        if "skip" in form:
            session().skip(row.id, note, sight)
        else:
            session().answer(row.id, _label_in_form(), note, sight)
    except OutOfDateError:
        return go_to(url_for(".chosen_row", row=row.position, conflict="", back=way_back()))
    return go_to(way_back())


@routes.post("/undo")
def undo() -> Response:
    """Take back this person's last answer, if it is the one that their page showed."""
    if step := session().undo(request.form.get("entry", -1, int)):
        return go_to(url_for(".chosen_row", row=step.row.position, back=way_back()))
    raise ValueError("That is not your last answer any more. Reload the page to see which is.")


@routes.post("/release")
def release() -> Response:
    """Free the rows that somebody holds."""
    site().campaign.release(request.form.get("holder") or None)
    return go_to(way_back())


def _label_in_form() -> str | list[str]:
    labels = request.form.getlist("label")
    if "none" in request.form:
        return []
    if not any(map(str.strip, labels)):
        raise ValueError("Give a label first.")
    return labels if "several" in request.form else labels[0]


def _page(view: RowView, back: str | None = None) -> str:
    settings, classes, parser, status = browsing.outline(folder())
    current, undone = view.state.current, session().undone
    undone = undone if undone and undone.row == view.task.row else None
    # The form starts from what was just undone, or else from the row's label.
    start = undone.entry if undone else current
    suggestion = view.task.suggestion
    if current:  # The list that led here says what the model thinks.
        suggestion = parser.parse(request.args.get("suggestion", ""))
    return render_template(
        "label.html",
        view=view,
        back=back or way_back(),
        settings=settings,
        classes=classes,
        status=status,
        undone=undone,
        suggestion=suggestion,
        suggested=settings.label_kind.classes_in(suggestion) if suggestion else [],
        chosen=settings.label_kind.classes_in(start.label) if start and start.label else [],
        note=start.note if start and start.person == view.person else None,
        max_note_length=MAX_NOTE_LENGTH,
    )
