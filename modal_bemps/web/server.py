"""Listening on a port."""

import logging
import secrets
import socket
from contextlib import suppress
from typing import Self

import waitress

from modal_bemps.campaign.campaign import Campaign
from modal_bemps.campaign.model import check_device
from modal_bemps.web.app import MAX_REQUEST_BYTES, create_app
from modal_bemps.web.guard import Guard
from modal_bemps.web.worker import Worker

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8750

_LOOPBACK, _EVERY_ADDRESS = ("127.0.0.1", "localhost", "::1"), ("0.0.0.0", "::", "")


class Server:
    """The campaign's pages, and the process that keeps its model up to date."""

    def __init__(self, campaign: Campaign, host: str, port: int | None, device: str) -> None:
        check_device(device)
        listener = _listen(host, port)
        port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
        name = socket.gethostname() if host in _EVERY_ADDRESS else host
        self.link = f"http://{f'[{name}]' if ':' in name else name}:{port}/?token={token}"
        if host not in _LOOPBACK:
            logger.warning(
                "There is no TLS, so anybody on the network can read the link and the rows. Use "
                "this only on a network that you trust, or else an SSH tunnel."
            )
        self._worker = Worker(campaign.folder, device)
        guard = Guard(token, port, name, takes_any_address=host not in _LOOPBACK)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of any wait at all.
        self._server = waitress.create_server(
            create_app(campaign, self._worker, guard),
            sockets=[listener],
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

    def run(self) -> None:
        """Answer requests until Ctrl-C."""
        self._server.run()


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, DEFAULT_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, OverflowError) as error:
        raise OSError(f"Cannot listen on {host}: {error}. Try another --port or --host.") from error
