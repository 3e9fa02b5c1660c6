"""The state folder: a SQLite database, and the tensor files that it names. docs/state.md gives the format."""

import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import structlog
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from safetensors.torch import save
from torch import Tensor

from resect_server.errors import StartError, StorageFailed, UnknownEdit
from resect_server.ledger.audit import AuditLog, Deed
from resect_server.ledger.database import Database
from resect_server.ledger.directory import check_state_directory, read_generation, write_generation
from resect_server.ledger.files import (
    DATABASE,
    EXAMPLES,
    GENERATION,
    KEY,
    LOCK,
    TENSORS,
    TensorFiles,
    encode_delta,
    name_of,
    sync_folder,
)
from resect_server.ledger.operations import OperationTable, PendingTask
from resect_server.ledger.records import Edit, Receipt, Revision
from resect_server.ledger.revisions import RevisionTable
from resect_server.ledger.staging import delete_abandoned_staging_directories
from resect_server.ledger.wiping import Json, wipe_records, without_foreign
from resect_server.model.delta import Delta, from_tensors

SCAN_ROWS = 100
_EDIT, _RECEIPT = TypeAdapter(Edit), TypeAdapter(Receipt)

log = structlog.get_logger()


@dataclass(frozen=True)
class CaptureUpdate:
    """A capture's new JSON record, and its new states if they changed."""

    name: str
    record: str
    states: Tensor | None


@dataclass(frozen=True)
class PurgeChanges:
    """What one purge writes.

    edits: the wiped records that replace the purged requests'.
    task_outcomes: the JSON outcome of each pending task that is deleted.
    wipe_unowned_text: as in `wipe_records`.
    """

    edits: Sequence[Edit]
    task_outcomes: Mapping[PendingTask, str]
    captures: Sequence[CaptureUpdate]
    wipe_unowned_text: Callable[[Json], Json]


