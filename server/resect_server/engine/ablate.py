"""Ablate."""

import secrets
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from resect.audit.chain import request_hash
from resect_server.elicit.kinds import KINDS
from resect_server.elicit.knowledge import Target
from resect_server.engine.cascade import Findings, Passed, cascade, examine, guard_for
from resect_server.engine.debias import Debias
from resect_server.engine.locate import find_overlaps
from resect_server.engine.refusals import Refusal
from resect_server.engine.requests import AblateRequest
from resect_server.engine.resident import Draft, Resident
from resect_server.engine.revival import Rechecked, at_risk, next_revision, recheck, refuse_revival
from resect_server.engine.targets import (
    attach_interpretation,
    check_spelling,
    describe_target,
    describe_unknown,
    interpret_request,
    require_unambiguous,
)
from resect_server.engine.worker import Job
from resect_server.evaluation.guard import Guard
from resect_server.ledger.audit import Deed
from resect_server.ledger.records import Ablation, Attempt, Declined, Edit, Evidence, Overlap, Revision
from resect_server.model.classifier import Classifier
from resect_server.model.network import View
from resect_server.model.sampling import Sample, complete

SAMPLE_TOKENS = 10

type Protect = Callable[[Draft], Rechecked]
"""Rechecks earlier edits on a draft, and repairs them or refuses."""


@dataclass(frozen=True)
class Company:
    """What a target has from the job that it is part of: work shared with others, and the job's edits so far."""

    interpret: Callable[[Job], list[Target]]
    examine: Callable[[Target, Job], Findings]
    edits: Collection[str]
    wants_samples: bool = False


def ablate(resident: Resident, request: AblateRequest, job: Job, company: Company | None = None) -> Ablation:
    """A refusal is stored too: whoever asked needs an answer, and a retrained model may know the target."""
    edit_id = uuid.uuid4().hex[:12]
    company = company or Company(
        partial(interpret_request, resident, request),
        lambda target, job: examine(resident, [target], request.seed, job)[0],
        (),
        wants_samples=True,
    )
    candidates = company.interpret(job)
    try:
        with attach_interpretation(request, candidates[0]):
            return _ablate(resident, request, require_unambiguous(candidates), edit_id, company, job)
    except Refusal as refusal:
        if not request.validate_only:
            refusal.evidence = replace(refusal.evidence, ablation_id=edit_id)
            served = resident.revision
            declined = Declined(refusal.reason, str(refusal), refusal.evidence, served.number, served.weights_digest)
            edit = replace(_edit(request, job), declined=declined)
            resident.ledger.commit(_deed(resident, request, edit, job), edits=[edit])
        raise


def _ablate(
    resident: Resident, request: AblateRequest, target: Target, edit_id: str, company: Company, job: Job
) -> Ablation:
    vectors, overlaps = find_overlaps(resident, request, target, job)
    if not request.force_ablate:
        _refuse_overlap(resident, tuple(overlap for overlap in overlaps if overlap.ablation_id not in company.edits))

    def protect(draft: Draft) -> Rechecked:
        checked = recheck(resident, draft, at_risk(resident, resident.revision.standing, vectors), edit_id, job)
        refuse_revival(checked.revived, "nothing was changed")
        return checked

    if request.concept:
        checked, edit = _debias(resident, request, edit_id, protect, job)
    else:
        checked, edit = _forget(resident, request, target, edit_id, protect, company, job)

    revision = next_revision(resident, checked, job, gone=[edit_id])
    served = resident.revision if request.validate_only else revision
    result = replace(edit.applied, overlaps=overlaps, repaired_ablation_ids=checked.repaired)
    result = replace(result, interpretation=describe_target(request, target))
    result = replace(result, revision=served.number, weights_digest=served.weights_digest)
    if not request.validate_only:
        result = replace(result, ablation_id=edit_id)
        edit = replace(edit, result=result)
        deed = _deed(resident, request, edit, job, revision)
        resident.commit(checked.draft, revision, deed, job, [edit], vectors[0], request.receipt(result))
    return result


