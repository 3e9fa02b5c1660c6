"""The engine's front: checks each request at once, and queues its work for the model's thread."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from resect_server.drift.compare import Drift
from resect_server.drift.topology import Topology
from resect_server.drift.triangulation import Triangulation
from resect_server.engine import examples, guests, requests, uploads
from resect_server.engine.ablate import ablate
from resect_server.engine.atlas import Atlas, MapRequest, map_targets
from resect_server.engine.debias import check_bias
from resect_server.engine.evaluate import Evaluated, evaluate, list_purged_edits, split
from resect_server.engine.events import Events
from resect_server.engine.export import Snapshot, export
from resect_server.engine.inspection import BiasLocation
from resect_server.engine.locate import Location, locate
from resect_server.engine.monitor import Monitor
from resect_server.engine.operations import Operations
from resect_server.engine.outcomes import Operation
from resect_server.engine.probe import Ask, Probed, Probes
from resect_server.engine.purge import Purge, purge
from resect_server.engine.rechecker import Rechecker
from resect_server.engine.report import SignedReport, report
from resect_server.engine.resident import Resident, Settings
from resect_server.engine.rollback import require_still_removed, rollback
from resect_server.engine.steering import Classified, Steer, classify, images_of, steered
from resect_server.engine.validation import check_request
from resect_server.engine.worker import Caller, Job, Worker
from resect_server.errors import InvalidRequest, RevisionMismatch, Unavailable
from resect_server.ledger.records import Ablation, Reversal
from resect_server.ledger.store import Ledger
from resect_server.model.network import Network
from resect_server.progress import Report

MAX_WORD_TOKENS = 64


class Engine:
    """Safe to call from any thread. It holds the state folder from construction, and serves once `load` returns."""

    def __init__(self, settings: Settings) -> None:
        self.events = Events()
        self._settings = settings
        self._ledger = Ledger(settings.state_dir)
        self._worker = Worker()
        self._rechecker: Rechecker | None = None
        self._loaded: tuple[Resident, Operations, Monitor, Probes] | None = None
        uploads.delete_all_uploads(settings.state_dir)

    def load(self, report: Report) -> None:
        resident = self._worker.run(partial(Resident, self._settings, self._ledger, self.events), Caller(report=report))
        examples.sweep(resident)
        if not self._settings.monitor_only:
            self._rechecker = Rechecker(resident, self._worker)
        operations = Operations(resident, self._worker, self.events)
        self._loaded = resident, operations, Monitor(resident), Probes(resident, self._worker)

    def stop(self) -> None:
        """Ends all work. The history still answers until `close`."""
        self._worker.stop()
        if self._rechecker:
            self._rechecker.stop()
        if self._loaded:
            self.operations.stop()
        self.events.close()

    def close(self) -> None:
        self.stop()
        self._ledger.close()

    @property
    def resident(self) -> Resident:
        return self._ready()[0]

    @property
    def operations(self) -> Operations:
        return self._ready()[1]

    @property
    def monitor(self) -> Monitor:
        return self._ready()[2]

    @property
    def _editable(self) -> Resident:
        """Raises at once if the daemon only monitors."""
        _ = self.resident.index
        return self.resident

    def locate(self, request: requests.LocateRequest, caller: Caller) -> Location | BiasLocation:
        self._check(request)
        return self._worker.run(partial(locate, self._editable, request), caller)

    def map_targets(self, request: MapRequest, caller: Caller) -> Atlas:
        if request.target:
            check_request(self._editable.network, request.target)
        return self._worker.run(partial(map_targets, self._editable, request), caller, short=True)

    def ablate(self, request: requests.AblateRequest, caller: Caller) -> Ablation:
        self._check(request)
        return self._once(request, partial(ablate, self._editable, request), caller)

    def ablate_batch(self, request: requests.AblateBatchRequest, caller: Caller) -> Operation:
        for index, target in enumerate(request.targets):
            try:
                self._check(target)
            except InvalidRequest as error:
                raise InvalidRequest(f"targets.{index}.{error}") from None
        tasks = [copy.replace(target, validate_only=request.validate_only) for target in request.targets]
        return self.operations.begin("ablate", request, tasks, caller)

    def rollback(self, request: requests.RollbackRequest, caller: Caller) -> Reversal:
        return self._once(request, partial(rollback, self._editable, request), caller)

    def probe(self, request: requests.ProbeRequest, caller: Caller) -> Probed | Classified:
        """One on uploaded sets may be long, and so waits its turn among the long jobs."""
        resident, steer = self.resident, Steer.of(self.resident, request)
        short = not request.examples and not (request.steering and request.steering.positive)
        if request.images or request.examples:
            images = images_of(resident, request)
            return self._worker.run(partial(classify, resident, request, images, steer), caller, short=short)
        if steer:
            ask = Ask.of(resident.network, request)
            return self._worker.run(partial(steered, resident, ask, steer), caller, short=short)
        return self._ready()[3].probe(request, caller)

    def evaluate(self, request: requests.EvaluateRequest, caller: Caller) -> Evaluated:
        if request.checkpoint:
            guests.find(self._settings, request.checkpoint)
        tasks = split(self._editable, request)
        purged_ids = list_purged_edits(self.resident, request)
        if not tasks:
            return Evaluated(self.resident.revision.number, "INCONCLUSIVE", purged_ablation_ids=purged_ids)
        if request.level == "full" or len(tasks) > 1:
            operation = self.operations.begin("evaluate", request, tasks, caller)
            return Evaluated(self.resident.revision.number, operation=operation, purged_ablation_ids=purged_ids)
        [evaluation] = self._worker.run(partial(evaluate, self._editable, tasks), caller)
        return Evaluated(evaluation.revision, evaluation.verdict, (evaluation,), purged_ablation_ids=purged_ids)

    def drift(self, request: requests.DriftRequest, caller: Caller) -> Drift:
        self._check_words([word.text for word in request.words])
        if request.checkpoint:
            guests.find(self._settings, request.checkpoint)
        return self._worker.run(partial(self.monitor.drift, request), caller)

    def upload_checkpoint(self, pieces: Iterable[tuple[str, bytes]], caller: Caller) -> str:
        return guests.receive_checkpoint(self.resident, self._worker, pieces, caller)

    def topology(self, request: requests.SentinelsRequest, caller: Caller) -> Topology:
        self._check_words([word.text for word in request.words])
        return self._worker.run(partial(self.monitor.topology, request), caller)

    def triangulate(self, request: requests.TriangulateRequest, caller: Caller) -> Triangulation:
        self._check_words([*(word.text for word in request.words), request.concept])
        return self._worker.run(partial(self.monitor.triangulate, request), caller)

    def report(self, request: requests.ReportRequest, caller: Caller) -> SignedReport:
        self.resident.ledger.edit(request.ablation_id)
        return self._worker.run(partial(report, self._editable, request), caller)

    def purge(self, request: requests.PurgeRequest, caller: Caller) -> Purge:
        def with_its_examples(job: Job) -> Purge:
            with examples.following_purge(self._editable):
                return purge(self._editable, request, job)

        return self._worker.run(with_its_examples, caller)

    def export(self, request: requests.ExportRequest, caller: Caller) -> Snapshot:
        return self._worker.run(partial(export, self._editable, request), caller)

    def _ready(self) -> tuple[Resident, Operations, Monitor, Probes]:
        if self._loaded is None:
            loading = self.events.loading
            raise Unavailable(f"the daemon is not ready: {loading.stage}, {loading.fraction:.0%} done")
        return self._loaded

    def _check(self, request: requests.LocateRequest) -> None:
        resident = self._editable
        if isinstance(resident.model, Network):
            check_request(resident.model, request)
        elif not request.concept:
            raise InvalidRequest("concept: the daemon serves an image classifier, whose only kind of target is a bias")
        if request.concept:
            check_bias(resident, request)

    def _check_words(self, words: list[str]) -> None:
        vocabulary = self.resident.network.vocabulary
        for index, word in enumerate(words):
            if len(vocabulary.fragment(word)) > (limit := min(MAX_WORD_TOKENS, vocabulary.context // 2)):
                raise InvalidRequest(f"sentinels.{index}: a word may have {limit} tokens")

    def _once[Answer: (Ablation, Reversal)](
        self, request: requests.Mutation, work: Callable[[Job], Answer], caller: Caller
    ) -> Answer:
        """Looks for a receipt in the request's own turn, by when an earlier try has committed or given up."""

        def unless_done(job: Job) -> Answer:
            if receipt := self._ledger.receipt(request.request_id):
                if receipt.body_hash != request.body_hash:
                    raise InvalidRequest("request_id: it was already used for a different request")
                if isinstance(receipt.answer, Ablation):
                    require_still_removed(self.resident.revision, receipt.answer.ablation_id)
                return cast(Answer, receipt.answer)
            if request.expected_revision not in (None, current := self.resident.revision.number):
                raise RevisionMismatch(f"expected revision {request.expected_revision}, but it is {current}")
            return work(job)

        return self._worker.run(unless_done, caller)
