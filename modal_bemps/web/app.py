"""The Flask application: its screens, its guard, and what it says when something fails."""

from flask import Flask, Response, render_template, request
from jinja2 import ChoiceLoader, PackageLoader
from werkzeug.exceptions import HTTPException

from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.report import TEMPLATE_GLOBALS
from modal_bemps.web import classes_screen, context, label_screen, rows_screen
from modal_bemps.web.guard import Guard
from modal_bemps.web.worker import Worker

MAX_REQUEST_BYTES = 256_000


def create_app(campaign: Campaign, worker: Worker, guard: Guard) -> Flask:
    """Return the application for one campaign."""
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.extensions["site"] = context.Site(campaign, worker)
    packages = ("modal_bemps.web", "modal_bemps.campaign")
    app.jinja_loader = ChoiceLoader([PackageLoader(name) for name in packages])
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.globals.update(
        TEMPLATE_GLOBALS,
        campaign_name=campaign.folder.name,
        worker=worker,
        person=context.person,
        this_page=context.this_page,
        way_back=context.way_back,
        last_answer=context.last_answer,
    )
    app.before_request(guard.check)
    app.after_request(guard.finish)
    for screen in (label_screen, rows_screen, classes_screen):
        app.register_blueprint(screen.routes)
    for kind in (HTTPException, ValueError, OSError):
        app.register_error_handler(kind, _explain)

    @app.get("/progress")
    def progress() -> str:
        return render_template("progress.html", status=campaign.status())

    @app.get("/activity")
    def activity() -> str:
        return render_template("activity.html")

    @app.get("/status.css")
    def status_style() -> Response:
        return Response(render_template("status.css"), mimetype="text/css")

    return app


def _explain(error: Exception) -> Response:
    """Our script, and anybody without the token, gets the bare cause. Others get a page."""
    cause, code = str(error), 503 if isinstance(error, OSError) else 400
    if isinstance(error, HTTPException):
        cause, code = error.description or "", error.code or 500
    if code == 403 or request.headers.get("X-Requested-With") == "fetch":
        return Response(cause, code, mimetype="text/plain")
    return Response(render_template("error.html", cause=cause), code)
