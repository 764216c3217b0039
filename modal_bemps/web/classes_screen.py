"""Changing the classes, and downloading the result."""

import io
import tempfile
from functools import partial
from pathlib import Path

from flask import Blueprint, render_template, request, send_file
from werkzeug import Response

from modal_bemps.campaign.class_changes import class_named
from modal_bemps.campaign.status import counts_in
from modal_bemps.campaign.store import open_store
from modal_bemps.data.cells import folded
from modal_bemps.data.writing import write_table
from modal_bemps.web.context import from_model, go_to, site, waiting, way_back

routes = Blueprint("classes", __name__)


@routes.get("/classes")
def show() -> str:
    """List the classes, and the downloads."""
    with open_store(site().campaign.folder) as store:
        status, descriptions = counts_in(store), store.descriptions()
    return render_template("classes.html", status=status, descriptions=descriptions)


@routes.post("/classes/add")
def add() -> Response:
    """Add a class."""
    site().campaign.update(
        add_classes={request.form["name"]: request.form.get("description") or None}
    )
    site().worker.refit()
    return go_to(way_back("/classes"))


@routes.post("/classes/change")
def change() -> str | Response:
    """Describe, rename, merge or remove a class. The last two are confirmed first."""
    campaign, form = site().campaign, request.form
    old, new = class_named(campaign.classes, form["old"]), form["name"]
    into = next((n for n in campaign.classes if n != old and folded(n) == folded(new)), None)
    if ("remove" in form or into) and "confirmed" not in form:
        return render_template("confirm.html", old=old, into=into, form=form)
    if "remove" in form:
        campaign.update(remove_classes=[old])
    else:
        campaign.update(add_classes={old: form.get("description", "")}, rename_classes={old: new})
    site().worker.refit()
    return go_to("/classes")


@routes.get("/download/<any(labels, predictions):what>.<any(csv, xlsx, jsonl):suffix>")
def download(what: str, suffix: str) -> str | Response:
    """Send the labelled rows, or every row with the model's prediction."""
    campaign, worker = site().campaign, site().worker
    if what == "labels":
        table = campaign.export(only_labelled=True)
    else:
        table = from_model(what, partial(campaign.export, predict=True, device=worker.device))
    if table is None:
        return waiting("Predicting every row. The download starts when that is done")
    with tempfile.TemporaryDirectory() as folder:
        write_table(table, file := Path(folder, f"{what}.{suffix}"))
        return send_file(io.BytesIO(file.read_bytes()), as_attachment=True, download_name=file.name)
