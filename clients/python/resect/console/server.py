"""The process behind `resect console`: the page's files and the gateway, on one loopback socket."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path

import uvicorn
from grpc import StatusCode
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from resect.console.failures import Failure
from resect.console.gateway import METHODS, relay
from resect.console.origins import guarded, is_loopback
from resect.console.upstream import Upstream
from resect.credentials import Credentials
from resect.errors import ResectError

PAGE = Path(__file__).parent / "page"
# Spelt out, since Windows lets any program change what `mimetypes` says of a suffix.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
SHUTDOWN_GRACE_SECONDS = 2


def serve(listen: str, address: str, timeout: float | None, say: Callable[[str], None]) -> None:
    """Runs until it is interrupted. The daemon may come and go meanwhile."""

    async def run(listener: socket.socket) -> None:
        upstream = Upstream(address, timeout, Credentials.from_environment())
        config = uvicorn.Config(
            application(upstream),
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            # Otherwise X-Forwarded-For would replace the address by which the caller's user is looked up.
            proxy_headers=False,
        )
        link = f"http://{listen.rpartition(':')[0]}:{listener.getsockname()[1]}/"
        say(f"The console for {address} is at {link}{upstream.key and f'#key={upstream.key}'}")
        await _Server(config, upstream).serve([listener])

    with _bind(listen) as listener, suppress(KeyboardInterrupt):
        asyncio.run(run(listener))


def application(upstream: Upstream) -> ASGIApp:
    served = {f"/{file.name}": file for file in PAGE.iterdir() if file.suffix in MEDIA_TYPES}
    served |= {"/": PAGE / "index.html", "/plotly.min.js": Path(str(files("plotly") / "package_data/plotly.min.js"))}
    routes = [Route(path, partial(_file, file)) for path, file in served.items()]
    routes += [Route(path, partial(relay, upstream, method), methods=["POST"]) for path, method in METHODS.items()]
    return guarded(Starlette(routes=routes, exception_handlers={404: _no_such_path, 405: _wrong_method}))


class _Server(uvicorn.Server):
    """A page's Watch never ends, so the calls are cancelled first, or stopping would wait for the last tab to close."""

    def __init__(self, config: uvicorn.Config, upstream: Upstream) -> None:
        super().__init__(config)
        self._upstream = upstream

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(SHUTDOWN_GRACE_SECONDS, self._abort_connections)
        await self._upstream.channel.close()
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        """uvicorn would wait without a timeout for a client that stops sending its body or reading its response."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _file(file: Path, _: Request) -> Response:
    return FileResponse(file, media_type=MEDIA_TYPES[file.suffix])


def _no_such_path(*_: object) -> Response:
    return Failure(StatusCode.NOT_FOUND, f"no such path: POST to one of {', '.join(METHODS)}").response()


def _wrong_method(request: Request, _: object) -> Response:
    allowed = "POST" if request.url.path in METHODS else "GET"
    return Failure(StatusCode.UNIMPLEMENTED, f"this path takes {allowed}", http=405).response({"Allow": allowed})


def _bind(listen: str) -> socket.socket:
    host, _, port = listen.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ResectError(f"--listen takes HOST:PORT, not {listen!r}", "CANNOT_LISTEN")
    if not is_loopback(host):
        raise ResectError(
            f"{host} is beyond loopback, and the console has no TLS: run it on your own machine, with --address for "
            "the daemon, or reach it through an SSH tunnel",
            "CANNOT_LISTEN",
        )
    try:
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ResectError(f"cannot listen on {listen}: {error.strerror}", "CANNOT_LISTEN") from error
