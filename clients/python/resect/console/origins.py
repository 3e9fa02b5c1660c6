"""Keeps other sites out. A browser will send requests to loopback for any page that is open in it."""

import ipaddress
from urllib.parse import urlsplit

from grpc import StatusCode
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from resect.console.failures import Failure

POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "connect-src 'self'",
    "img-src 'self'",
    # Plotly styles its own elements, and a signed report carries its style sheet in it.
    "style-src 'self' 'unsafe-inline'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    """By its spelling alone: whoever owns any other name can point it at this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def objection(method: str, headers: Headers) -> str:
    """Why a request is refused. Browsers name the Origin of every POST; curl names none, and needs none."""
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        return "the Host header must be localhost or a loopback address"
    foreign = method == "POST" and headers.get("sec-fetch-site", "same-origin") != "same-origin"
    if foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
        return "another site may not call this console"
    return ""


def guarded(app: ASGIApp) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        cause = objection(scope["method"], Headers(scope=scope))
        answer = Failure(StatusCode.PERMISSION_DENIED, cause, "FOREIGN_ORIGIN").response() if cause else app
        await answer(scope, receive, with_headers)

    return checked
