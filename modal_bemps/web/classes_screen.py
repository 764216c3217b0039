"""Changing the classes, and downloading the result."""

import io
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flask import Blueprint, g, render_template, request, send_file, url_for
from werkzeug import Response

from modal_bemps.campaign import browsing
from modal_bemps.campaign.rows import answers_for_file
from modal_bemps.tables.cells import folded
from modal_bemps.tables.writing import write_table
from modal_bemps.web.context import folder, from_model, go_to, site, this_page, waiting, way_back

routes = Blueprint("classes", __name__)


class _Loss(NamedTuple):
    """A class that is to be merged ``into`` another, or with None to be removed."""

    lost: browsing.StoredClass
    into: browsing.StoredClass | None
    now: browsing.StoredClass
    """What has become of it."""


@routes.get("/classes")
def show() -> str:
    """List the classes, and the downloads."""
    outline = browsing.outline(folder())
    return render_template("classes.html", status=outline.status, classes=outline.classes)


@routes.post("/classes/add")
def add() -> Response:
    """Add a class."""
    site().campaign.update(add_classes=_new_class(site().campaign.classes))
    return go_to(way_back("classes.show"))


@routes.post("/classes/change")
def change() -> Response:
    """Save every edited name and description, and ask before a merge or a removal."""
    classes, form = browsing.outline(folder()).classes, request.form
    if any(key.startswith("name-") and _is_edited_but_gone(key, classes) for key in form):
        raise ValueError("A class that you edited has been merged or removed. Reload the page.")
    names = {each: _edited(f"name-{each.number}", each.name, each.name) for each in classes}
    descriptions = {
        each.name: _edited(f"description-{each.number}", each.description or "", each.name)
        for each in classes
    }
    renames, losses, owners = {}, form.getlist("remove"), dict[str, int]()
    for each in sorted(classes, key=lambda each: names[each] != each.name):
        if not names[each].strip():
            raise ValueError(f"The class {each.name!r} needs a name.")
        owner = owners.setdefault(folded(names[each]), each.number)
        if owner != each.number:
            losses.append(f"{each.number}-{owner}")
        elif names[each] != each.name:
            renames[each.name] = names[each]
    changed = {
        c.name: descriptions[c.name]
        for c in classes
        if descriptions[c.name] != (c.description or "")
    }
    if form.get("name", "").strip() or form.get("description", "").strip():
        changed |= _new_class([*descriptions, *renames.values()])
    site().campaign.update(add_classes=changed, rename_classes=renames)
    return go_to(url_for(".confirm", loss=losses) if losses else url_for(".show"))


@routes.post("/classes/skipped")
def change_skipped() -> Response:
    """Give all skipped rows a class, or with none open them again."""
    label = request.form.get("label")
    site().campaign.update(skipped_as=label, reopen_skipped=label is None)
    return go_to(url_for("progress" if label else "label.next_row"))


@routes.route("/classes/confirm", methods=["GET", "POST"])
def confirm() -> str | Response:
    """Ask whether to merge or remove classes, and do it. What is done already is said to be."""
    losses = list(_losses())
    if request.method == "GET":
        counts = browsing.outline(folder()).status.counts
        return render_template("confirm.html", losses=losses, counts=counts)
    due = [each for each in losses if not each.lost.is_removed]
    site().campaign.update(
        rename_classes={each.lost.name: each.into.name for each in due if each.into},
        remove_classes=[each.lost.name for each in due if not each.into],
    )
    return go_to(url_for(".show"))


@routes.get("/download/<any(labels, answers, predictions):what>.<any(csv, xlsx, jsonl):suffix>")
def download(what: str, suffix: str) -> str | Response:
    """Send the labelled rows, everybody's answers, or every row with the model's prediction."""
    campaign, worker = site().campaign, site().worker
    if what == "labels":
        table = campaign.export(only_labelled=True)
    elif what == "answers":
        table = answers_for_file(campaign.answers())
    else:
        table = from_model(what, partial(campaign.export, predict=True, device=worker.device))
    if table is None:
        return waiting("Predicting every row. The download starts when that is done")
    if "version" in request.args and "ready" not in request.args:  # A waiting page must end.
        return render_template("ready.html", file=this_page(version=g.get("version"), ready=""))
    with tempfile.TemporaryDirectory() as scratch:
        write_table(table, file := Path(scratch, f"{what}.{suffix}"))
        return send_file(io.BytesIO(file.read_bytes()), as_attachment=True, download_name=file.name)


def _new_class(taken: list[str]) -> dict[str, str]:
    name = request.form.get("name", "").strip()
    if not folded(name):
        raise ValueError("The new class needs a name.")
    if same := [other for other in taken if folded(other) == folded(name)]:
        raise ValueError(f"There is a class {same[0]!r} already. Describe it under Classes.")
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


def _is_edited_but_gone(name_field: str, classes: list[browsing.StoredClass]) -> bool:
    number, form = name_field.removeprefix("name-"), request.form
    fields = (name_field, f"description-{number}")
    is_edited = any(form.get(field) != form.get(f"was-{field}") for field in fields)
    return is_edited and number not in {str(each.number) for each in classes}


def _losses() -> Iterator[_Loss]:
    """Read the classes' numbers in the address: one to remove, or two to merge."""
    for pair in request.args.getlist("loss"):
        numbers = [int(part) for part in pair.split("-") if part.isdecimal()]
        fates = [browsing.class_and_successor(folder(), number) for number in numbers]
        if not fates or None in fates:
            raise ValueError("There is no such class.")
        (lost, now), *targets = filter(None, fates)
        yield _Loss(lost, targets[0][1] if targets else None, now)
