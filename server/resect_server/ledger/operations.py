"""Operations: the tasks that each has left, and the outcomes of those that it has done."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from resect_server.errors import UnknownOperation
from resect_server.ledger.database import Database


@dataclass(frozen=True)
class OperationRecord:
    position: int
    name: str
    request_id: str
    body_hash: str
    kind: str
    caller: str
    create_time: str
    total: int
    finished: int
    cancelled: bool

    @property
    def done(self) -> bool:
        return bool(self.cancelled) or self.finished == self.total


@dataclass(frozen=True)
class PendingTask:
    """A task that has no outcome yet. `request` is JSON."""

    operation: str
    kind: str
    position: int
    request: str


class OperationTable:
    """Tasks and outcomes are JSON. A task's request is deleted as its outcome is stored."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, kind: str, request_id: str, body_hash: str, caller: str, tasks: Sequence[str]) -> str:
        name = uuid.uuid4().hex[:12]
        row = (name, request_id, body_hash, kind, caller, datetime.now(UTC).isoformat(), len(tasks))
        with self._database.transaction():
            self._database.run("INSERT INTO operations VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0, 0)", *row)
            for position, request in enumerate(tasks):
                self._database.run("INSERT INTO tasks VALUES (?, ?, ?)", name, position, request)
        return name

    def get(self, name: str) -> OperationRecord:
        for record in self._where("name = ?", name):
            return record
        raise UnknownOperation(f"no operation has the name {name[:64]!r}")

    def begun_by(self, request_id: str) -> OperationRecord | None:
        return next(iter(self._where("request_id = ? AND request_id != '' ORDER BY position DESC", request_id)), None)

    def unfinished(self) -> list[OperationRecord]:
        return self._where("finished < total AND NOT cancelled ORDER BY position")

    def page(self, after: int, limit: int) -> list[OperationRecord]:
        return self._where("position > ? ORDER BY position LIMIT ?", after, limit)

    def tasks(self, name: str, limit: int) -> list[str]:
        """The next that have no outcome."""
        query = "SELECT request FROM tasks WHERE operation = ? ORDER BY position LIMIT ?"
        return [request for (request,) in self._database.run(query, name, limit)]

    def get_consecutive_tasks(self, name: str, first: int, limit: int) -> list[str]:
        """Up to `limit` requests from the position `first`, ending before the first task that a purge has deleted."""
        query = "SELECT position, request FROM tasks WHERE operation = ? AND position >= ? ORDER BY position LIMIT ?"
        rows = enumerate(self._database.run(query, name, first, limit), first)
        return [request for expected_position, (position, request) in rows if position == expected_position]

    def list_pending_tasks(self) -> list[PendingTask]:
        query = (
            "SELECT name, kind, tasks.position, request FROM tasks JOIN operations ON name = operation "
            "ORDER BY operations.position, tasks.position"
        )
        return [PendingTask(*row) for row in self._database.run(query)]

    def outcomes(self, name: str, first: int = 0, limit: int = -1) -> list[str]:
        query = "SELECT record FROM outcomes WHERE operation = ? AND position >= ? ORDER BY position LIMIT ?"
        return [record for (record,) in self._database.run(query, name, first, limit)]

    def finish(self, name: str, position: int, outcome: str) -> None:
        with self._database.transaction():
            self.store_outcome(name, position, outcome)
            self.mark_finished(name, position)

    def store_outcome(self, name: str, position: int, outcome: str) -> None:
        """Replaces a task with its outcome, inside the caller's transaction. Clients see it after `mark_finished`."""
        self._database.run("INSERT INTO outcomes VALUES (?, ?, ?)", name, position, outcome)
        self._database.run("DELETE FROM tasks WHERE operation = ? AND position = ?", name, position)

    def mark_finished(self, name: str, position: int) -> None:
        self._database.run("UPDATE operations SET finished = ? WHERE name = ?", position + 1, name)

    def cancel(self, name: str) -> None:
        with self._database.transaction():
            self._database.run("UPDATE operations SET cancelled = finished < total WHERE name = ?", name)
            self._database.run("DELETE FROM tasks WHERE operation = ?", name)

    def _where(self, clause: str, *values: object) -> list[OperationRecord]:
        return [
            OperationRecord(*row) for row in self._database.run(f"SELECT * FROM operations WHERE {clause}", *values)
        ]
