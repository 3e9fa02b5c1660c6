"""The daemon's life: take the state folder, listen, load, serve, stop."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import structlog

from resect_server.engine.engine import Engine
from resect_server.engine.history import status as status_of
from resect_server.engine.overlap import OverlapIndex
from resect_server.engine.resident import Settings
from resect_server.rpc.access import Security
from resect_server.rpc.metrics import exposing
from resect_server.rpc.server import Server

CATCH_UP_SECONDS = 5.0

log = structlog.get_logger()


@contextmanager
def serving(settings: Settings, listen: str, security: Security | None = None, metrics: str = "") -> Iterator[str]:
    """Yields the address once the model is served. On leaving, a commit in flight ends and other work is dropped."""
    with ExitStack() as stopping:
        engine = Engine(settings)
        stopping.callback(engine.close)
        server = Server(engine, listen, security or Security())
        stopping.callback(server.stop)
        stopping.callback(engine.stop)
        stopping.callback(server.set_serving, False)
        exposed = metrics and stopping.enter_context(exposing(engine, metrics, security or Security()))
        log.info("listening", address=server.address, metrics=exposed or None)
        publish = engine.events.reporter("")

        def report(stage: str, fraction: float) -> None:
            publish(stage, fraction)
            log.info(stage, done=f"{fraction:.0%}")

        engine.load(report)
        status = status_of(engine.resident)
        if not settings.monitor_only:
            stopping.enter_context(_catching_up(engine.resident.index))
        server.set_serving(True)
        engine.events.announce(status.revision)
        log.info("serving", address=server.address, model=status.model, device=status.device, revision=status.revision)
        yield server.address


@contextmanager
def _catching_up(index: OverlapIndex) -> Iterator[None]:
    """Polls the store, so that an outage is reported, and the store is updated after it, without any call."""
    stopped = threading.Event()

    def keep_up() -> None:
        while not stopped.wait(CATCH_UP_SECONDS):
            index.catch_up()

    threading.Thread(target=keep_up, name="catching up", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