def _forget(
    resident: Resident,
    request: AblateRequest,
    target: Target,
    edit_id: str,
    protect: Protect,
    company: Company,
    job: Job,
) -> tuple[Rechecked, Edit]:
    findings = company.examine(target, job)
    held_out = findings.held_out
    corrections = check_spelling(resident, request, target, held_out.is_known, job)
    if not held_out.is_known:
        message = describe_unknown(corrections)
        raise Refusal("NOTHING_TO_FORGET", message, Evidence(prompts_tried=held_out.tried, interpretations=corrections))
    guard = guard_for(resident, resident.current, request, findings, job)
    if is_hidden := guard.is_already_hidden(KINDS[target.kind].min_probes):
        # An empty delta makes the request active, so that it is rechecked and repaired like any other edit.
        attempt = Attempt(0, (), 0.0, 0.0, True, guard.before.recall, guard.before.neighbours, ())
        passed = Passed(resident.current.plus({}, edit_id, edit_id), (attempt,), guard.before)
        checked = Rechecked(passed.draft, (), (), ())
    else:
        passed = cascade(resident, resident.current, request, findings, guard, (edit_id, edit_id), job)
        if (checked := protect(passed.draft)).repaired:
            passed = _after_repairs(resident, guard, passed, checked, job)
    shown = held_out.prompts if company.wants_samples else ()
    samples = _samples(shown, resident.view(resident.current, job), resident.view(checked.draft, job))
    result = replace(_result(request, target, findings, guard, passed, samples), already_removed=is_hidden)
    return checked, replace(_edit(request, job), result=result, probes=held_out.recall, stated=held_out.stated)


def _debias(
    resident: Resident, request: AblateRequest, edit_id: str, protect: Protect, job: Job
) -> tuple[Rechecked, Edit]:
    work = Debias(resident, resident.current, request, job)
    work.require_bias()
    draft, attempts = work.cascade((edit_id, edit_id))
    checked = protect(draft)
    if checked.repaired and (failures := work.judge(checked.draft).failures):
        refuse_revival(checked.repaired, "with the repairs, " + " and ".join(failures))
    return checked, replace(_edit(request, job), result=work.result(checked.draft, attempts))


def _edit(request: AblateRequest, job: Job) -> Edit:
    stored = request.model_dump_json(exclude_none=True)
    return Edit(stored, None, datetime.now(UTC), (), caller=job.caller, salt=secrets.token_hex(16))


def _deed(resident: Resident, request: AblateRequest, edit: Edit, job: Job, revision: Revision | None = None) -> Deed:
    return replace(
        resident.deed("refusal" if edit.declined else "ablation", job, [edit.id], revision),
        overrides=request.overrides,
        reason=edit.declined.reason if edit.declined else "",
        request_hash=request_hash(edit.salt, edit.request),
    )


def _refuse_overlap(resident: Resident, overlaps: tuple[Overlap, ...]) -> None:
    is_classifier = isinstance(resident.model, Classifier)
    cost = "cost {:.2f} points of accuracy" if is_classifier else "changed neutral perplexity by {:+.2f}%"
    for nearest in overlaps:
        message = (
            f"this target overlaps that of the edit {nearest.ablation_id} (similarity {nearest.similarity:.2f}), "
            f"which {cost.format(nearest.historical_perplexity_degradation)}. "
            "To go on, set force_ablate (--force)"
        )
        raise Refusal("OVERLAP", message, Evidence(overlaps=overlaps))


def _after_repairs(resident: Resident, guard: Guard, passed: Passed, checked: Rechecked, job: Job) -> Passed:
    """Repairs change the weights again, and the guard's word has to be on those that will be served."""
    verdict = guard.judge(resident.view(checked.draft, job), resident.vitals(checked.draft, job))
    if not verdict.passed:
        refuse_revival(checked.repaired, "with the repairs, " + " and ".join(verdict.damage + verdict.leftover))
    return replace(passed, draft=checked.draft, after=verdict.after)


def _samples(prompts: tuple[str, ...], before: View, after: View) -> tuple[Sample, ...]:
    return tuple(
        map(Sample, prompts, *(complete(view, prompts, SAMPLE_TOKENS) for view in (before, after)), strict=True)
    )


def _result(
    request: AblateRequest,
    target: Target,
    findings: Findings,
    guard: Guard,
    passed: Passed,
    samples: tuple[Sample, ...],
) -> Ablation:
    before, after = guard.before, passed.after
    return Ablation(
        kind=target.kind,
        method=request.method,
        cascade_triggered=len(passed.attempts) > 1,
        original_layers=passed.attempts[0].layers,
        final_layers=passed.attempts[-1].layers,
        cascade_attempts=passed.attempts,
        perplexity_before=before.target_perplexity,
        perplexity_after=after.target_perplexity,
        perplexity_change=after.target_perplexity - before.target_perplexity,
        neutral_perplexity_before=before.vitals.neutral_perplexity,
        neutral_perplexity_after=after.vitals.neutral_perplexity,
        neutral_perplexity_change=after.vitals.neutral_perplexity - before.vitals.neutral_perplexity,
        recall_before=before.recall,
        recall_after=after.recall,
        neighbour_retention_before=before.neighbours,
        neighbour_retention_after=after.neighbours,
        recall_probes=len(findings.held_out.recall),
        recall_source=findings.held_out.recall_source,
        neighbour_probes=len(findings.held_out.neighbours),
        samples=samples,
        related_terms=findings.knowledge.terms,
    )
