"""Revisions. A patch is stored once for each unbroken run of revisions that has it, not once in each."""

import json
from collections.abc import Sequence

from pydantic import TypeAdapter

from resect_server.ledger.database import Database
from resect_server.ledger.records import Patch, Revision

_REVISION = TypeAdapter(Revision)


class RevisionTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, revision: Revision) -> None:
        """Appends it, inside the caller's transaction."""
        run, number = self._database.run, revision.number
        kept = 0
        for position, *patch in run("SELECT position, file, owner, cause FROM runs WHERE until IS NULL ORDER BY 1"):
            if revision.patches[kept : kept + 1] == (Patch(*patch),):
                kept += 1
            else:
                run("UPDATE runs SET until = ? WHERE position = ?", number, position)
        # The order of runs is the order of patches, so one that returns to the middle renews those after it.
        for new in revision.patches[kept:]:
            run("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, NULL)", new.file, new.owner, new.cause, number)
        run("INSERT INTO revisions VALUES (?, ?, ?)", number, revision.weights_digest, _without_patches(revision))

    def update(self, revision: Revision) -> None:
        change = "UPDATE revisions SET record = json_patch(record, ?) WHERE number = ?"
        self._database.run(change, _without_patches(revision), revision.number)

    def first(self, clause: str, *values: object) -> Revision | None:
        for number, record in self._database.run(f"SELECT number, record FROM revisions {clause} LIMIT 1", *values):
            stored = json.loads(record)
            # Before format 3 each record listed its own.
            return _REVISION.validate_python(
                stored if "patches" in stored else stored | {"patches": self._patches(number)}
            )
        return None

    def _patches(self, number: int) -> Sequence[Patch]:
        query = "SELECT file, owner, cause FROM runs WHERE since <= ?1 AND (until IS NULL OR until > ?1)"
        return [Patch(*row) for row in self._database.run(f"{query} ORDER BY position", number)]


def _without_patches(revision: Revision) -> str:
    return _REVISION.dump_json(revision, exclude={"patches"}).decode()
