"""Progress and new revisions, for whoever watches."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from resect_server.errors import Busy, Unavailable
from resect_server.progress import Report

WATCHER_LIMIT = 64
BACKLOG = 1024
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Progress:
    request_id: str
    stage: str
    fraction: float


@dataclass(frozen=True)
class Event:
    revision: int | None
    progress: Progress | None = None


class Events:
    """A watcher that falls behind by more than the backlog loses the oldest events. It never holds up the model."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._watchers: dict[object, tuple[str, deque[Event]]] = {}
        self._revision: int | None = None
        self._closed = False
        self.loading = Progress("", "starting", 0.0)

    def reporter(self, request_id: str) -> Report:
        return lambda stage, fraction: self._publish(Progress(request_id, stage, fraction))

    def announce(self, revision: int) -> None:
        with self._changed:
            self._revision = revision
            self._publish(None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def watch(self, request_id: str, is_waiting: Callable[[], bool]) -> Iterator[Event]:
        key = object()
        with self._changed:
            if len(self._watchers) >= WATCHER_LIMIT:
                raise Busy(f"{WATCHER_LIMIT} watches are already open")
            first = Event(self._revision, self.loading if self._revision is None and not request_id else None)
            backlog = deque([first], maxlen=BACKLOG)
            self._watchers[key] = request_id, backlog
        try:
            while is_waiting():
                with self._changed:
                    self._changed.wait_for(lambda: backlog or self._closed, POLL_SECONDS)
                    if self._closed and not backlog:
                        raise Unavailable("the daemon is stopping")
                while backlog:
                    yield backlog.popleft()
        finally:
            with self._changed:
                del self._watchers[key]

    def _publish(self, progress: Progress | None) -> None:
        with self._changed:
            if progress and self._revision is None:
                self.loading = progress
            for request_id, backlog in self._watchers.values():
                if progress is None or request_id in ("", progress.request_id):
                    backlog.append(Event(self._revision, progress))
            self._changed.notify_all()
