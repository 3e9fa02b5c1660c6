"""The index of active edits' forget vectors, kept in step with the ledger."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, cast

import structlog
from torch import Tensor

from resect_memory import Match, MemoryUnavailable, OverlapMemory, Record, SharedMemory, Vector
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.interpreter import Interpreter
from resect_server.elicit.kinds import KINDS, get_token_limit
from resect_server.elicit.kinship import labels, similarities
from resect_server.elicit.knowledge import Target
from resect_server.elicit.segmentation import split_words
from resect_server.elicit.vectors import NameSpace, raw_vectors
from resect_server.engine.requests import AblateRequest
from resect_server.engine.worker import defer_to_caller, pause_current_job
from resect_server.errors import Unavailable
from resect_server.ledger.records import Overlap
from resect_server.ledger.store import Ledger
from resect_server.model.network import View

OVERLAP_SIMILARITY = 0.5
"""docs/benchmarks.md gives what this catches, and what it refuses wrongly."""

CANDIDATES, SHARED_CANDIDATES = 6, 12
MAX_OVERLAPS = 5
PAST_CONCEPT_CHARACTERS = 200
MAX_ERROR_CHARACTERS = 300
POLL_SECONDS = 0.005
RECOVERY_TIMEOUT_SECONDS = 2.0
"""How long a search waits for a store whose last request timed out. Other long jobs are queued meanwhile."""

log = structlog.get_logger()


class Space(Protocol):
    def unit(self, raw: Tensor) -> Tensor:
        """Raw forget vectors, as vectors whose dot product is their similarity."""


@dataclass(frozen=True)
class Candidate:
    target: Target
    degradation_pct: float
    key: str
    cosine: float


def target_vectors(base: View, target: Target) -> Tensor:
    """[names, width], the raw forget vectors of the target and of its aliases."""
    return raw_vectors(base, labels(target))


class OverlapIndex:
    """The ledger keeps raw vectors, so the index survives a new calibration as well as a new backend.

    The store is called only from background threads, one at a time, and never from the model worker thread.
    Any thread may use `catch_up`, `is_behind` and `error_message`. The rest is for the model worker thread.
    """

    def __init__(self, memory: OverlapMemory, ledger: Ledger, space: Space, active: Collection[str]) -> None:
        self.name = memory.name
        self._memory, self._ledger, self._space = memory, ledger, space
        self._shared = memory if isinstance(memory, SharedMemory) else None
        self._using = threading.Lock()
        self._active = frozenset(active)
        self._vectors = {key: self._unit(ledger.vector(key)) for key in active}
        self._stored: frozenset[str] | None = None
        """The keys that the store holds, if that is known."""
        self._error: Exception | None = None
        """Why the last request to the store failed, if it did."""
        defer_to_caller(self.catch_up)

    @property
    def is_behind(self) -> bool:
        return self._stored != self._active

    @property
    def error_message(self) -> str:
        """Why the store is unavailable. Empty while it works."""
        return _describe_error(error) if (error := self._error) else ""

    def follow(self, active: Collection[str]) -> None:
        """Called after a commit, which no failure can undo. A store that is known to be down is not waited for."""
        self._active = frozenset(active)
        if not self._error:
            defer_to_caller(partial(_wait_and_log_error, self._submit(self._store)))

    def catch_up(self) -> None:
        """Checks the store and updates it. Never raises: an index that is behind catches up before its next use."""
        _wait_and_log_error(self._submit(partial(self._query_store, self._memory.check_health)))

    def rebuild(self) -> None:
        """Drops what the store may still hold of removed edits. The job's caller waits for it, and gets the error."""
        future = self._submit(partial(self._store, anew=True))

        def wait_for_rebuild() -> None:
            try:
                future.result()
            except MemoryUnavailable as error:
                raise Unavailable(f"the overlap memory may still hold a purged edit: purge again. {error}") from error

        defer_to_caller(wait_for_rebuild)

    def overlaps(self, base: View, interpreter: Interpreter, target: Target, raw: Tensor) -> tuple[Overlap, ...]:
        """The active edits close to a target with these [names, width] raw vectors, nearest first."""
        units = self._unit(raw)
        candidates, records = self._search(units, ", ".join([target.text, *target.aliases]))
        candidates = [replace(one, target=_add_subject(one.target, interpreter)) for one in candidates]
        for record in records:
            # Another daemon may have another model, so this one's is asked about its target.
            if other := _target_of(record, base):
                other = _add_subject(other, interpreter)
                cosine = float((units @ self._unit(target_vectors(base, other))[0]).max())
                candidates.append(Candidate(other, record.degradation_pct, record.key, cosine))
        others, cosines = [one.target for one in candidates], [one.cosine for one in candidates]
        scores = similarities(base, cast(NameSpace, self._space), target, others, cosines)
        return _nearest(candidates, scores, OVERLAP_SIMILARITY)

    def near(self, raw: Tensor, least: float) -> tuple[Overlap, ...]:
        """As `overlaps`, by the plain cosine, which needs no language model."""
        candidates, _ = self._search(self._unit(raw), "")
        return _nearest(candidates, [min(1.0, one.cosine) for one in candidates], least)

    def _search(self, units: Vector, names: str) -> tuple[list[Candidate], list[Record]]:
        def query() -> tuple[list[Match], list[Record]]:
            matches = [match for unit in units for match in self._memory.nearest(unit, CANDIDATES)]
            return matches, self._shared.related(names, SHARED_CANDIDATES) if self._shared and names else []

        future = self._submit(partial(self._query_store, query))
        deadline = time.monotonic() + RECOVERY_TIMEOUT_SECONDS
        try:
            while not wait([future], POLL_SECONDS).done:
                pause_current_job()
                if (last_error := self._error) and _is_timeout(last_error) and time.monotonic() > deadline:
                    raise MemoryUnavailable(str(last_error))
            matches, records = future.result()
        except MemoryUnavailable as error:
            raise Unavailable(f"overlap cannot be checked, so nothing was changed. {error}") from error
        finally:
            future.cancel()
        cosines = {match.key: match.similarity for match in sorted(matches, key=lambda m: m.similarity)}
        return [Candidate(*self._past(key), key, cosine) for key, cosine in cosines.items()], records

    def _submit[Result](self, request: Callable[[], Result]) -> Future[Result]:
        """Runs `request` on a daemon thread. An executor's thread would delay the process's exit during an outage."""
        future: Future[Result] = Future()
        earlier_error = self._error

        def run_request() -> None:
            with self._using:
                if not future.set_running_or_notify_cancel():
                    return
                # Requests queued behind one that timed out fail with it, so that their timeouts do not add up.
                if (last_error := self._error) and last_error is not earlier_error and _is_timeout(last_error):
                    future.set_exception(MemoryUnavailable(str(last_error)))
                    return
                try:
                    result = request()
                except Exception as error:
                    self._stored, self._error = None, error
                    future.set_exception(error)
                else:
                    self._error = None
                    future.set_result(result)

        threading.Thread(target=run_request, name="overlap memory", daemon=True).start()
        return future

    def _query_store[Result](self, query: Callable[[], Result]) -> Result:
        """Updates the store first. One that was up to date is refilled after an error, since it may have lost data."""
        can_retry = self._stored is not None
        try:
            self._store()
            return query()
        except MemoryUnavailable as error:
            if not can_retry or error.is_timeout:
                raise
        self._store(anew=True)
        return query()

    def _store(self, anew: bool = False) -> None:
        active, stored = self._active, None if anew else self._stored
        if stored == active:
            return
        self._stored = None
        self._vectors = {key: self._vector(key) for key in active}
        if stored is None:
            self._memory.reset(self._vectors)
        else:
            for key in stored - active:
                self._memory.remove(key)
            for key in active - stored:
                self._memory.add(key, self._vectors[key])
        if self._shared:
            self._shared.share(active, self._record)
        self._stored, self._error = active, None

    def _past(self, key: str) -> tuple[Target, float]:
        """An edit's target, and the per cent that it added to neutral perplexity."""
        edit = self._ledger.edit(key)
        request, stored = AblateRequest.model_validate_json(edit.request), edit.interpretation
        assert stored
        kind = "concept" if stored.kind == "bias" else stored.kind
        text = stored.subject if kind == "concept" and stored.subject else request.forget_text
        return Target(text, kind, subject=stored.subject), edit.applied.cascade_attempts[-1].degradation_pct

    def _record(self, key: str) -> Record:
        target, degradation_pct = self._past(key)
        text = target.text[:PAST_CONCEPT_CHARACTERS] if target.kind == "passage" else target.text
        return Record(key, target.kind, text, degradation_pct)

    def by_closeness(self, keys: Sequence[str], raw: Tensor) -> list[str]:
        """Edits, nearest to any of the raw vectors first. It needs no store, and so neither does a rollback."""
        units = self._unit(raw)
        return sorted(keys, key=lambda key: -(units @ self._vector(key)).max(initial=-1))

    def _vector(self, key: str) -> Vector:
        known = self._vectors.get(key)
        return self._unit(self._ledger.vector(key)) if known is None else known

    def _unit(self, raw: Tensor) -> Vector:
        return self._space.unit(raw).numpy()


