"""Rollback: recompose the weights from the deltas that stay."""

from dataclasses import replace

import torch

from resect_server.engine.history import named
from resect_server.engine.refusals import Refusal
from resect_server.engine.requests import RollbackRequest
from resect_server.engine.resident import Draft, Resident
from resect_server.engine.revival import at_risk, next_revision, recheck, refuse_revival
from resect_server.engine.worker import Job
from resect_server.errors import AlreadyRolledBack, InvalidRequest, Purged
from resect_server.ledger.records import Edit, Evidence, Patch, Reversal, Revision, owners

ADVICE = "nothing was changed. To go on, set allow_revival (--allow-revival)"


def rollback(resident: Resident, request: RollbackRequest, job: Job) -> Reversal:
    before = resident.revision
    patches, withdrawn = _undone(resident, request)
    active = owners(patches)
    removed = tuple(key for key in before.active if key not in active)
    restored = tuple(key for key in active if key not in before.active)
    _protect_purged(resident, patches, request.allow_revival)
    draft = resident.draft(patches)

    # A stored revision is restored bit for bit.
    suspects = _list_suspects(resident, draft, removed) if removed and request.to_revision is None else []
    checked = recheck(resident, draft, suspects, None, job)
    revision = next_revision(resident, checked, job)
    if not request.allow_revival:
        refuse_revival([key for key in revision.revived if key in before.standing], ADVICE)

    undone = removed + tuple(edit.id for edit in withdrawn)
    result = Reversal(revision.number, revision.weights_digest, undone, restored, checked.repaired, revision.revived)
    deed = resident.deed("rollback", job, undone + restored, revision)
    deed = replace(deed, overrides=("allow_revival",) * request.allow_revival)
    resident.commit(checked.draft, revision, deed, job, withdrawn, receipt=request.receipt(result))
    return result


def require_still_removed(revision: Revision, ablation_id: str) -> None:
    """For a retry, whose stored response would otherwise claim a removal that no longer holds."""
    if ablation_id not in revision.active:
        raise AlreadyRolledBack(
            f"this request was committed as the edit {ablation_id}, which has since been rolled back. "
            "To remove its target again, use a new request_id"
        )
    if ablation_id in revision.recalled:
        message = f"this request was committed as the edit {ablation_id}, but its target has since come back"
        raise Refusal("NOT_FORGOTTEN", message, Evidence(ablation_id=ablation_id))


def _list_suspects(resident: Resident, draft: Draft, removed: tuple[str, ...]) -> list[str]:
    """The edits to recheck: a bounded sample, and every one that has no delta of its own and so relies on others."""
    # An edit that was active when these very weights were last served had its rechecks then.
    same = resident.ledger.latest_with(draft.weights.digest)
    excluded = {*resident.revision.revived, *resident.purged, *(same.active if same else ())}
    candidates = [key for key in owners(draft.patches) if key not in excluded]
    with_delta = {patch.owner for patch, delta in zip(draft.patches, draft.weights.deltas, strict=True) if delta}
    sample = at_risk(resident, candidates, torch.stack([resident.ledger.vector(key) for key in removed]))
    return list(dict.fromkeys([*sample, *(key for key in candidates if key not in with_delta)]))


def earlier(resident: Resident, number: int, field: str) -> Revision:
    """A revision that may still be served: one with the very purged edits that the current one has."""
    revision, current = resident.ledger.revision(number), resident.revision
    if revision is None:
        raise InvalidRequest(f"{field}: there is no revision {number}; the last is {current.number}")
    if crossed := sorted(resident.purged & (set(revision.active) ^ set(current.active))):
        raise Purged(f"revision {number} lies behind the purge of {crossed[0]}, which cannot be undone")
    return revision


def _undone(resident: Resident, request: RollbackRequest) -> tuple[tuple[Patch, ...], list[Edit]]:
    """The patches that stay, and the refused requests that are withdrawn."""
    current = resident.revision
    if request.to_revision is not None:
        return earlier(resident, request.to_revision, "to_revision").patches, []
    edits = named(resident.ledger, request.ablation_id, request.reference)
    keys = {edit.id for edit in edits if edit.id in current.active}
    refused = [(edit, edit.declined) for edit in edits if edit.declined and not edit.declined.withdrawn]
    if not keys and not refused:
        what = f"the edit {edits[0].id}" if request.ablation_id else "every edit with that reference"
        raise AlreadyRolledBack(f"{what} has already been rolled back")
    if purged := sorted(keys & resident.purged):
        raise Purged(f"the edit {purged[0]} has been purged, and can never be rolled back")
    # A purged edit cannot be repaired again, so it keeps the repairs that it has.
    stays = (p for p in current.patches if p.owner in resident.purged or keys.isdisjoint((p.owner, p.cause)))
    return tuple(stays), [replace(edit, declined=replace(declined, withdrawn=True)) for edit, declined in refused]


def _protect_purged(resident: Resident, patches: tuple[Patch, ...], allow_revival: bool) -> None:
    """A purged edit may lean on those before it, and there is nothing left to recheck it with."""
    current = resident.revision.patches
    leaning = max((index for index, patch in enumerate(current) if patch.owner in resident.purged), default=0)
    if not allow_revival and not set(current[:leaning]) <= set(patches):
        raise Purged(
            f"the purged edit {current[leaning].owner} may lean on this one, and cannot be rechecked: {ADVICE}"
        )
