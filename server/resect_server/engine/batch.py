"""The tasks of an AblateBatch. Targets of one kind that follow each other are examined together."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import ClassVar

from pydantic import TypeAdapter

from resect_server.elicit.kinds import KINDS
from resect_server.elicit.knowledge import Target
from resect_server.engine.ablate import Company, ablate
from resect_server.engine.cascade import Findings, examine
from resect_server.engine.history import request_of
from resect_server.engine.outcomes import Outcome
from resect_server.engine.refusals import Refusal
from resect_server.engine.requests import AblateRequest
from resect_server.engine.resident import Resident
from resect_server.engine.rollback import require_still_removed
from resect_server.engine.targets import describe_target, interpret_request
from resect_server.engine.worker import Job
from resect_server.errors import ResectError

SAME = {
    *("forget_text", "subject", "forget_spans", "language", "aliases"),
    *("forget_examples", "retain_examples", "reference", "concept"),
}
_REQUESTS = TypeAdapter(list[AblateRequest])


class AblateTasks:
    ahead: ClassVar[int] = max(kind.together for kind in KINDS.values())

    def __init__(self, resident: Resident, earlier: Sequence[Outcome]) -> None:
        self._resident = resident
        self._edits = {outcome.ablation_id for outcome in earlier if not outcome.reason}
        self._candidates: dict[AblateRequest, list[Target]] = {}
        self._findings: dict[tuple[Target, int], Findings] = {}

    def perform(self, index: int, tasks: Sequence[str], job: Job) -> Outcome:
        requests = _REQUESTS.validate_json(f"[{','.join(tasks)}]")
        outcome = self._already_removed(index, requests[0], job) or self._ablate(index, requests, job)
        self._candidates.pop(requests[0], None)
        self._edits.add(outcome.ablation_id)
        return outcome

    def _already_removed(self, index: int, request: AblateRequest, job: Job) -> Outcome | None:
        """So that a file can be run again, and so that a task whose edit outlived its outcome is not done twice."""
        revision = self._resident.revision
        for edit in self._resident.ledger.edits_of(request.forget_text):
            is_same = request_of(edit).model_dump(include=SAME) == request.model_dump(include=SAME)
            if is_same and edit.id in revision.active and edit.id not in revision.recalled:
                result = edit.applied
                if result.kind == describe_target(request, self._interpret(request, job)[0]).kind:
                    return Outcome(index, "", "", edit.id, True, result.recall_before, result.recall_after)
        return None

    def _ablate(self, index: int, requests: Sequence[AblateRequest], job: Job) -> Outcome:
        company = Company(partial(self._interpret, requests[0]), partial(self._examine, requests), self._edits)
        try:
            result = ablate(self._resident, requests[0], job, company)
        except Refusal as refusal:
            outcome = Outcome(index, refusal.reason, str(refusal), refusal.evidence.ablation_id)
            overlaps = refusal.evidence.overlaps
        else:
            recall = result.recall_before, result.recall_after
            outcome = Outcome(index, "", "", result.ablation_id, result.already_removed, *recall)
            overlaps = result.overlaps
        return replace(outcome, overlapping_ablation_ids=tuple(overlap.ablation_id for overlap in overlaps))

    def _interpret(self, request: AblateRequest, job: Job) -> list[Target]:
        if request not in self._candidates:
            self._candidates[request] = interpret_request(self._resident, request, job)
        return self._candidates[request]

    def _examine(self, requests: Sequence[AblateRequest], target: Target, job: Job) -> Findings:
        seed = requests[0].seed
        if (target, seed) not in self._findings:
            others = takewhile(lambda other: other.seed == seed, requests[1 : KINDS[target.kind].together])
            targets = (self._interpret(other, job)[0] for other in others)
            group = list(dict.fromkeys([target, *takewhile(lambda other: other.kind == target.kind, targets)]))
            found = examine(self._resident, group, seed, job)
            self._findings = {(one, seed): findings for one, findings in zip(group, found, strict=True)}
        return self._findings[target, seed]


def update_outcome(resident: Resident, outcome: Outcome) -> Outcome:
    """Adds what the ledger now says of the target. Its text is stored only with the edit, where Purge deletes it."""
    if not outcome.ablation_id:
        return outcome
    edit = resident.ledger.edit(outcome.ablation_id)
    outcome = replace(outcome, interpretation=edit.interpretation)
    if edit.declined:
        return replace(outcome, interpretations=edit.declined.evidence.interpretations)
    try:
        require_still_removed(resident.revision, edit.id)
    except ResectError as error:
        return replace(outcome, reason=error.reason, message=str(error))
    return outcome
