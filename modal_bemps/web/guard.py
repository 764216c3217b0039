"""Who may use the server: those who have the link, from its own pages."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from flask import Response, abort, request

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


@dataclass(frozen=True)
class Guard:
    """The link's token is kept in a cookie, whose name has the port since cookies ignore ports."""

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
        if not (
            self._is_token(request.args.get("token"))
            or self._is_token(request.cookies.get(self._cookie))
        ):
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
        given, public = urlsplit(origin), urlsplit(self.public_url)
        is_public = bool(self.public_url) and given[:2] == public[:2]
        return is_public or given.netloc == request.host

    def _is_our_host(self, name: str) -> bool:
        """Another site can point its own name at us, but can't make a browser send an address."""
        if name == urlsplit(self.public_url).hostname:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or self.takes_any_address
        except ValueError:
            return name in ("localhost", self.host_name.lower())