class Ledger:
    """One daemon at a time holds a folder. Any thread may read; one commits."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with ExitStack() as opened:
            try:
                check_state_directory(folder)
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                opened.enter_context(FileLock(folder / LOCK, timeout=0, thread_local=False, mode=0o600))
                self._database = Database(folder / DATABASE)
                opened.callback(self._database.close)
                self._run = self._database.run
                self._files = TensorFiles(folder / TENSORS)
                _make_private(folder)
                if self._database.version == 0:
                    sync_folder(folder.parent)
                self._database.check()
                self._database.configure()
                orphaned_names = self._check_generation()
                self._database.migrate()
                self.audit = AuditLog(self._database, folder / KEY)
                self._retain_orphaned_files(orphaned_names)
                self.restored_backup_time = self._read_restored_backup_time()
                self._record_generation()
                try:
                    self.scrub()
                except StorageFailed as error:
                    # A full disk does not keep the model from being served.
                    log.warning("the cleanup of the state directory is incomplete", cause=str(error))
            except Timeout:
                raise StartError(f"another resectd is using the state folder {folder}") from None
            except (OSError, sqlite3.Error, StorageFailed) as error:
                raise StartError(f"cannot open the state folder {folder}: {error}") from error
            self._opened = opened.pop_all()
        self.operations = OperationTable(self._database)
        self._revisions = RevisionTable(self._database)

    def _check_generation(self) -> list[str]:
        """Refuses a ledger that is older than its directory. Returns the tensor files that the ledger does not list."""
        version = self._database.version
        tables = ["files"] * (version >= 1) + ["disposable_files", "orphaned_files"] * (version >= 4)
        orphaned_names = self._files.list_unknown(
            {name for table in tables for (name,) in self._run(f"SELECT name FROM {table}")}
        )
        generation = self._get_generation() if version >= 4 else 0
        # Without a generation file, an orphaned file may be from a commit that an earlier release did not finish.
        expected_generation = read_generation(self.folder)
        if expected_generation is not None and (orphaned_names or generation < expected_generation):
            raise StartError(
                f"{self.folder / DATABASE} is older than the rest of its directory: it is at generation {generation}, "
                f"the directory is at {expected_generation}, and {len(orphaned_names)} files in {TENSORS}/ are not in "
                "it. Nothing was deleted. Put the newer ledger back, or restore a backup into an empty directory. To "
                f"serve this ledger without the later edits and purges, delete {self.folder / GENERATION}"
            )
        return orphaned_names

    def _retain_orphaned_files(self, names: Sequence[str]) -> None:
        """They may be the deltas of a newer ledger, so they are never deleted."""
        if not names:
            return
        log.warning("tensor files that the ledger does not list are retained", file_count=len(names))
        with self._database.transaction():
            for name in names:
                self._run("INSERT INTO orphaned_files VALUES (?)", name)
            # From format 4 on, only a newer ledger can have left them.
            if self._get_generation() and (last_time := self.audit.get_last_time()):
                self._run("INSERT INTO restores VALUES (?)", last_time)

    def _read_restored_backup_time(self) -> datetime | None:
        times = [datetime.fromisoformat(time) for (time,) in self._run("SELECT backup_time FROM restores")]
        if times:
            message = "the state was restored from a backup: later edits and purges are missing"
            log.warning(message, backup_time=max(times).isoformat())
        return max(times, default=None)

    def _get_generation(self) -> int:
        return int(self._run("SELECT number FROM generation")[0][0])

    def _record_generation(self) -> None:
        if (generation := self._get_generation()) != read_generation(self.folder):
            write_generation(self.folder, generation)

    def close(self) -> None:
        self._opened.close()

    def bind(self, model: str, digest: str) -> str:
        """Ties a new folder to its base model, or checks an old one's. Returns a name unique to this folder."""
        if not self._run("SELECT 1 FROM base"):
            self._run("INSERT INTO base VALUES (?, ?, ?)", model, digest, uuid.uuid4().hex)
        [(first_model, first_digest, namespace)] = self._run("SELECT model, digest, namespace FROM base")
        if first_digest != digest:
            raise StartError(
                f"the state folder {self.folder} belongs to the base model {first_model} (digest {first_digest[:12]}), "
                f"and {model} has other weights (digest {digest[:12]}): serve that model, or use another --state-dir"
            )
        return str(namespace)

    def head(self) -> Revision | None:
        return self._revisions.first("ORDER BY number DESC")

    def revision(self, number: int) -> Revision | None:
        return self._revisions.first("WHERE number = ?", number)

    def latest_with(self, digest: str) -> Revision | None:
        """The last revision that had these very weights."""
        return self._revisions.first("WHERE digest = ? ORDER BY number DESC", digest)

    def edit(self, ablation_id: str) -> Edit:
        for (record,) in self._run("SELECT record FROM edits WHERE id = ?", ablation_id):
            return _EDIT.validate_json(record)
        raise UnknownEdit(f"no edit has the id {ablation_id[:64]!r}")

    def edits(self, after: int, limit: int, reference: str = "", refused: bool = True) -> list[tuple[int, Edit]]:
        """Edits and their positions, oldest first."""
        wanted = "position > ? AND ? IN ('', reference) AND refused <= ?"
        query = f"SELECT position, record FROM edits WHERE {wanted} ORDER BY 1 LIMIT ?"
        return [(at, _EDIT.validate_json(record)) for at, record in self._run(query, after, reference, refused, limit)]

    def scan(self, reference: str = "") -> Iterator[Edit]:
        """Every request, or every one with that reference, refused ones too."""
        after = 0
        while rows := self.edits(after, SCAN_ROWS, reference):
            after = rows[-1][0]
            yield from (edit for _, edit in rows)

    def edits_of(self, forget_text: str) -> list[Edit]:
        """Those whose request has just this text."""
        text = "json_extract(json_extract(record, '$.request'), '$.forget_text')"
        rows = self._run(f"SELECT record FROM edits WHERE {text} = ? AND NOT refused AND NOT purged", forget_text)
        return [_EDIT.validate_json(record) for (record,) in rows]

    def purged(self) -> frozenset[str]:
        return frozenset(key for (key,) in self._run("SELECT id FROM edits WHERE purged"))

    def receipt(self, request_id: str) -> Receipt | None:
        rows = self._run("SELECT record FROM receipts WHERE request_id = ?", request_id)
        return _RECEIPT.validate_json(rows[0][0]) if rows else None

    def evaluations(self, ablation_id: str) -> list[str]:
        """As JSON, oldest first."""
        return [
            row[0] for row in self._run("SELECT record FROM evaluations WHERE id = ? ORDER BY position", ablation_id)
        ]

    def vector(self, ablation_id: str) -> Tensor:
        [(name,)] = self._run("SELECT vector FROM edits WHERE id = ?", ablation_id)
        return self._files.read(name)["vector"]

    def delta(self, name: str) -> Delta:
        return from_tensors(self._files.read(name))

    @staticmethod
    def name_for(delta: Delta) -> str:
        """What `commit` will store the delta as."""
        return name_of(encode_delta(delta))

    def commit(
        self,
        deed: Deed | None,
        revision: Revision | None = None,
        deltas: Iterable[Delta] = (),
        edits: Sequence[Edit] = (),
        vector: Tensor | None = None,
        receipt: Receipt | None = None,
    ) -> None:
        """Files first, then one transaction, which is the commit point. `vector` is a new edit's raw forget vector."""
        contents = [encode_delta(delta) for delta in deltas]
        if vector is not None:
            contents.append(save({"vector": vector.contiguous()}))
        with self._storing(contents) as names:
            if revision:
                self._revisions.add(revision)
            for edit in edits:
                self._put(edit, "" if vector is None else names[-1])
            if receipt:
                record = without_foreign(_RECEIPT.dump_json(receipt))
                self._run("INSERT INTO receipts VALUES (?, ?)", receipt.request_id, record)
            if deed:
                self.audit.append(deed)

    def note_checks(self, revision: Revision) -> None:
        """Records what later rechecks found about a revision."""
        self._revisions.update(revision)

    def note_evaluation(self, ablation_id: str, record: str) -> None:
        self._run("INSERT INTO evaluations VALUES (NULL, ?, ?)", ablation_id, record)

    def note_capture(self, name: str, record: str, states: Tensor) -> None:
        with self._storing([save({"states": states.contiguous()})]) as [file]:
            self._run("INSERT INTO captures VALUES (NULL, ?, ?, ?)", name, file, record)

    def capture(self, name: str) -> tuple[str, Tensor] | None:
        rows = self._run("SELECT record, file FROM captures WHERE name = ?", name)
        return (rows[0][0], self._files.read(rows[0][1])["states"]) if rows else None

    def captures(self, after: int, limit: int) -> list[tuple[int, str]]:
        return self._run("SELECT position, record FROM captures WHERE position > ? ORDER BY 1 LIMIT ?", after, limit)

    def purge(self, deed: Deed, changes: PurgeChanges) -> None:
        """Applies `changes` in one transaction. `scrub` must follow."""
        new_states = {one.name: one.states for one in changes.captures if one.states is not None}
        with self._storing([save({"states": states.contiguous()}) for states in new_states.values()]) as names:
            released_names = []
            for edit in changes.edits:
                released_names += self._run("SELECT vector FROM edits WHERE id = ? AND vector != ''", edit.id)
                self._put(edit, "")
                self._run("UPDATE edits SET vector = '' WHERE id = ?", edit.id)
            for capture_name, file_name in zip(new_states, names, strict=True):
                released_names += self._run("SELECT file FROM captures WHERE name = ?", capture_name)
                self._run("UPDATE captures SET file = ? WHERE name = ?", file_name, capture_name)
            for capture in changes.captures:
                self._run("UPDATE captures SET record = ? WHERE name = ?", capture.record, capture.name)
            used_names = set(self._run("SELECT vector FROM edits UNION SELECT file FROM captures"))
            for (name,) in set(released_names) - used_names:
                self._run("DELETE FROM files WHERE name = ?", name)
                self._run("DELETE FROM orphaned_files WHERE name = ?", name)
                self._run("INSERT OR IGNORE INTO disposable_files VALUES (?)", name)
            for task, outcome in changes.task_outcomes.items():
                self.operations.store_outcome(task.operation, task.position, outcome)
            wipe_records(self._database, {edit.id for edit in changes.edits}, changes.wipe_unowned_text)
            self.audit.append(deed)
            self._run("INSERT INTO unscrubbed VALUES (NULL)")

    def scrub(self) -> None:
        """Deletes disposable files and killed backups, and after a purge rewrites the database. Each start does too."""
        self._delete_disposable_files()
        if self._run("SELECT 1 FROM unscrubbed"):
            self._run("VACUUM")
            self._run("DELETE FROM unscrubbed")
        delete_abandoned_staging_directories(self.folder)

    @contextmanager
    def _storing(self, contents: Sequence[bytes]) -> Iterator[list[str]]:
        """Writes files, and then opens the transaction that names them. If that fails, they are deleted.

        They are first listed as disposable, which distinguishes an interrupted commit's files from a newer ledger's.
        """
        names = [name_of(data) for data in contents]
        try:
            if names:
                with self._database.transaction():
                    for name in names:
                        self._run("INSERT OR IGNORE INTO disposable_files VALUES (?)", name)
            for data in contents:
                self._files.write(data)
            with self._database.transaction():
                for name in names:
                    self._run("INSERT OR IGNORE INTO files VALUES (?)", name)
                    self._run("DELETE FROM disposable_files WHERE name = ?", name)
                yield names
                self._run("UPDATE generation SET number = number + 1")
                generation = self._get_generation()
        except Exception:
            with suppress(OSError, StorageFailed):
                self._delete_disposable_files()
            raise
        write_generation(self.folder, generation)

    def _put(self, edit: Edit, vector: str) -> None:
        self._run(
            "INSERT INTO edits VALUES (NULL, ?1, ?2, ?3, json_extract(?4, '$.reference'), ?5, ?6) ON CONFLICT (id) "
            "DO UPDATE SET record = excluded.record, reference = excluded.reference, purged = excluded.purged",
            *(edit.id, vector, without_foreign(_EDIT.dump_json(edit)), edit.request, edit.result is None, edit.purged),
        )

    def _delete_disposable_files(self) -> None:
        query = "SELECT name FROM disposable_files EXCEPT SELECT name FROM files EXCEPT SELECT name FROM orphaned_files"
        self._files.delete([name for (name,) in self._run(query)])
        if self._run("SELECT 1 FROM disposable_files"):
            self._run("DELETE FROM disposable_files")


def _make_private(folder: Path) -> None:
    """A restored copy may have come with other modes. The folder itself may be one that the user shares."""
    for path in (folder / name for name in (DATABASE, KEY, TENSORS, EXAMPLES)):
        if path.exists() and path.stat().st_mode & 0o077:
            path.chmod(path.stat().st_mode & 0o700)
