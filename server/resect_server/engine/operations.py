"""Runs operations, one task at a time, so that other callers' work goes in between."""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import structlog
from pydantic import TypeAdapter

from resect_server.engine.batch import AblateTasks, update_outcome
from resect_server.engine.evaluate import EvaluateTasks
from resect_server.engine.events import Events
from resect_server.engine.history import paged
from resect_server.engine.outcomes import Operation, Outcome, Tasks
from resect_server.engine.requests import (
    MAX_PAGE,
    AblateBatchRequest,
    OperationRequest,
    PageRequest,
    Repeatable,
    Request,
)
from resect_server.engine.resident import Resident
from resect_server.engine.worker import QUEUE_LIMIT, Caller, Job, Worker
from resect_server.errors import Busy, Cancelled, InvalidRequest, ResectError, StorageFailed, Unavailable, understood
from resect_server.ledger.operations import OperationRecord

TASKS: dict[str, type[Tasks]] = {"ablate": AblateTasks, "evaluate": EvaluateTasks}
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1.0, 60.0

_OUTCOME = TypeAdapter(Outcome)
log = structlog.get_logger()


@dataclass(frozen=True)
class OperationPage:
    revision: int
    operations: tuple[Operation, ...]
    next_page_token: str


class Operations:
    """They run in the order in which they came, and those left unfinished go on as soon as this exists."""

    def __init__(self, resident: Resident, worker: Worker, events: Events) -> None:
        self._resident, self._table, self._worker, self._events = resident, resident.ledger.operations, worker, events
        self._changed = threading.Condition()
        self._cancelling: set[str] = set()
        self._running = ""
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="operations", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join()

    def begin(self, kind: str, request: Repeatable, tasks: Sequence[Request], caller: Caller) -> Operation:
        body = copy.replace(request, request_id="").body_hash
        is_read_only = not isinstance(request, AblateBatchRequest) or request.validate_only
        with self._changed:
            if first := self._table.begun_by(request.request_id):
                if first.body_hash == body:
                    return _described(first)
                if first.body_hash or first.kind != kind:
                    raise InvalidRequest("request_id: it was already used for a different request")
                # A purge has deleted the body hash. A request that changes no weights can safely run again.
                if not is_read_only:
                    raise InvalidRequest(
                        f"request_id: it was already used for the operation {first.name}, whose body hash a purge has "
                        "deleted. Nothing was queued: get that operation by name, or send a new request_id"
                    )
            waiting = self._table.unfinished()
            for same in (record for record in waiting if record.body_hash == body):
                return _described(same)
            if len(waiting) >= QUEUE_LIMIT:
                raise Busy(f"{QUEUE_LIMIT} operations are already waiting: try again later")
            requests = [task.model_dump_json(exclude_defaults=True) for task in tasks]
            name = self._table.add(kind, request.request_id, body, caller.identity, requests)
            self._changed.notify_all()
            return _described(self._table.get(name))

    def get(self, request: OperationRequest) -> Operation:
        def has_news() -> bool:
            record = self._table.get(request.name)
            return record.done or record.finished > request.first_outcome or self._stopping

        with self._changed:
            self._changed.wait_for(has_news, request.wait_seconds)
        record = self._table.get(request.name)
        count = max(0, min(MAX_PAGE, record.finished - request.first_outcome))
        outcomes = self._table.outcomes(record.name, request.first_outcome, count)
        parsed = map(_OUTCOME.validate_json, outcomes)
        update = partial(update_outcome, self._resident) if record.kind == "ablate" else copy.copy
        return _described(record, tuple(map(update, parsed)))

    def page(self, request: PageRequest) -> OperationPage:
        rows = [(record.position, record) for record in self._table.page(request.after, request.size + 1)]
        records, token = paged(rows, request.size)
        return OperationPage(self._resident.revision.number, tuple(map(_described, records)), token)

    def cancel(self, name: str) -> Operation:
        """Returns once no task of it runs, so that the answer is final."""
        with self._changed:
            self._cancelling.add(self._table.get(name).name)
            try:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._running != name)
                self._table.cancel(name)
            finally:
                self._cancelling.discard(name)
                self._changed.notify_all()
        return _described(self._table.get(name))

    def _serve(self) -> None:
        seconds = FIRST_RETRY_SECONDS
        while not self._stopping:
            try:
                if record := self._next():
                    self._run(record)
                seconds = FIRST_RETRY_SECONDS
            except Exception as error:
                # The task is still stored, and is tried again.
                if not isinstance(error, Cancelled) and not self._stopping:
                    log.warning("an operation is held up", operation=self._running, error=type(error).__name__)
                    with self._changed:
                        self._changed.wait_for(lambda: self._stopping or self._cancelling, seconds)
                    seconds = min(2 * seconds, LAST_RETRY_SECONDS)

    def _next(self) -> OperationRecord | None:
        with self._changed:
            self._running = ""
            self._changed.notify_all()
            while not self._stopping:
                waiting = [] if self._resident.settings.monitor_only else self._table.unfinished()
                for record in (record for record in waiting if record.name not in self._cancelling):
                    self._running = record.name
                    return record
                self._changed.wait()
        return None

    def _run(self, record: OperationRecord) -> None:
        def wanted() -> bool:
            return record.name not in self._cancelling and not self._stopping

        @lru_cache(maxsize=1)
        def get_handler(_purged_ids: frozenset[str]) -> Tasks:
            """A handler caches results for later tasks. Those from before a purge may contain the purged text."""
            earlier_outcomes = list(map(_OUTCOME.validate_json, self._table.outcomes(record.name)))
            return TASKS[record.kind](self._resident, earlier_outcomes)

        caller = Caller(wanted, self._events.reporter(record.request_id), record.caller)
        for index in range(record.finished, record.total):
            self._worker.run(partial(self._perform, record.name, index, get_handler), caller)
            with self._changed:
                self._changed.notify_all()

    def _perform(self, name: str, index: int, get_handler: Callable[[frozenset[str]], Tasks], job: Job) -> None:
        """On the model's thread to the end, so that no purge comes between a result and its being stored."""
        handler = get_handler(self._resident.purged)
        if not (tasks := self._table.get_consecutive_tasks(name, index, handler.ahead)):
            # A purge has deleted the task and stored its outcome.
            self._table.mark_finished(name, index)
            return
        try:
            outcome = handler.perform(index, tasks, job)
        except Exception as raised:
            error = understood(raised)
            if isinstance(error, Cancelled | Unavailable | StorageFailed):
                raise
            if isinstance(error, ResectError):
                outcome = Outcome(index, error.reason, str(error))
            else:
                log.error("unexpected error", operation=name, error=type(error).__name__)
                outcome = Outcome(index, ResectError.reason, f"the task failed with {type(error).__name__}")
        self._table.finish(name, index, _OUTCOME.dump_json(outcome).decode())


def _described(record: OperationRecord, outcomes: tuple[Outcome, ...] = ()) -> Operation:
    state = (record.done, bool(record.cancelled), record.total, record.finished)
    return Operation(record.name, record.kind, *state, record.create_time, outcomes)
