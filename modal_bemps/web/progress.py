"""The Progress screen, with the three guarantees: a target accuracy, shares and a threshold."""

import tempfile
from functools import partial
from pathlib import Path, PurePath

from flask import Blueprint, g, render_template, request, url_for
from werkzeug import Response

from modal_bemps.campaign import browsing
from modal_bemps.campaign.shares import Shares, estimate_shares
from modal_bemps.campaign.threshold import Threshold, model_and_threshold
from modal_bemps.labels.estimates import MIN_CHECKS
from modal_bemps.runtime.arguments import check_accuracy
from modal_bemps.tables import formats
from modal_bemps.web.context import as_download, folder, from_model, go_to, site, waiting

progress_screen = Blueprint("progress", __name__)

MAX_UPLOAD_BYTES = 20_000_000


@progress_screen.get("/progress")
def show_progress() -> str:
    """Draw the status, and the shares once check rows stand behind them."""
    status = site().campaign.status()
    n_checked = browsing.n_checked(folder())
    settings = browsing.outline(folder()).settings
    can_estimate = n_checked >= MIN_CHECKS and not site().worker.error
    has_shares = can_estimate and not (settings.label_kind.has_offsets or status.earlier_labels)
    return render_template(
        "progress.html",
        status=status,
        settings=settings,
        n_checked=n_checked,
        shares=_shares(by=None) if has_shares else None,
        version=g.get("version"),
    )


@progress_screen.post("/progress/target")
def set_target() -> Response:
    """Set the target accuracy, or drop it."""
    target = 0.0 if "drop" in request.form else _accuracy_in(request.form.get("percent", ""))
    site().campaign.update(target_accuracy=target)
    return go_to(url_for(".show_progress"))


@progress_screen.get("/progress/shares")
def show_shares() -> str:
    """Draw the shares, in the whole file or by a column."""
    by = request.args.get("by") or None
    shares = _shares(by)
    if shares is None:
        return waiting("Estimating the shares")
    settings = browsing.outline(folder()).settings
    n_checked = browsing.n_checked(folder())
    return render_template(
        "shares.html", shares=shares, by=by, settings=settings, n_checked=n_checked
    )


@progress_screen.get("/progress/threshold")
def show_threshold() -> str:
    """Say which predictions are accurate enough, and offer to mark them in a file."""
    percent = request.args.get("percent", "")
    min_accuracy = _accuracy_in(percent)
    job = partial(threshold_of, folder(), min_accuracy, site().worker.device)
    threshold = from_model(f"threshold {min_accuracy}", job)
    if threshold is None:
        return waiting("Testing the model on the check rows")
    n_checked = browsing.n_checked(folder())
    return render_template(
        "threshold.html", threshold=threshold, percent=percent, n_checked=n_checked
    )


@progress_screen.post("/progress/predict")
def predict_file() -> Response:
    """Send an uploaded table back, with its predictions and the accepted ones marked."""
    request.max_content_length = MAX_UPLOAD_BYTES
    min_accuracy = _accuracy_in(request.form.get("percent", ""))
    if browsing.outline(folder()).settings.has_images:  # A table could name any file of ours.
        raise ValueError("For images, use modal-bemps predict --min-accuracy where the files are.")
    upload = request.files["file"]
    suffix = PurePath(upload.filename or "").suffix.lower()
    if suffix not in (*formats.READ, ".txt"):
        raise ValueError(f"Choose a table: {formats.listed(formats.READ)}.")
    worker = site().worker
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, f"upload{suffix}")
        upload.save(file)
        job = partial(
            site().campaign.predict, file, min_accuracy=min_accuracy, device=worker.device
        )
        return as_download(worker.process.submit(job).result(), "predictions.csv")


@progress_screen.get("/activity")
def activity() -> str:
    """Say what the model is doing, for every page's footer."""
    return render_template("activity.html")


@progress_screen.get("/status.css")
def style() -> Response:
    """Send the style sheet that the pages share with the report."""
    return Response(render_template("status.css"), mimetype="text/css")


def threshold_of(campaign: Path, min_accuracy: float, device: str) -> Threshold:
    """Return the threshold alone, so that the model stays in its own process."""
    _, threshold = model_and_threshold(campaign, min_accuracy, device)
    return threshold


def _shares(by: str | None) -> Shares | None:
    return from_model(f"shares {by}", partial(estimate_shares, folder(), by, site().worker.device))


def _accuracy_in(percent: str) -> float:
    """Read an accuracy that was typed in percent."""
    try:
        return check_accuracy("accuracy", round(float(percent) / 100, 6))
    except ValueError:
        raise ValueError(
            f"Give an accuracy in percent, such as 95, not {percent[:20]!r}."
        ) from None
