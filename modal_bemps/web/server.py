"""The server: where it listens, whom it lets in, and the Flask application behind it."""

import html
import ipaddress
import logging
import secrets
import socket
import tempfile
import webbrowser
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Self
from urllib.parse import unquote, urlsplit

import waitress
from flask import Flask, Response, abort, render_template, request
from jinja2 import ChoiceLoader, PackageLoader
from werkzeug.exceptions import HTTPException

from modal_bemps.campaign import browsing
from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.engines import check_device
from modal_bemps.campaign.report import TEMPLATE_GLOBALS
from modal_bemps.rows.words import word_offsets
from modal_bemps.web import context
from modal_bemps.web.directions import right_to_left_lines
from modal_bemps.web.progress import MAX_UPLOAD_BYTES, progress_screen
from modal_bemps.web.screens import SCREENS
from modal_bemps.web.worker import Worker

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8750
MAX_REQUEST_BYTES = 256_000

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_EVERY_ADDRESS = ("0.0.0.0", "::", "")
_REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={link}">
<a href="{link}">Open the labelling page</a>
"""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # So that the back button shows the campaign as it is now.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server:
    """The campaign's pages, and the process that keeps its model up to date."""

    def __init__(
        self,
        campaign: Campaign,
        host: str,
        port: int | None,
        device: str,
        public_url: str | None = None,
    ) -> None:
        check_device(device)
        public = _checked_url(public_url) if public_url is not None else ""
        listener = _listen(host, port)
        port = listener.getsockname()[1]
        token = secrets.token_urlsafe(24)
        name = socket.gethostname() if host in _EVERY_ADDRESS else host
        own = f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
        self.link = f"{public or own}/?token={token}"
        if public:
            logger.warning("Point the proxy at %s.", own)
        if host not in _LOOPBACK:
            logger.warning(
                "There is no TLS, so anybody on the network can read the link and the rows. Use "
                "this only on a network that you trust, or else an SSH tunnel."
            )
        self._cleanup = ExitStack()
        self._worker = Worker(campaign.folder, device)
        guard = Guard(token, port, name, takes_any_address=host not in _LOOPBACK, public_url=public)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of any wait at all.
        self._server = waitress.create_server(
            create_app(campaign, self._worker, guard),
            sockets=[listener],
            url_prefix=unquote(urlsplit(public).path),  # The proxy may strip it or not.
            threads=8,
            max_request_body_size=MAX_UPLOAD_BYTES,
        )

    def __enter__(self) -> Self:
        """Start the first round."""
        self._worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the model, and free the port."""
        self._worker.stop()
        self._server.close()
        self._cleanup.close()

    def open_in_browser(self) -> None:
        """Open the link through a private file, since other users can read a command line."""
        private = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="modal-bemps-"))
        file = Path(private, "open.html")
        file.touch(0o600)
        file.write_text(_REDIRECT.format(link=html.escape(self.link)), "utf-8")
        # In a thread, since a text browser would wait for the server.
        Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()

    def run(self) -> None:
        """Answer requests until Ctrl-C."""
        self._server.run()


@dataclass(frozen=True)
class Guard:
    """Lets in only those who have the link, and only from the server's own pages.

    The link's token is kept in a cookie, whose name has the port since cookies ignore ports.
    """

    token: str
    port: int
    host_name: str
    takes_any_address: bool
    public_url: str = ""
    """Where a reverse proxy offers the pages."""

    def check(self) -> None:
        """Refuse the request, unless it has the token and comes by our name from our pages."""
        if not self._is_our_host(urlsplit(f"//{request.host}").hostname or ""):
            abort(403, "This server doesn't go by that name. Use the link that it printed.")
        origin = request.headers.get("Origin")
        if origin is not None and not self._is_our_origin(origin):
            abort(403, "This request comes from another site.")
        tokens = [request.args.get("token"), request.cookies.get(self._cookie)]
        if not any(map(self._is_token, tokens)):
            abort(403, "Open the link that modal-bemps serve printed. It is new at every start.")

    def finish(self, response: Response) -> Response:
        """Add the headers that keep users' text from acting, and the cookie."""
        response.headers.update(_HEADERS)
        if self._is_token(request.args.get("token")):
            response.set_cookie(
                self._cookie,
                self.token,
                path=f"{request.script_root}/",  # Other users' servers may share the proxy's name.
                secure=self.public_url.startswith("https:"),
                httponly=True,
                samesite="Lax",
            )
        return response

    @property
    def _cookie(self) -> str:
        return f"token-{self.port}"

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), self.token.encode())

    def _is_our_origin(self, origin: str) -> bool:
        given = urlsplit(origin)
        public = urlsplit(self.public_url)
        is_public = bool(self.public_url) and given[:2] == public[:2]
        return is_public or given.netloc == request.host

    def _is_our_host(self, name: str) -> bool:
        """Tell whether a request may name this host.

        Another site can point its own name at us, but can't make a browser send an address.
        """
        if name == urlsplit(self.public_url).hostname:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or self.takes_any_address
        except ValueError:
            return name in ("localhost", self.host_name.lower())


def create_app(campaign: Campaign, worker: Worker, guard: Guard) -> Flask:
    """Return the application for one campaign."""
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.extensions["site"] = context.Site(campaign, worker)
    packages = ("modal_bemps.web", "modal_bemps.campaign")
    app.jinja_loader = ChoiceLoader([PackageLoader(name) for name in packages])
    app.jinja_env.trim_blocks = True
    app.jinja_env.lstrip_blocks = True
    app.jinja_env.globals.update(
        TEMPLATE_GLOBALS,
        campaign_name=campaign.folder.name,
        kind=browsing.outline(campaign.folder).settings.label_kind,
        worker=worker,
        person=context.person,
        this_page=context.this_page,
        way_back=context.way_back,
        last_answer=context.last_answer,
        word_offsets=word_offsets,
        right_to_left_lines=right_to_left_lines,
    )
    app.before_request(guard.check)
    app.after_request(guard.finish)
    for screen in [*SCREENS, progress_screen]:
        app.register_blueprint(screen)
    for error_type in (HTTPException, ValueError, OSError):
        app.register_error_handler(error_type, _explain)
    return app


def _explain(error: Exception) -> Response:
    """Return an error as a page, or as bare text for our script and anybody without the token."""
    if isinstance(error, HTTPException):
        cause = error.description or ""
        code = error.code or 500
    else:
        cause = str(error)
        code = 503 if isinstance(error, OSError) else 400
    if code == 403 or request.headers.get("X-Requested-With") == "fetch":
        return Response(cause, code, mimetype="text/plain")
    return Response(render_template("error.html", cause=cause), code)


def _checked_url(url: str) -> str:
    """Return the address as a browser spells it, without a final slash."""
    parts = urlsplit(url.strip())
    has_more = parts.query or parts.fragment or parts.username
    if parts.scheme not in ("http", "https") or not parts.hostname or has_more:
        raise ValueError(f"--public-url must be like https://example.org/label, got {url!r}.")
    default_port = ":443" if parts.scheme == "https" else ":80"
    host = parts.netloc.lower().removesuffix(default_port)
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"


def _listen(host: str, port: int | None) -> socket.socket:
    """Open the port. With None, that is the default one, or else any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    has_both = host == "::" and socket.has_dualstack_ipv6()
    listen = partial(socket.create_server, family=family, dualstack_ipv6=has_both)
    if port is None:
        with suppress(OSError):
            return listen((host, DEFAULT_PORT))
    try:
        return listen((host, port or 0))
    except (OSError, OverflowError) as error:
        raise OSError(f"Cannot listen on {host}: {error}. Try another --port or --host.") from error
