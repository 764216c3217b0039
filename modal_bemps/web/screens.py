"""The screens for labelling, for rows and for classes: each request's handler."""

import io
import math
import secrets
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd
from flask import Blueprint, abort, g, render_template, request, send_file, url_for
from werkzeug import Response

from modal_bemps.campaign import browsing
from modal_bemps.campaign.answers import MAX_NOTE_LENGTH, checked_name
from modal_bemps.campaign.browsing import Filters, ListedRow
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.rows import answers_for_file
from modal_bemps.campaign.session import OutOfDateError, RowView, Sight
from modal_bemps.campaign.span_files import PARTIAL
from modal_bemps.campaign.suspects import ranked_suspects
from modal_bemps.rows.images import thumbnail
from modal_bemps.tables.cells import folded
from modal_bemps.web.context import (
    NAME_COOKIE,
    as_download,
    folder,
    from_model,
    go_to,
    person,
    requested_row,
    session,
    site,
    this_page,
    waiting,
    way_back,
)

label_screen = Blueprint("label", __name__)
rows_screen = Blueprint("rows", __name__)
classes_screen = Blueprint("classes", __name__)
SCREENS = [label_screen, rows_screen, classes_screen]

CLAIM_SECONDS = 600
"""A row that somebody leaves on the screen for so long goes to the next person."""
PAGE_SIZE = 50

_YEAR_SECONDS = 365 * 24 * 3600
_THUMBNAIL_PIXELS = 160
_LARGE_PIXELS = 1600


# Label: showing a row, and taking its answer


@label_screen.before_request
def require_name() -> str | None:
    """Every answer is stored with a name."""
    if person() or request.endpoint == "label.ask_name":
        return None
    if request.method == "POST":
        abort(400, "Give your name first: reload the page.")
    return render_template("name.html", back=this_page())


@label_screen.route("/name", methods=["GET", "POST"])
def ask_name() -> str | Response:
    """Ask for a name, and keep it in this browser."""
    home = url_for("label.next_row")
    if request.method == "GET":
        return render_template("name.html", back=home)
    name = checked_name(request.form.get("name", ""))
    response = go_to(way_back())
    response.set_cookie(
        NAME_COOKIE, quote(name), _YEAR_SECONDS, path=home, httponly=True, samesite="Lax"
    )
    return response


@label_screen.get("/")
def next_row() -> str:
    """Show the row that this person holds, or give them one."""
    row = session().take_one(CLAIM_SECONDS)
    if row is None:
        return render_template("finished.html", status=browsing.outline(folder()).status)
    return _label_page(session().view(row.id, show=None, may_review=False))


@label_screen.get("/checks")
def next_check_row() -> str | Response:
    """Show a check row, until there are enough to judge the model, or as many as ``until``."""
    size = None
    if "until" in request.args:
        size = max(0, request.args.get("until", 0, int) - browsing.n_checked(folder()))
    rows = session().take_checks(CLAIM_SECONDS, size, most=1)
    if not rows:
        return go_to(url_for("progress.show_progress"))
    return _label_page(session().view(rows[0].id, show=None, may_review=False), back=this_page())


@label_screen.get("/earlier")
def next_earlier_row() -> str | Response:
    """Show a row that was labelled before a class was added, with its label filled in."""
    earlier = browsing.outline(folder()).status.earlier_labels
    # At random, so that people seldom get the same row, and one that is left doesn't come at once.
    row = browsing.row_at(folder(), secrets.choice(earlier.positions)) if earlier else None
    if row is None:
        return go_to(url_for(".next_row"))
    return _label_page(session().view(row.id, show=None, may_review=True), back=this_page())


@label_screen.get("/row")
def chosen_row() -> str:
    """Show any row, to label it or to correct it."""
    return _label_page(session().view(requested_row().id, show=None, may_review=True))


@label_screen.post("/answer")
def answer() -> Response:
    """Store an answer. It is on disk before the response goes out."""
    form = request.form
    row = requested_row()
    note = form.get("note", "").strip()
    sight = Sight(version=form.get("seen", 0, int), shows_label="review" in form)
    try:
        if "skip" in form:
            session().skip(row.id, note, sight)
        else:
            session().answer(row.id, _label_in_form(), note, sight)
    except OutOfDateError:
        return go_to(url_for(".chosen_row", row=row.position, conflict="", back=way_back()))
    return go_to(way_back())


