"""What the ledger says, for callers. Nothing here waits for the model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate

from pydantic import TypeAdapter

from resect.audit import envelopes
from resect_server.engine.requests import AblateRequest, ListEditsRequest, PageRequest
from resect_server.engine.resident import Resident
from resect_server.engine.study import default_bottleneck
from resect_server.errors import UnknownEdit
from resect_server.evaluation.guard import rise_pct
from resect_server.ledger.records import Ablation, Edit, Revision
from resect_server.ledger.store import Ledger
from resect_server.model.network import Network

PAGE_BYTES = 2_000_000


@dataclass(frozen=True)
class Status:
    revision: int
    weights_digest: str
    base_digest: str
    model: str
    device: str
    dtype: str
    layer_count: int
    context_tokens: int
    active_ablation_ids: tuple[str, ...]
    revived_ablation_ids: tuple[str, ...]
    damage_budget_pct: float
    damage_budget_left_pct: float
    memory: str
    modality: str
    bottleneck: str
    teacher: str
    unverified_count: int
    restored_backup_time: datetime | None


@dataclass(frozen=True)
class Entry:
    ablation_id: str
    state: str
    create_time: datetime
    request: AblateRequest
    result: Ablation | None
    refusal_reason: str
    refusal_message: str
    purged: bool
    verified: bool


@dataclass(frozen=True)
class Found:
    revision: int
    edit: Entry


@dataclass(frozen=True)
class Page:
    revision: int
    edits: tuple[Entry, ...]
    next_page_token: str


@dataclass(frozen=True)
class AuditEntry:
    sequence: int
    time: str
    action: str
    caller: str
    revision: int
    ablation_ids: tuple[str, ...]
    overrides: tuple[str, ...]
    reason: str
    envelope: str


@dataclass(frozen=True)
class AuditPage:
    revision: int
    entries: tuple[AuditEntry, ...]
    next_page_token: str
    seal: str


def status(resident: Resident) -> Status:
    revision, model, budget = resident.revision, resident.model, resident.settings.damage_budget_pct
    spent = rise_pct(resident.origin.neutral_perplexity, revision.neutral_perplexity)
    return Status(
        revision.number,
        revision.weights_digest,
        resident.origin.weights_digest,
        resident.settings.model,
        ",".join(map(str, model.devices if isinstance(model, Network) else [model.device])),
        str(model.checkpoint.dtype).removeprefix("torch."),
        len(model.layers),
        model.context if isinstance(model, Network) else 0,
        revision.active,
        revision.recalled,
        budget,
        min(budget, max(0.0, budget - spent)),
        "" if resident.settings.monitor_only else resident.index.name,
        "text" if isinstance(model, Network) else "image",
        default_bottleneck(model),
        resident.settings.teacher,
        len(resident.list_unverified()),
        restored_backup_time=resident.ledger.restored_backup_time,
    )


def get_edit(resident: Resident, ablation_id: str) -> Found:
    edit = resident.ledger.edit(ablation_id)
    # Read after the edit, and from the ledger, so that it is never older than the edit.
    revision = resident.ledger.head() or resident.origin
    return Found(revision.number, entry(edit, revision))


def list_edits(resident: Resident, request: ListEditsRequest) -> Page:
    refused = request.include_refused or bool(request.reference)
    rows = resident.ledger.edits(request.after, request.size + 1, request.reference, refused)
    revision = resident.ledger.head() or resident.origin
    before = accumulate((len(edit.request.encode()) for _, edit in rows), initial=0)
    edits, token = paged(rows, min(request.size, sum(used <= PAGE_BYTES for used in before)))
    return Page(revision.number, tuple(entry(edit, revision) for edit in edits), token)


def list_audit_entries(resident: Resident, request: PageRequest) -> AuditPage:
    signed, seal = resident.ledger.audit.page(request.after, request.size)
    said = [envelopes.content(envelope) | {"envelope": json.dumps(envelope)} for envelope in signed]
    entries = tuple(TypeAdapter(AuditEntry).validate_python(one) for one in said)
    token = "" if seal else str(entries[-1].sequence)
    return AuditPage(resident.revision.number, entries, token, json.dumps(seal) if seal else "")


def paged[Row](rows: Sequence[tuple[int, Row]], size: int) -> tuple[list[Row], str]:
    """The first of some rows with their positions, and the token for the rest."""
    return [row for _, row in rows[:size]], str(rows[size - 1][0]) if len(rows) > size else ""


def named(ledger: Ledger, ablation_id: str, reference: str) -> list[Edit]:
    """The one request with that id, or all with that reference."""
    if not (edits := [ledger.edit(ablation_id)] if ablation_id else list(ledger.scan(reference))):
        raise UnknownEdit("no request has that reference")
    return edits


def request_of(edit: Edit) -> AblateRequest:
    return AblateRequest.model_validate_json(edit.request)


def entry(edit: Edit, revision: Revision) -> Entry:
    if declined := edit.declined:
        state, refusal = "ROLLED_BACK" if declined.withdrawn else "REFUSED", (declined.reason, declined.message)
    else:
        state = "REVIVED" if edit.id in revision.recalled else "ACTIVE" if edit.id in revision.active else "ROLLED_BACK"
        refusal = ("", "")
    result = edit.result
    if result and not result.neighbour_probes and not result.debiasing:
        # Before state format 4, retention without any probe was stored as 1.
        attempts = tuple(replace(attempt, neighbour_retention=None) for attempt in result.cascade_attempts)
        result = replace(
            result, neighbour_retention_before=None, neighbour_retention_after=None, cascade_attempts=attempts
        )
    flags = edit.purged, edit.id in revision.verified
    return Entry(edit.id, f"EDIT_STATE_{state}", edit.create_time, request_of(edit), result, *refusal, *flags)
