"""Every call that waits holds a thread. These bounds leave threads for all the others, however many wait."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from resect_server.engine.events import WATCHER_LIMIT
from resect_server.engine.worker import QUEUE_LIMIT
from resect_server.errors import Busy

OPEN_CALLS = {"GetOperation": 64, "CancelOperation": 16, "Export": 16, "UploadCheckpoint": 4, "UploadExamples": 4}
"""For the calls that wait somewhere else than in the engine's queues and watches, which have bounds of their own."""

SPARE_THREADS = 32
THREADS = 2 * QUEUE_LIMIT + WATCHER_LIMIT + sum(OPEN_CALLS.values()) + SPARE_THREADS

_places = {method: threading.Semaphore(count) for method, count in OPEN_CALLS.items()}


@contextmanager
def place_for(method: str) -> Iterator[None]:
    places = _places.get(method) or threading.Semaphore()
    if not places.acquire(blocking=False):
        raise Busy(f"{OPEN_CALLS[method]} {method} calls are already open: try again later")
    try:
        yield
    finally:
        places.release()