@label_screen.post("/undo")
def undo() -> Response:
    """Take back this person's last answer, if it is the one that their page showed."""
    undone = session().undo(request.form.get("entry", -1, int))
    if undone is None:
        raise ValueError("That is not your last answer any more. Reload the page to see which is.")
    return go_to(url_for(".chosen_row", row=undone.row.position, back=way_back()))


@label_screen.post("/release")
def release() -> Response:
    """Free the rows that somebody holds."""
    site().campaign.release(request.form.get("holder") or None)
    return go_to(way_back())


def _label_in_form() -> str | list[str]:
    """Return what the widget sent, as templates/label.html describes it."""
    labels = request.form.getlist("label")
    if "none" in request.form:
        return []
    if not any(map(str.strip, labels)):
        raise ValueError("Give a label first.")
    if "several" in request.form:
        return labels
    fields = [field for field in request.form if field.startswith("was-name-")]
    shown = {request.form[field]: int(field.removeprefix("was-name-")) for field in fields}
    return browsing.with_current_names(folder(), labels[0], shown) if shown else labels[0]


def _label_page(view: RowView, back: str | None = None) -> str:
    """Draw a row, with the widget of the campaign's kind of label."""
    outline = browsing.outline(folder())
    kind = outline.settings.label_kind
    undone = session().undone
    if undone and undone.row != view.task.row:
        undone = None
    initial = undone.entry if undone else view.state.current
    initial_label = initial.label if initial else None
    suggestion = view.task.suggestion
    if view.state.current:  # The list that led here says what the model thinks.
        suggestion = outline.parser.parse(request.args.get("suggestion", ""))
    return render_template(
        f"widget_{kind.name}.html",
        view=view,
        back=back or way_back(),
        settings=outline.settings,
        classes=outline.classes,
        status=outline.status,
        undone=undone,
        suggestion=suggestion,
        suggested_classes=kind.classes_in(suggestion) if suggestion else [],
        initial_label=initial_label,
        initial_classes=kind.classes_in(initial_label) if initial_label else [],
        note=initial.note if initial and initial.person == view.person else None,
        max_note_length=MAX_NOTE_LENGTH,
    )


# Rows: search, filters, doubted labels and disagreements


@rows_screen.get("/rows")
def browse() -> str:
    """List the rows that fit the words and the filters."""
    return _rows_page("all", browsing.matching(folder(), person(), _filters()))


@rows_screen.get("/rows/like")
def like() -> str:
    """List the open rows that are most like one row."""
    example = requested_row()
    job = partial(site().campaign.search, like=example.id, n=PAGE_SIZE, device=site().worker.device)
    found = from_model(f"like {example.position}", job)
    if found is None:
        return waiting("Comparing the rows")
    return _rows_page("like", browsing.with_ids(folder(), person(), found.id.tolist()), example)


@rows_screen.get("/rows/doubted")
def doubted() -> str:
    """List the labels that are likely to be wrong."""
    suspects = from_model("doubted", partial(ranked_suspects, folder(), site().worker.device))
    if suspects is None:
        return waiting("Going through the labels")
    suggestions = {suspect.row.id: suspect.suggestion for suspect in suspects if suspect.is_doubted}
    lines = browsing.with_ids(folder(), person(), list(suggestions))
    shown = [line._replace(suggestion=suggestions[line.row.id]) for line in lines if line.answer]
    return _rows_page("doubted", shown)


@rows_screen.get("/rows/helpful")
def helpful() -> str:
    """List the open rows that would teach the model most about one class."""
    name = request.args.get("name") or None
    job = partial(site().campaign.search, for_class=name, n=PAGE_SIZE, device=site().worker.device)
    found = from_model(f"helpful {name!r}", job)
    if found is None:
        return waiting("Looking for rows")
    return _rows_page("helpful", browsing.with_ids(folder(), person(), found.id.tolist()))


