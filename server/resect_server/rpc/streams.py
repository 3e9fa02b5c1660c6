"""Concurrency limits for file transfers. A stalled client loses its slot when another call needs it."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc

from resect_server.errors import Busy, Cancelled

STALL_TIMEOUT_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.1


@dataclass(eq=False)
class Stream:
    """`blocked_since` is the monotonic time at which the current wait for the client began, if there is one."""

    context: grpc.ServicerContext
    blocked_since: float | None = None

    def send[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Wraps a response stream. gRPC requests the next item once flow control has accepted the previous one."""
        for item in items:
            self.blocked_since = time.monotonic()
            yield item
            self.blocked_since = None

    def receive[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """Wraps a request stream. Raises `Cancelled` if the call ends before the client has closed the stream."""
        self.blocked_since = time.monotonic()
        try:
            for item in items:
                self.blocked_since = None
                yield item
                self.blocked_since = time.monotonic()
        except grpc.RpcError:
            raise Cancelled("the upload was cancelled") from None
        self.blocked_since = None
        if not self.context.is_active():
            raise Cancelled("the upload was cancelled")


class StreamPool:
    """Admits `capacity` streams. Further calls wait for a slot, and `limits.OPEN_CALLS` bounds their number."""

    def __init__(self, method: str, capacity: int) -> None:
        self._method, self._capacity = method, capacity
        self._streams: set[Stream] = set()
        self._released = threading.Condition()

    @contextmanager
    def acquire_slot(self, context: grpc.ServicerContext) -> Iterator[Stream]:
        """Raises `Busy` if no stream ends or stalls within twice STALL_TIMEOUT_SECONDS."""
        stream, deadline = Stream(context), time.monotonic() + 2 * STALL_TIMEOUT_SECONDS
        with self._released:
            while len(self._streams) >= self._capacity:
                if not context.is_active():
                    raise Cancelled("the call was cancelled while it waited for a slot")
                now = time.monotonic()
                if not self._cancel_stalled_stream(now) and now > deadline:
                    raise Busy(f"{self._capacity} {self._method} calls are in progress: try again later")
                self._released.wait(POLL_INTERVAL_SECONDS)
            self._streams.add(stream)
        try:
            yield stream
        finally:
            with self._released:
                self._streams.remove(stream)
                self._released.notify()

    def _cancel_stalled_stream(self, now: float) -> bool:
        """Cancels the stream that has been blocked longest, if that exceeds the timeout. Returns whether it did."""
        durations = {stream: now - (stream.blocked_since or now) for stream in self._streams}
        oldest = max(durations, key=durations.__getitem__)
        if is_stalled := durations[oldest] >= STALL_TIMEOUT_SECONDS:
            oldest.context.cancel()
        return is_stalled


EXPORTS = StreamPool("Export", 8)
CHECKPOINT_UPLOADS = StreamPool("UploadCheckpoint", 2)
EXAMPLE_UPLOADS = StreamPool("UploadExamples", 2)
