"""Rechecks, while the daemon is idle, the active edits that the last commit did not."""

import threading
from collections import Counter
from dataclasses import replace

import structlog

from resect_server.engine.resident import Resident
from resect_server.engine.revival import next_revision, recheck
from resect_server.engine.worker import Caller, Job, Worker
from resect_server.errors import Cancelled, Unavailable

IDLE_SECONDS = 2.0
MAX_RETRY_SECONDS = 600.0
EDITS_PER_JOB = 4
MAX_REPAIRS = 2
"""For one edit, until every edit has been verified. Two edits whose repairs undo each other would never finish."""

CALLER = "resectd"

log = structlog.get_logger()


class Rechecker:
    """Its job is cancelled as soon as another one waits, and starts again later."""

    def __init__(self, resident: Resident, worker: Worker) -> None:
        self._resident, self._worker = resident, worker
        self._repair_counts: Counter[str] = Counter()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="rechecker", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run_loop(self) -> None:
        caller = Caller(lambda: not self._worker.has_waiting_jobs, identity=CALLER)
        interval, previous = IDLE_SECONDS, None
        while not self._stopping.wait(interval):
            # The revision must have been served for a whole interval, so that a run of edits is not slowed down.
            number = self._resident.revision.number
            is_settled, previous = number == previous, number
            try:
                while is_settled and self._resident.list_unverified() and not self._worker.has_waiting_jobs:
                    self._worker.run(self._recheck_next, caller)
                interval = IDLE_SECONDS
            except Cancelled, Unavailable:
                continue
            except Exception as error:
                log.warning("a background recheck failed", error=type(error).__name__)
                interval = min(2 * interval, MAX_RETRY_SECONDS)

    def _recheck_next(self, job: Job) -> None:
        resident, revision = self._resident, self._resident.revision
        ids = resident.list_unverified()[:EDITS_PER_JOB]
        exhausted = [key for key in ids if self._repair_counts[key] >= MAX_REPAIRS]
        checked = recheck(resident, resident.current, ids, None, job, unrepairable=exhausted)
        if checked.repaired:
            # Only a caller's allow_revival marks an edit as revived, since that also lets Export go ahead.
            repaired = next_revision(resident, replace(checked, revived=()), job)
            repaired = replace(repaired, unrepaired=checked.revived)
            resident.commit(checked.draft, repaired, resident.deed("repair", job, checked.repaired, repaired), job)
            self._repair_counts.update(checked.repaired)
        else:
            verified, unrepaired = revision.verified + checked.held, revision.unrepaired + checked.revived
            resident.note_checks(replace(revision, verified=verified, unrepaired=unrepaired))
        if checked.revived:
            log.error("targets are back, and their repair failed", ablation_ids=checked.revived)
        if not resident.list_unverified():
            self._repair_counts.clear()
