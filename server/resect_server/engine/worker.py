"""The one thread that touches the model. Long jobs take turns, and let short ones in between their passes."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from resect_server.errors import Busy, Cancelled, Unavailable
from resect_server.progress import Report, silent

QUEUE_LIMIT = 32


@dataclass(frozen=True)
class Caller:
    """Whoever waits for a job."""

    is_waiting: Callable[[], bool] = lambda: True
    report: Report = silent
    identity: str = ""


@dataclass(frozen=True)
class Job:
    """`pause` lets readers in, and raises if the job should end. Call it only with the resident weights in place."""

    pause: Callable[[], None]
    report: Report
    caller: str


_current_job: ContextVar[tuple[Job, list[Callable[[], None]]]] = ContextVar("current_job")
"""The job that this thread is running, and its deferred callbacks."""


def pause_current_job() -> None:
    """Calls `pause` of the job that this thread is running, if there is one."""
    if current := _current_job.get(None):
        current[0].pause()


def defer_to_caller(callback: Callable[[], None]) -> None:
    """Runs `callback` on the caller's thread once the current job has succeeded, or at once outside a job.

    The caller waits for it and gets its exception, while the model worker thread goes on to the next job.
    """
    if current := _current_job.get(None):
        current[1].append(callback)
    else:
        callback()


class Worker:
    def __init__(self) -> None:
        self._short: deque[Callable[[], None]] = deque()
        self._long: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="model", daemon=True)
        self._thread.start()

    @property
    def has_waiting_jobs(self) -> bool:
        """Whether a long job is queued behind the running one."""
        return bool(self._long)

    def run[Result](self, work: Callable[[Job], Result], caller: Caller, *, short: bool = False) -> Result:
        """Waits for the work's result. Short work must not commit."""
        future: Future[Result] = Future()
        job = Job(partial(self._pause, caller, short), caller.report, caller.identity)
        deferred_callbacks: list[Callable[[], None]] = []

        def perform() -> None:
            try:
                job.pause()
                with _current_job.set((job, deferred_callbacks)):
                    future.set_result(work(job))
            except Exception as error:
                future.set_exception(error)

        queue = self._short if short else self._long
        with self._changed:
            if self._stopping:
                raise Unavailable("the daemon is stopping")
            if len(queue) >= QUEUE_LIMIT:
                raise Busy(f"{QUEUE_LIMIT} requests are already waiting: try again later")
            queue.append(perform)
            self._changed.notify()
        result = future.result()
        for callback in deferred_callbacks:
            callback()
        return result

    def stop(self) -> None:
        """Ends each job at its next pause. A commit has none, so it runs to its end."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _pause(self, caller: Caller, short: bool) -> None:
        if not short:
            # Only those already waiting, so that a steady stream of readers cannot starve the job.
            for _ in range(len(self._short)):
                self._short.popleft()()
        if self._stopping:
            raise Unavailable("the daemon is stopping; this request changed nothing")
        if not caller.is_waiting():
            raise Cancelled("the call was cancelled or passed its deadline, and changed nothing")

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._short or self._long or self._stopping)
                if not self._short and not self._long:
                    return
                perform = (self._long or self._short).popleft()
            perform()
