"""Listening on a port."""

import html
import logging
import secrets
import socket
import tempfile
import webbrowser
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Self
from urllib.parse import unquote, urlsplit

import waitress

from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.engines import check_device
from modal_bemps.web.app import MAX_REQUEST_BYTES, create_app
from modal_bemps.web.guard import Guard
from modal_bemps.web.worker import Worker

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8750

_LOOPBACK, _EVERY_ADDRESS = ("127.0.0.1", "localhost", "::1"), ("0.0.0.0", "::", "")
_REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={link}">
<a href="{link}">Open the labelling page</a>
"""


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
        port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
        name = socket.gethostname() if host in _EVERY_ADDRESS else host
        own = f"http://{f'[{name}]' if ':' in name else name}:{port}"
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
            max_request_body_size=MAX_REQUEST_BYTES,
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


def _checked_url(url: str) -> str:
    """Return the address as a browser spells it, without a final slash."""
    parts = urlsplit(url.strip())
    has_more = parts.query or parts.fragment or parts.username
    if parts.scheme not in ("http", "https") or not parts.hostname or has_more:
        raise ValueError(f"--public-url must be like https://example.org/label, got {url!r}.")
    host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"


def _listen(host: str, port: int | None) -> socket.socket:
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
