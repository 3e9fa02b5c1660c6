"""Prometheus metrics. They hold counts and times, and nothing of any request."""

import shutil
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry, Counter, Gauge, Histogram, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from resect_server.engine.engine import Engine
from resect_server.engine.history import status
from resect_server.errors import StartError, Unauthenticated, Unavailable
from resect_server.rpc.access import Access, Security, host_and_port

SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 120, 300, 900, 3600)

CALLS = Counter("resect_calls", "Calls that have ended.", ["method", "outcome"], registry=None)
CALL_SECONDS = Histogram(
    "resect_call_seconds", "Calls' times, queue and all.", ["method"], buckets=SECONDS, registry=None
)
CALLS_OPEN = Gauge("resect_calls_open", "Calls that wait or run.", ["method"], registry=None)


class EngineCollector(Collector):
    """Nothing that it reads waits for the model."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            resident = self._engine.resident
        except Unavailable:
            resident = None
        yield GaugeMetricFamily("resect_ready", "1 once the model is served.", resident is not None)
        if resident is None:
            return
        now, ledger = status(resident), resident.ledger
        tasks = sum(record.total - record.finished for record in ledger.operations.unfinished())
        for name, meaning, value in (
            ("revision", "The revision that is served.", now.revision),
            ("active_edits", "Edits in the weights.", len(now.active_ablation_ids)),
            ("revived_edits", "Active edits whose target is back.", len(now.revived_ablation_ids)),
            ("damage_budget_left_percent", "What neutral perplexity may still rise.", now.damage_budget_left_pct),
            ("tasks_waiting", "Tasks of operations that have no outcome yet.", tasks),
            (
                "memory_behind",
                "1 while the overlap memory is out of step.",
                bool(now.memory) and resident.index.is_behind,
            ),
            ("state_free_bytes", "Room on the state folder's disk.", shutil.disk_usage(ledger.folder).free),
        ):
            yield GaugeMetricFamily(f"resect_{name}", meaning, value)


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """A scrape is not worth a line."""


@contextmanager
def exposing(engine: Engine, listen: str, security: Security) -> Iterator[str]:
    """Serves the metrics over HTTP with the gRPC port's TLS and tokens, and yields the address.

    Without those, any local user may read them: Prometheus runs as a user of its own, who must not be an editor.
    """
    host, port = host_and_port("--metrics", listen)
    access, registry = Access(security, host), CollectorRegistry()
    for collector in (CALLS, CALL_SECONDS, CALLS_OPEN, PROCESS_COLLECTOR, EngineCollector(engine)):
        registry.register(collector)
    scrape = make_wsgi_app(registry)

    def guarded(request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        try:
            access.holder(request.get("HTTP_AUTHORIZATION", ""))
        except Unauthenticated:
            respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
            return []
        return list(scrape(request, respond))

    class Listener(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def finish_request(self, *connection: Any) -> None:
            with suppress(OSError):  # A caller that leaves, or fails the handshake.
                super().finish_request(*connection)

    try:
        tls = _tls(security)
        server = Listener((host.strip("[]"), port), _Handler)
    except OSError as error:
        raise StartError(f"cannot serve metrics on {listen}: {error}") from error
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.set_app(guarded)
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    try:
        yield f"{host}:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def _tls(security: Security) -> ssl.SSLContext | None:
    if not security.cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(security.cert, security.key)
    if security.client_ca:
        context.load_verify_locations(security.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