@rows_screen.get("/rows/disagreements")
def disagreements() -> str:
    """List the rows that two people labelled differently, until somebody has decided."""
    return _rows_page("disagreements", browsing.disagreements(folder(), person()))


@rows_screen.get("/image")
def image() -> Response:
    """Send a row's image. It is encoded anew, so that nothing but pixels leaves the server."""
    settings = browsing.outline(folder()).settings
    row = requested_row()
    if settings.image_folder is None:
        abort(404, "This campaign has no images.")
    longest_side = _THUMBNAIL_PIXELS if "small" in request.args else _LARGE_PIXELS
    picture = thumbnail(Path(settings.model_input(row.text)), longest_side)
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=92, subsampling=0)
    return send_file(io.BytesIO(content.getvalue()), "image/jpeg")


def _filters() -> Filters:
    return Filters(*(request.args.get(key, "") for key in Filters._fields))


def _rows_page(view: str, lines: list[ListedRow], example: browsing.Row | None = None) -> str:
    outline = browsing.outline(folder())
    n_pages = max(1, math.ceil(len(lines) / PAGE_SIZE))
    page = min(max(1, request.args.get("page", 1, type=int)), n_pages)
    return render_template(
        "rows.html",
        view=view,
        lines=lines[(page - 1) * PAGE_SIZE : page * PAGE_SIZE],
        n_lines=len(lines),
        page=page,
        n_pages=n_pages,
        filters=_filters()._asdict(),
        example=example,
        status=outline.status,
        people=browsing.people(folder()),
        has_images=outline.settings.image_folder is not None,
    )


# Classes and export


class _Loss(NamedTuple):
    """A class that is to be merged ``into`` another, or with None to be removed."""

    lost: browsing.StoredClass
    into: browsing.StoredClass | None
    successor: browsing.StoredClass
    """The class that it has been merged into already, or else itself."""


@classes_screen.get("/classes")
def show_classes() -> str:
    """List the classes, and the downloads."""
    outline = browsing.outline(folder())
    return render_template("classes.html", status=outline.status, classes=outline.classes)


@classes_screen.post("/classes/add")
def add_class() -> Response:
    """Add a class."""
    site().campaign.update(add_classes=_new_class(site().campaign.classes))
    return go_to(way_back("classes.show_classes"))


@classes_screen.post("/classes/change")
def change_classes() -> Response:
    """Save every edited name and description, and ask before a merge or a removal."""
    form = request.form
    classes = browsing.outline(folder()).classes
    _refuse_edits_of_lost_classes(classes)
    names = {}
    descriptions = {}
    for stored in classes:
        names[stored] = _edited(f"name-{stored.number}", stored.name, stored.name)
        old_description = stored.description or ""
        description = _edited(f"description-{stored.number}", old_description, stored.name)
        if description != old_description:
            descriptions[stored.name] = description
    renames, merges = _renames_and_merges(names)
    if form.get("name", "").strip() or form.get("description", "").strip():
        old_names = [stored.name for stored in classes]
        descriptions |= _new_class([*old_names, *renames.values()])
    site().campaign.update(add_classes=descriptions, rename_classes=renames)

    losses = form.getlist("remove") + merges
    return go_to(url_for(".confirm", loss=losses) if losses else url_for(".show_classes"))


@classes_screen.post("/classes/confirm-labels")
def confirm_labels() -> Response:
    """Take the labels that were given before a class was added to be complete."""
    site().campaign.update(confirm_labels=True)
    return go_to(url_for("label.next_row"))


@classes_screen.post("/classes/skipped")
def change_skipped() -> Response:
    """Give all skipped rows a class, or with none open them again."""
    label = request.form.get("label")
    site().campaign.update(skipped_as=label, reopen_skipped=label is None)
    return go_to(url_for("progress.show_progress" if label else "label.next_row"))


@classes_screen.route("/classes/confirm", methods=["GET", "POST"])
def confirm() -> str | Response:
    """Ask whether to merge or remove classes, and do it. What is done already is said to be."""
    losses = [_loss(numbers) for numbers in request.args.getlist("loss")]
    if request.method == "GET":
        counts = browsing.outline(folder()).status.counts
        return render_template("confirm.html", losses=losses, counts=counts)
    due = [loss for loss in losses if not loss.lost.is_removed]
    site().campaign.update(
        rename_classes={loss.lost.name: loss.into.name for loss in due if loss.into},
        remove_classes=[loss.lost.name for loss in due if not loss.into],
    )
    return go_to(url_for(".show_classes"))