def _wait_and_log_error(future: Future[None]) -> None:
    if error := future.exception():
        log.warning("the overlap memory is behind the ledger", cause=_describe_error(error))


def _describe_error(error: BaseException) -> str:
    """The message of any other exception may quote a target."""
    return str(error)[:MAX_ERROR_CHARACTERS] if isinstance(error, MemoryUnavailable) else type(error).__name__


def _is_timeout(error: Exception) -> bool:
    return isinstance(error, MemoryUnavailable) and error.is_timeout


def _nearest(candidates: Sequence[Candidate], scores: Sequence[float], least: float) -> tuple[Overlap, ...]:
    found = (
        Overlap(one.key, one.target.text[:PAST_CONCEPT_CHARACTERS], score, one.degradation_pct)
        for one, score in zip(candidates, scores, strict=True)
        if score >= least
    )
    return tuple(sorted(found, key=lambda overlap: -overlap.similarity)[:MAX_OVERLAPS])


def _target_of(record: Record, base: View) -> Target | None:
    """None if this daemon could not take it as a target: the record may be of a later release, or made by hand."""
    network, word_count = base.network, len(split_words(record.text))
    if record.kind not in KINDS or word_count < (2 if record.kind == "fact" else 1):
        return None
    fits = len(network.vocabulary.fragment(record.text)) <= get_token_limit(record.kind, network.context)
    return Target(record.text, record.kind) if fits else None


def _add_subject(target: Target, interpreter: Interpreter) -> Target:
    """Another daemon's fact, or one stored before state format 4, comes without its subject."""
    if target.kind != "fact" or target.subject:
        return target
    return replace(target, subject=interpreter.interpret(target.text, Interpretation("fact"))[0].subject)
