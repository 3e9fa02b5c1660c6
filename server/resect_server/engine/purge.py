"""Purge: delete the text that the named requests own from the state directory, and leave their edits in the weights."""

import json
import uuid
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import filterfalse

from pydantic import TypeAdapter

from resect_server.engine.history import request_of
from resect_server.engine.outcomes import Outcome
from resect_server.engine.requests import AblateRequest, EvaluateRequest, PurgeRequest
from resect_server.engine.resident import Resident
from resect_server.engine.target_terms import TargetTerms
from resect_server.engine.unowned_text import UnownedTextFilter, join_sample
from resect_server.engine.worker import Job
from resect_server.errors import Purged, PurgeScopeExceeded, StorageFailed, UnknownEdit
from resect_server.ledger.operations import PendingTask
from resect_server.ledger.records import Declined, Edit, Evidence
from resect_server.ledger.store import Ledger, PurgeChanges
from resect_server.ledger.wiping import WIPED

SETTINGS = {"method", "top_k_layers", "ablation_strength", "cascade_threshold", "force_ablate", "seed"}
MAX_LISTED_DUPLICATES = 5
CANCELLED_TARGET = "the target was purged before it ran, so nothing was removed from the model for it"
CANCELLED_EVALUATION = "a purge deleted this evaluation before it ran, because it asks about a purged target"

_OUTCOME = TypeAdapter(Outcome)


@dataclass(frozen=True)
class Purge:
    revision: int
    purged_ablation_ids: tuple[str, ...]
    mentioning_ablation_ids: tuple[str, ...]
    permanent_ablation_ids: tuple[str, ...]
    cancelled_target_count: int
    affected_operation_names: tuple[str, ...]
    mentioning_operation_names: tuple[str, ...]
    affected_capture_names: tuple[str, ...]


@dataclass(frozen=True)
class TextOwner:
    """A request that still has its text. `source` is its stored edit, or the batch task that has not run yet."""

    source: Edit | PendingTask
    request: AblateRequest
    terms: TargetTerms


def purge(resident: Resident, request: PurgeRequest, job: Job) -> Purge:
    """Idempotent. A repeat finishes the cleanup if the disk was full or the overlap memory was unavailable."""
    ledger = resident.ledger
    tasks = ledger.operations.list_pending_tasks()
    named_edits = [ledger.edit(request.ablation_id)] if request.ablation_id else list(ledger.scan(request.reference))
    selected, retained = _partition_owners(_list_owners(ledger, tasks), request)
    if not named_edits and not selected:
        raise UnknownEdit("no request has that reference")

    stored_ids = [owner.source.id for owner in selected if isinstance(owner.source, Edit)]
    retained_terms = {owner.source.id: owner.terms for owner in retained if isinstance(owner.source, Edit)}
    text_filter = UnownedTextFilter(frozenset(stored_ids), {owner.terms for owner in selected}, retained_terms)
    changes = _plan_changes(resident, selected, tasks, text_filter)
    mentioning = [owner.source for owner in retained if selected and _mentions_target(ledger, owner, text_filter)]
    # The records of cancelled batch targets get their ids at the commit, so a dry run has none for them.
    new_ids = stored_ids if request.validate_only else [edit.id for edit in changes.edits]
    purged_ids = tuple(dict.fromkeys([*(edit.id for edit in named_edits), *new_ids]))
    result = Purge(
        resident.revision.number,
        purged_ids,
        tuple(source.id for source in mentioning if isinstance(source, Edit)),
        tuple(key for key in resident.revision.active if key in purged_ids),
        len(changes.edits) - len(stored_ids),
        tuple(dict.fromkeys(task.operation for task in changes.task_outcomes)),
        tuple(dict.fromkeys(source.operation for source in mentioning if isinstance(source, PendingTask))),
        tuple(capture.name for capture in changes.captures if capture.states is not None),
    )
    if request.validate_only:
        return result

    if selected:
        job.pause()
        ledger.purge(resident.deed("purge", job, new_ids), changes)
        resident.purged = resident.purged.union(new_ids)
        resident.index.follow(resident.indexed)
    try:
        ledger.scrub()
    except (StorageFailed, OSError) as error:
        raise StorageFailed(f"the purge is recorded, but traces may be left on disk: purge again. {error}") from error
    resident.index.rebuild()
    return result


def _list_owners(ledger: Ledger, tasks: Collection[PendingTask]) -> list[TextOwner]:
    edits = [(edit, request_of(edit)) for edit in ledger.scan() if not edit.purged]
    targets = [(task, AblateRequest.model_validate_json(task.request)) for task in tasks if task.kind == "ablate"]
    return [
        *(TextOwner(edit, request, TargetTerms.from_request(request, edit)) for edit, request in edits),
        *(TextOwner(task, request, TargetTerms.from_request(request)) for task, request in targets),
    ]


