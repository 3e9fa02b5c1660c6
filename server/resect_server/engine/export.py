"""Export: make sure that every edit holds, then stream the checkpoint or an adapter, and a signed manifest."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from resect.audit import envelopes
from resect.audit.digests import CHUNK_BYTES, MANIFEST_FILE
from resect_server.engine.requests import ExportRequest
from resect_server.engine.resident import Resident
from resect_server.engine.revival import Rechecked, next_revision, recheck, refuse_revival, returned
from resect_server.engine.rollback import earlier
from resect_server.engine.worker import Job
from resect_server.errors import InvalidRequest
from resect_server.ledger.audit import now
from resect_server.ledger.records import Revision
from resect_server.model.adapters import adapter_files

REPAIR_ROUNDS = 3


@dataclass(frozen=True)
class Snapshot:
    """One revision's files. Commits replace tensors and never write into them, so any thread can stream these."""

    revision: int
    weights_digest: str
    total_bytes: int
    files: Mapping[str, Iterable[bytes]]
    manifest: Callable[[Mapping[str, str]], str]

    def pieces(self) -> Iterator[tuple[str, bytes]]:
        hashes = {}
        for path, chunks in self.files.items():
            digest = hashlib.sha256()
            data = None
            for data in chunks:
                digest.update(data)
                yield path, data
            if data is None:  # The manifest lists an empty file too, so the client has to create it.
                yield path, b""
            hashes[path] = digest.hexdigest()
        yield from ((MANIFEST_FILE, data) for data in _chunks(self.manifest(hashes).encode()))


def export(resident: Resident, request: ExportRequest, job: Job) -> Snapshot:
    if request.revision in (None, resident.revision.number):
        revision = _verify_current(resident, job)
    else:
        revision = _verify_earlier(resident, earlier(resident, request.revision or 0, "revision"), job)
    weights, checkpoint = resident.draft(revision.patches).weights, resident.model.checkpoint
    if request.adapter:
        if not revision.patches:
            raise InvalidRequest(f"adapter: revision {revision.number} has no edits to make an adapter of")
        made = adapter_files(weights)
        total, files = sum(map(len, made.values())), {path: _chunks(data) for path, data in made.items()}
    else:
        total, files = sum(path.stat().st_size for path in checkpoint.files()), weights.files()
    resident.ledger.commit(resident.deed("export", job, (), revision))
    manifest = partial(_manifest, resident, revision, resident.purged, request.adapter)
    return Snapshot(revision.number, revision.weights_digest, total, files, manifest)


def _verify_current(resident: Resident, job: Job) -> Revision:
    revision = resident.revision
    watched = [key for key in revision.standing if key not in resident.purged]
    checked = Rechecked(resident.current, (), (), ())
    suspects = [key for key in watched if key not in revision.verified]
    for _ in range(REPAIR_ROUNDS):
        checked = recheck(resident, checked.draft, suspects, None, job)
        # Repairs make other weights, on which the edits verified earlier are verified no longer.
        if not checked.repaired or (suspects == watched and not checked.revived):
            break
        suspects = watched
    refuse_revival(checked.revived, "nothing was exported. Roll those edits back and ablate their targets again")
    if checked.draft is resident.current:
        resident.note_checks(replace(revision, verified=tuple(dict.fromkeys([*revision.verified, *watched]))))
    else:
        repaired = next_revision(resident, checked, job)
        owners = dict.fromkeys(patch.owner for patch in checked.draft.patches[len(revision.patches) :])
        resident.commit(checked.draft, repaired, resident.deed("repair", job, list(owners), repaired), job)
    return resident.revision


def _verify_earlier(resident: Resident, revision: Revision, job: Job) -> Revision:
    suspects = [key for key in revision.standing if key not in revision.verified and key not in resident.purged]
    back = returned(resident, resident.draft(revision.patches), list(map(resident.ledger.edit, suspects)), job)
    refuse_revival([edit.id for edit in back], "an earlier revision cannot be changed. Roll back to it, then export")
    revision = replace(revision, verified=(*revision.verified, *suspects))
    resident.note_checks(revision)
    return revision


def _manifest(
    resident: Resident, revision: Revision, purged_ids: Collection[str], adapter: bool, files: Mapping[str, str]
) -> str:
    """`purged_ids` is the set at the time of the rechecks, which skip those edits."""
    statement = {
        "time": now(),
        "revision": revision.number,
        "weights_digest": revision.weights_digest,
        "base_digest": resident.origin.weights_digest,
        "ablation_ids": [key for key in revision.standing if key not in purged_ids],
        "purged_ablation_ids": [key for key in revision.active if key in purged_ids],
        "revived_ablation_ids": revision.revived,
        "adapter": adapter,
        "files": files,
    }
    return envelopes.readable(resident.ledger.audit.sign(envelopes.MANIFEST, statement))


def _chunks(data: bytes) -> Iterator[bytes]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
