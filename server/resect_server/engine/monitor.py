"""Drift, its captures, and the two studies of the current weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pydantic import TypeAdapter

from resect_server.drift.calibration import load_thresholds
from resect_server.drift.compare import Drift, Movement, Snapshot, Thresholds, compare
from resect_server.drift.completions import Completion, complete_words
from resect_server.drift.readings import Reading
from resect_server.drift.sentinels import ENGLISH, Word, named_by, with_own
from resect_server.drift.topology import Topology, Zones, topology, zones_of
from resect_server.drift.triangulation import Triangulation, triangulate
from resect_server.engine.guests import measured
from resect_server.engine.history import paged, request_of
from resect_server.engine.requests import DriftRequest, PageRequest, SentinelsRequest, TriangulateRequest
from resect_server.engine.resident import Resident
from resect_server.engine.worker import Job
from resect_server.errors import DamagedFile, InvalidRequest, StartError, UnknownCapture
from resect_server.evaluation.guard import neutral_clozes
from resect_server.model.network import View

DEEPENED_LANGUAGES = 2


@dataclass(frozen=True)
class Capture:
    name: str
    create_time: datetime
    revision: int
    weights_digest: str
    baseline: str
    overall: Movement
    alert_count: int
    should_stop: bool


@dataclass(frozen=True)
class StoredCapture:
    capture: Capture
    words: tuple[Word, ...]
    completions: tuple[Completion, ...]


@dataclass(frozen=True)
class CapturePage:
    revision: int
    captures: tuple[Capture, ...]
    next_page_token: str


_STORED = TypeAdapter(StoredCapture)


class Monitor:
    """Used on the model's thread. It remembers the base model's last snapshot, which most calls compare with."""

    def __init__(self, resident: Resident) -> None:
        self._resident = resident
        self._base: tuple[object, Snapshot] | None = None
        self._default_thresholds: Thresholds | None = None

    def drift(self, request: DriftRequest, job: Job) -> Drift:
        resident = self._resident
        if request.capture and resident.ledger.capture(request.capture):
            raise InvalidRequest("capture: there is one of that name already")
        before = self._captured(request) if request.baseline else self._of_base(with_own(request.words), job)
        view, digest = measured(resident, request.checkpoint, job)
        job.report("reading the sentinels", 0.5)
        after = _snapshot(view, Reading.of(view, before.reading.words), [one.word for one in before.completions])
        thresholds = self._resolve_thresholds(request, job)
        found = compare(before, after, zones_of(before.reading), thresholds, self._removed(before.reading.words))
        found = replace(found, revision=resident.revision.number, weights_digest=digest)
        if request.capture:
            about = (found.revision, digest, request.baseline, found.overall, len(found.alerts), found.should_stop)
            # A completion's text may be about anyone, and comparisons use only its valley and depth.
            completions = tuple(replace(completion, text="") for completion in after.completions)
            stored = StoredCapture(
                Capture(request.capture, datetime.now(UTC), *about), after.reading.words, completions
            )
            resident.ledger.note_capture(request.capture, _STORED.dump_json(stored).decode(), after.reading.states)
        return found

    def topology(self, request: SentinelsRequest, job: Job) -> Topology:
        view, _ = measured(self._resident, "", job)
        reading = Reading.of(view, with_own(request.words))
        valleys = [one.valley for one in complete_words(view, reading.words, range(len(reading.words)))]
        return topology(self._resident.revision.number, reading, valleys, view.network.vocabulary)

    def triangulate(self, request: TriangulateRequest, job: Job) -> Triangulation:
        view, _ = measured(self._resident, "", job)
        return triangulate(self._resident.revision.number, view, request.concept, request.words)

    def captures(self, request: PageRequest) -> CapturePage:
        """Any thread may call this."""
        records, token = paged(self._resident.ledger.captures(request.after, request.size + 1), request.size)
        return CapturePage(
            self._resident.revision.number, tuple(_STORED.validate_json(r).capture for r in records), token
        )

    def _resolve_thresholds(self, request: DriftRequest, job: Job) -> Thresholds:
        """The request's values, and the model's defaults for the rest. Giving both angles skips calibration."""
        requested = request.thresholds.model_dump(exclude_none=True)
        if {"angle", "angle_critical"} <= requested.keys():
            return Thresholds(**requested)
        defaults = self._load_default_thresholds(job)
        # A default critical threshold below a requested alert threshold would override it.
        implied = {
            f"{metric}_critical": max(getattr(defaults, f"{metric}_critical"), requested.get(metric, 0.0))
            for metric in ("angle", "convergence")
        }
        return replace(defaults, **implied | requested)

    def _load_default_thresholds(self, job: Job) -> Thresholds:
        if self._default_thresholds is None:
            base, cache_directory = self._resident.pristine(job), self._resident.settings.cache_dir
            texts = [cloze.tokens for cloze in neutral_clozes(base.network.vocabulary)]
            try:
                self._default_thresholds = load_thresholds(base, texts, cache_directory, job.report)
            except StartError as error:
                raise DamagedFile(str(error)) from error
        return self._default_thresholds

    def _of_base(self, words: tuple[Word, ...], job: Job) -> Snapshot:
        key = words, self._resident.purged
        if self._base is None or self._base[0] != key:
            job.report("reading the sentinels", 0.0)
            view = self._resident.base(job)
            reading = Reading.of(view, words)
            self._base = key, _snapshot(view, reading, _deepened(words, zones_of(reading)))
        return self._base[1]

    def _captured(self, request: DriftRequest) -> Snapshot:
        if not (found := self._resident.ledger.capture(request.baseline)):
            raise UnknownCapture(f"baseline: no capture has the name {request.baseline[:64]!r}")
        stored = _STORED.validate_json(found[0])
        if not set(request.words) <= set(stored.words):
            raise InvalidRequest("sentinels: the baseline was captured without some of these")
        return Snapshot(Reading(stored.words, found[1]), stored.completions)

    def _removed(self, words: Sequence[Word]) -> frozenset[str]:
        edits = [self._resident.ledger.edit(key) for key in self._resident.indexed]
        stated = [name for request in map(request_of, edits) for name in (request.forget_text, *request.aliases)]
        return named_by(words, stated + [term.text for edit in edits for term in edit.applied.related_terms])


def _snapshot(view: View, reading: Reading, deepened: Sequence[int]) -> Snapshot:
    return Snapshot(reading, tuple(complete_words(view, reading.words, deepened)))


def _deepened(words: Sequence[Word], zones: Zones) -> list[int]:
    """The words whose completions are followed: each concept's in English, and in the closest isolated languages."""
    order = [ENGLISH, *(language for language in zones.isolated if language != ENGLISH), *reversed(zones.converging)]
    by_concept: dict[str, list[int]] = {}
    for index in sorted(range(len(words)), key=lambda index: order.index(words[index].language)):
        by_concept.setdefault(words[index].concept, []).append(index)
    return [index for own in by_concept.values() for index in own[: 1 + DEEPENED_LANGUAGES]]