@classes_screen.get(
    "/download/<any(labels, answers, predictions):what>.<any(csv, xlsx, jsonl, conll):suffix>"
)
def download(what: str, suffix: str) -> str | Response:
    """Send the labelled rows, everybody's answers, or every row with the model's prediction."""
    campaign = site().campaign
    if what == "labels":
        table = _with_any_label(campaign)
    elif what == "answers":
        table = answers_for_file(campaign.answers())
    else:
        job = partial(campaign.export, predict=True, device=site().worker.device)
        table = from_model(what, job)
    if table is None:
        return waiting("Predicting every row. The download starts when that is done")
    if "version" in request.args and "ready" not in request.args:  # A waiting page must end.
        return render_template("ready.html", file=this_page(version=g.get("version"), ready=""))
    return as_download(table, f"{what}.{suffix}")


def _with_any_label(campaign: Campaign) -> pd.DataFrame:
    """Return the labelled rows, and the long documents of which only some passages are."""
    if browsing.outline(folder()).status.n_documents is None:
        return campaign.export(only_labelled=True)
    table = campaign.export()
    return table[table.filter(["label", PARTIAL]).notna().any(axis="columns")]


def _new_class(taken: list[str]) -> dict[str, str]:
    """Return the name of the form's new class, with its description."""
    name = request.form.get("name", "").strip()
    if not folded(name):
        raise ValueError("The new class needs a name.")
    for other in taken:
        if folded(other) == folded(name):
            raise ValueError(f"There is a class {other!r} already. Describe it under Classes.")
    return {name: request.form.get("description", "")}


def _edited(field: str, stored: str, class_name: str) -> str:
    """Return what to store. Only an edit counts, so an older tab can't take back another's."""
    shown = request.form.get(f"was-{field}", "")
    typed = request.form.get(field, shown)
    if typed.split() == shown.split():
        return stored
    if stored.split() not in (shown.split(), typed.split()):
        raise ValueError(
            f"For {class_name!r}, somebody has saved {stored!r} since this page was loaded. Copy "
            "what you typed, and reload the page."
        )
    return typed.strip()


def _refuse_edits_of_lost_classes(classes: list[browsing.StoredClass]) -> None:
    form = request.form
    shown = {field.removeprefix("name-") for field in form if field.startswith("name-")}
    for number in shown - {str(stored.number) for stored in classes}:
        fields = [f"name-{number}", f"description-{number}"]
        if any(form.get(field) != form.get(f"was-{field}") for field in fields):
            raise ValueError("A class that you edited has been merged or removed. Reload the page.")


def _renames_and_merges(names: dict[browsing.StoredClass, str]) -> tuple[dict[str, str], list[str]]:
    """Split the classes' new names into renames, and merges as ``_loss`` reads them."""
    renames = {}
    merges = []
    owners: dict[str, int] = {}
    unchanged_first = sorted(names, key=lambda stored: names[stored] != stored.name)
    for stored in unchanged_first:
        name = names[stored]
        if not name.strip():
            raise ValueError(f"The class {stored.name!r} needs a name.")
        owner = owners.setdefault(folded(name), stored.number)
        if owner != stored.number:
            merges.append(f"{stored.number}-{owner}")
        elif name != stored.name:
            renames[stored.name] = name
    return renames, merges


def _loss(numbers: str) -> _Loss:
    """Read classes' numbers from the address: "3" removes that class, and "3-1" merges it."""
    lost_number, _, target_number = numbers.partition("-")
    lost, successor = _class_and_successor(lost_number)
    if not target_number:
        return _Loss(lost, None, successor)
    _, into = _class_and_successor(target_number)
    return _Loss(lost, into, successor)


def _class_and_successor(number: str) -> tuple[browsing.StoredClass, browsing.StoredClass]:
    found = browsing.class_and_successor(folder(), int(number)) if number.isdecimal() else None
    if found is None:
        raise ValueError("There is no such class.")
    return found
