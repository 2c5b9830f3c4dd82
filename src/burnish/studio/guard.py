"""Let only the studio's own page, in a browser that was given the token, reach the studio."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_COOKIE = "burnish_studio"
_HEADERS = {
    # Vue compiles its templates in the page, hence `unsafe-eval`.
    "Content-Security-Policy": "default-src 'self'; script-src 'self' 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; "
    "form-action 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def prefix_of(token: str) -> str:
    """Where the pages are. A browser sends a host's cookies to all its ports, but only for the cookie's own path."""
    return "/" + hashlib.sha256(token.encode()).hexdigest()[:16]


class Guard:
    """Wraps an app that is mounted at `prefix_of(token)`. `names` are those of this machine, besides localhost."""

    def __init__(self, app: ASGIApp, token: str, names: Collection[str]) -> None:
        self.app, self._token, self._names = app, token, {"localhost", *(name.lower() for name in names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer: ASGIApp | None = None if scope["type"] == "lifespan" else self._own_answer(HTTPConnection(scope))
        if answer and scope["type"] == "websocket":
            answer = WebSocketClose(1008)
        await (answer or self.app)(scope, receive, send_with_headers)

    def _own_answer(self, request: HTTPConnection) -> Response | None:
        headers, only_reads = request.headers, request.scope.get("method") in ("GET", "HEAD")
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(host):
            return PlainTextResponse("The studio does not answer to this name. See `--allowed_hosts`.", 403)
        if origin not in (f"http://{host}", f"https://{host}", *[None] * only_reads):
            return PlainTextResponse("Only the studio's own page may ask for this.", 403)
        if self._is_token(request.query_params.get("token")):
            return self._welcome()
        if not self._is_token(request.cookies.get(_COOKIE)):
            return PlainTextResponse("Open the address that `burnish studio` printed, with its token.", 401)
        # To a cookie, another port of this host is the same site.
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return PlainTextResponse("Another site cannot open the studio. Use the address that it printed.", 403)
        return None

    def _is_own(self, host: str) -> bool:
        """Another site can point its name at this machine, but cannot pass for an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ipaddress.ip_address(name) is not None
        except ValueError:
            return False

    def _is_token(self, given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), self._token.encode())

    def _welcome(self) -> Response:
        """A page and not a redirect, which would still count as coming from wherever the link was."""
        prefix = prefix_of(self._token)
        page = f'<!doctype html><link rel="icon" href="data:,"><meta http-equiv="refresh" content="0; url={prefix}/">'
        response = HTMLResponse(page, headers={"Cache-Control": "no-store"})
        response.set_cookie(_COOKIE, self._token, path=prefix, httponly=True, samesite="strict")
        return response