def _partition_owners(owners: list[TextOwner], request: PurgeRequest) -> tuple[list[TextOwner], list[TextOwner]]:
    """The owners to purge and those to retain. Refuses if there are duplicates and `request.duplicates` is unset."""

    def is_named(owner: TextOwner) -> bool:
        if request.ablation_id:
            return isinstance(owner.source, Edit) and owner.source.id == request.ablation_id
        return owner.request.reference == request.reference

    named, others = list(filter(is_named, owners)), list(filterfalse(is_named, owners))
    if request.duplicates == "keep":
        return named, others
    keys = {key for owner in named for key in owner.terms.duplicate_keys}
    duplicates = [owner for owner in others if not keys.isdisjoint(owner.terms.duplicate_keys)]
    if duplicates and not request.duplicates:
        listing = ", ".join(_describe_source(owner.source) for owner in duplicates[:MAX_LISTED_DUPLICATES])
        raise PurgeScopeExceeded(
            f"requests that were not named have the same text ({len(duplicates)} in all: {listing}), so nothing was "
            "purged. Set duplicates (--duplicates) to keep, which leaves the text in them, or to purge, which purges "
            "them too and makes their edits permanent"
        )
    return named + duplicates, [owner for owner in others if keys.isdisjoint(owner.terms.duplicate_keys)]


def _describe_source(source: Edit | PendingTask) -> str:
    return (
        source.id if isinstance(source, Edit) else f"target {source.position + 1} of the operation {source.operation}"
    )


def _plan_changes(
    resident: Resident, selected: Collection[TextOwner], tasks: Collection[PendingTask], text_filter: UnownedTextFilter
) -> PurgeChanges:
    if not selected:
        return PurgeChanges((), {}, (), text_filter.wipe_record)
    edits, outcomes = [], dict(_cancel_evaluations(tasks, text_filter))
    for owner in selected:
        if isinstance(owner.source, Edit):
            edits.append(_wipe_edit(owner.source, owner))
            continue
        # A cancelled target is stored as a refusal, so that the history and the reports show that it never ran.
        ablation_id = "" if owner.request.validate_only else uuid.uuid4().hex[:12]
        outcomes[owner.source] = Outcome(owner.source.position, Purged.reason, CANCELLED_TARGET, ablation_id)
        if ablation_id:
            revision, evidence = resident.revision, Evidence(ablation_id=ablation_id)
            declined = Declined(Purged.reason, CANCELLED_TARGET, evidence, revision.number, revision.weights_digest)
            caller = resident.ledger.operations.get(owner.source.operation).caller
            request = _wipe_request(owner, owner.request.kind)
            edits.append(Edit(request, None, datetime.now(UTC), (), declined, caller, purged=True))
    task_outcomes = {task: _OUTCOME.dump_json(one).decode() for task, one in outcomes.items()}
    return PurgeChanges(
        edits, task_outcomes, list(text_filter.update_captures(resident.ledger)), text_filter.wipe_record
    )


def _cancel_evaluations(
    tasks: Collection[PendingTask], text_filter: UnownedTextFilter
) -> Iterator[tuple[PendingTask, Outcome]]:
    """The pending evaluations that would store a purged target again. Only a purged edit's outcome has an id."""
    for task in (task for task in tasks if task.kind == "evaluate"):
        request = EvaluateRequest.model_validate_json(task.request)
        if request.ablation_id in text_filter.purged_ids:
            yield task, Outcome(task.position, Purged.reason, CANCELLED_EVALUATION, request.ablation_id)
        elif any(t.is_asked_by(p.prompt, p.answer) for t in text_filter.purged_terms for p in request.probes):
            yield task, Outcome(task.position, Purged.reason, CANCELLED_EVALUATION)


def _wipe_edit(edit: Edit, owner: TextOwner) -> Edit:
    """Copies only the listed fields. The ledger then wipes what `result` and `declined` quote of the target."""
    request = _wipe_request(owner, edit.result.kind if edit.result else owner.request.kind)
    declined = edit.declined
    if declined:
        declined = replace(declined, message=WIPED, evidence=replace(declined.evidence, prompts_tried=()))
    return Edit(request, edit.result, edit.create_time, (), declined, edit.caller, purged=True)


def _wipe_request(owner: TextOwner, kind: str) -> str:
    """The request's settings as JSON. Its reference stays, so that it can be found, unless it identifies the target."""
    reference = WIPED if owner.terms.is_identified_by(owner.request.reference) else owner.request.reference
    # The kind "bias" is invalid without a concept.
    fields = {"forget_text": WIPED, "reference": reference, "kind": "concept" if kind == "bias" else kind}
    request = AblateRequest.model_validate(owner.request.model_dump(include=SETTINGS) | fields)
    return request.model_dump_json(exclude_none=True)


def _mentions_target(ledger: Ledger, owner: TextOwner, text_filter: UnownedTextFilter) -> bool:
    """Whether any text that `owner` retains quotes a purged target."""
    request, source = owner.request, owner.source
    texts = [
        request.forget_text,
        request.reference,
        *request.aliases,
        *request.forget_examples,
        *request.retain_examples,
    ]
    if isinstance(source, Edit):
        for record in ledger.evaluations(source.id):
            texts += map(join_sample, text_filter.filter_samples(json.loads(record)))
        if source.result:
            texts += [join_sample(asdict(sample)) for sample in source.result.samples]
            texts += [term.text for term in source.result.related_terms]
    return text_filter.is_quoted_in("\n".join(texts))
