"""Lets a request through only if it has the viewer's token."""

import hashlib
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Vue compiles its templates in the browser, which needs 'unsafe-eval'.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = "Open the whole address that `tilestream view` printed, including its token."
_OTHER_SITE = "Another site may not use the viewer."


class TokenGuard:
    """Wraps the whole application, including its static files and websocket. `extras` is added to each scope."""

    def __init__(self, app: ASGIApp, extras: Scope) -> None:
        self._app, self._extras = app, extras
        self.token = secrets.token_urlsafe(24)
        # All ports of a host share their cookies, and a forwarded port may have another number than ours.
        self._cookie = f"tilestream-{hashlib.sha256(self.token.encode()).hexdigest()[:12]}"
        self._single_use: str | None = None

    def single_use_token(self) -> str:
        """A token for the command that starts a browser, because every user of a machine can read its arguments."""
        self._single_use = secrets.token_urlsafe(24)
        return self._single_use

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        origin, given = connection.headers.get("origin"), connection.query_params.get("token", "")
        # A browser also sends the cookie for a page from another port of localhost.
        if origin is not None and origin.partition("://")[2] != connection.headers.get("host"):
            return await _refuse(403, _OTHER_SITE, scope, receive, send)
        is_in_query = _equals(given, self.token)
        if self._single_use and _equals(given, self._single_use):
            is_in_query, self._single_use = True, None
        if not (is_in_query or _equals(connection.cookies.get(self._cookie, ""), self.token)):
            return await _refuse(401, _NO_TOKEN, scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if is_in_query:
                    # With Strict, a view's link would be refused when it is clicked in a mail or a chat.
                    headers.append("Set-Cookie", f"{self._cookie}={self.token}; Path=/; HttpOnly; SameSite=Lax")
            await send(message)

        await self._app({**scope, **self._extras}, receive, send_with_headers)


def _equals(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


async def _refuse(status: int, reason: str, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})  # Before the handshake, the server answers this with 403.
    else:
        await PlainTextResponse(reason, status)(scope, receive, send)
