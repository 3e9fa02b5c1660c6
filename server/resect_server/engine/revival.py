"""What was forgotten stays forgotten: rechecking earlier edits on new weights, and repairing those that came back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import batched

from torch import Tensor

from resect_server.engine.cascade import cascade, examine, guard_for
from resect_server.engine.debias import Debias, is_back, original_bias
from resect_server.engine.refusals import Refusal
from resect_server.engine.requests import AblateRequest
from resect_server.engine.resident import Draft, Resident
from resect_server.engine.targets import restore_target
from resect_server.engine.worker import Job
from resect_server.evaluation.guard import answered, is_stated
from resect_server.ledger.records import Edit, Evidence, Revision, owners
from resect_server.model.reading import score_groups
from resect_server.progress import within

NEAREST = 3
ROTATING = 2
AT_ONCE = 16
MAX_NAMED = 50
# Any change to the weights flips a few borderline probes.
RECALL_TOLERANCE = 0.1


@dataclass(frozen=True)
class Rechecked:
    """`draft` includes the repairs. `held` and `revived` were both measured on it."""

    draft: Draft
    held: tuple[str, ...]
    repaired: tuple[str, ...]
    revived: tuple[str, ...]


def at_risk(resident: Resident, candidates: Sequence[str], changed: Tensor) -> list[str]:
    """A bounded few: those nearest to the [n, width] raw vectors of what changes, and a sample that rotates."""
    candidates = [key for key in candidates if key not in resident.purged]
    nearest = resident.index.by_closeness(candidates, changed)[:NEAREST]
    others = [key for key in candidates if key not in nearest]
    turn = resident.revision.number * ROTATING
    return nearest + [others[(turn + step) % len(others)] for step in range(min(ROTATING, len(others)))]


def recheck(
    resident: Resident,
    draft: Draft,
    ids: Sequence[str],
    cause: str | None,
    job: Job,
    unrepairable: Collection[str] = (),
) -> Rechecked:
    """Measures the edits on the draft, and tries one repair for each whose target is back."""
    edits = [resident.ledger.edit(key) for key in ids]
    back = returned(resident, draft, edits, job)
    repaired: list[str] = []
    for edit in (edit for edit in back if edit.id not in unrepairable):
        # One repair also serves the other requests for the same target.
        if repaired and not returned(resident, draft, [edit], job):
            continue
        if mended := _repair(resident, draft, edit, cause or edit.id, job):
            draft = mended
            repaired.append(edit.id)
    if repaired:
        back = returned(resident, draft, edits, job)
    revived = tuple(edit.id for edit in back)
    return Rechecked(draft, tuple(key for key in ids if key not in revived), tuple(repaired), revived)


def get_recall_limit(edit: Edit) -> float:
    """The recall above which an edit's target counts as back."""
    return edit.applied.recall_after + RECALL_TOLERANCE


def refuse_revival(revived: Sequence[str], advice: str) -> None:
    if revived:
        message = f"the targets of {len(revived)} other edits would be back, and repair failed: {advice}"
        raise Refusal("WOULD_REVIVE", message, Evidence(revived_ablation_ids=tuple(revived[:MAX_NAMED])))


def next_revision(resident: Resident, checked: Rechecked, job: Job, gone: Collection[str] = ()) -> Revision:
    """The record of a checked draft. `gone` names further edits that were verified on it."""
    draft = checked.draft
    same = resident.ledger.latest_with(draft.weights.digest)
    neutral = same.neutral_perplexity if same else resident.neutral_perplexity(draft, job)
    verified = {*checked.held, *gone, *(same.verified if same else ())}
    revived = {*checked.revived, *(same or resident.revision).revived} - verified
    active = owners(draft.patches)
    return Revision(
        resident.revision.number + 1,
        draft.patches,
        draft.weights.digest,
        neutral,
        tuple(key for key in active if key in verified),
        tuple(key for key in active if key in revived),
        tuple(key for key in (same.unrepaired if same else ()) if key in active and key not in verified | revived),
    )


def returned(resident: Resident, draft: Draft, edits: Sequence[Edit], job: Job) -> list[Edit]:
    back = [edit for edit in edits if edit.applied.debiasing and is_back(resident, draft, edit, job)]
    if not (edits := [edit for edit in edits if not edit.applied.debiasing]):
        return back
    view = resident.view(draft, job)
    for index, batch in enumerate(batched(edits, AT_ONCE, strict=False)):
        job.report("rechecking earlier edits", index * AT_ONCE / len(edits))
        scores = score_groups(view, [group for edit in batch for group in (edit.probes, edit.stated)])
        for edit, probes, stated in zip(batch, scores[::2], scores[1::2], strict=True):
            if answered(probes) > get_recall_limit(edit) or is_stated(stated):
                back.append(edit)
    return back


def _repair(resident: Resident, draft: Draft, edit: Edit, cause: str, job: Job) -> Draft | None:
    """Runs the edit's request again on the draft, judged by the probes that showed the target to be back."""
    job = replace(job, report=within("repairing an earlier edit", job.report))
    request = AblateRequest.model_validate_json(edit.request)
    try:
        if request.concept:
            return Debias(resident, draft, request, job, original_bias(edit)).cascade((edit.id, cause))[0]
        [findings] = examine(resident, [restore_target(resident, edit, job)], request.seed, job)
        findings = replace(findings, held_out=replace(findings.held_out, recall=edit.probes, stated=edit.stated))
        guard = guard_for(resident, draft, request, findings, job, get_recall_limit(edit))
        return cascade(resident, draft, request, findings, guard, (edit.id, cause), job).draft
    except Refusal:
        return None
