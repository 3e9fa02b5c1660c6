"""The ledger's SQLite file, and its schema through every format. docs/state.md describes the current one."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from resect_server.errors import DamagedFile, StartError, StorageFailed

# A backup creates this table in a snapshot of any format.
RESTORES_TABLE = "CREATE TABLE IF NOT EXISTS restores (backup_time TEXT NOT NULL);"

# Each script takes a folder from the format before it to its own. Append, and never change one.
MIGRATIONS = (
    """
    CREATE TABLE base (model TEXT NOT NULL, digest TEXT NOT NULL, namespace TEXT NOT NULL);
    CREATE TABLE revisions (number INTEGER PRIMARY KEY, digest TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX revisions_by_digest ON revisions (digest);
    CREATE TABLE edits (
        position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, vector TEXT NOT NULL, record TEXT NOT NULL
    );
    CREATE TABLE receipts (request_id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE files (name TEXT PRIMARY KEY);
    """,
    """
    ALTER TABLE edits ADD COLUMN reference TEXT NOT NULL DEFAULT '';
    ALTER TABLE edits ADD COLUMN refused INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE edits ADD COLUMN purged INTEGER NOT NULL DEFAULT 0;
    UPDATE edits SET reference = json_extract(json_extract(record, '$.request'), '$.reference');
    CREATE INDEX edits_by_reference ON edits (reference);
    CREATE INDEX edits_by_text ON edits (json_extract(json_extract(record, '$.request'), '$.forget_text'));
    CREATE TABLE audit (sequence INTEGER PRIMARY KEY, envelope TEXT NOT NULL);
    CREATE TABLE evaluations (position INTEGER PRIMARY KEY, id TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX evaluations_by_id ON evaluations (id);
    CREATE TABLE operations (
        position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, request_id TEXT NOT NULL, body_hash TEXT NOT NULL,
        kind TEXT NOT NULL, caller TEXT NOT NULL, create_time TEXT NOT NULL, total INTEGER NOT NULL,
        finished INTEGER NOT NULL DEFAULT 0, cancelled INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE tasks (operation TEXT, position INTEGER, request TEXT NOT NULL, PRIMARY KEY (operation, position));
    CREATE TABLE outcomes (operation TEXT, position INTEGER, record TEXT NOT NULL, PRIMARY KEY (operation, position));
    CREATE TABLE captures (position INTEGER PRIMARY KEY, name TEXT NOT NULL, file TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX captures_by_name ON captures (name);
    """,
    """
    CREATE TABLE runs (
        position INTEGER PRIMARY KEY, file TEXT NOT NULL, owner TEXT NOT NULL, cause TEXT NOT NULL,
        since INTEGER NOT NULL, until INTEGER
    );
    CREATE TABLE unscrubbed (purge INTEGER PRIMARY KEY);
    CREATE INDEX operations_by_request ON operations (request_id);
    """,
    f"""
    CREATE TABLE generation (number INTEGER NOT NULL);
    INSERT INTO generation VALUES (0);
    CREATE TABLE disposable_files (name TEXT PRIMARY KEY);
    CREATE TABLE orphaned_files (name TEXT PRIMARY KEY);
    {RESTORES_TABLE}
    """,
)
FORMAT = len(MIGRATIONS)
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
FAILURES = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_BUSY,
)

log = structlog.get_logger()


class Database:
    """Safe to use from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mutex = threading.RLock()
        # The timeout is how long a commit waits for a backup to end its read.
        self._connection = sqlite3.connect(path, timeout=30, check_same_thread=False, isolation_level=None)

    def close(self) -> None:
        with self._mutex:
            self._connection.close()

    @property
    def version(self) -> int:
        return int(self.run("PRAGMA user_version")[0][0])

    def configure(self) -> None:
        """Sets the connection's options, and refuses a format that this release cannot read."""
        self.run("PRAGMA synchronous = EXTRA")
        self.run("PRAGMA secure_delete = ON")
        if (version := self.version) > FORMAT:
            folder = self._path.parent
            raise StartError(f"the state folder {folder} has format {version}; this release reads up to {FORMAT}")

    def migrate(self) -> None:
        if (version := self.version) < FORMAT:
            scripts = "".join(MIGRATIONS[version:])
            self._connection.executescript(f"BEGIN; {scripts} PRAGMA user_version = {FORMAT}; COMMIT;")

    def check(self) -> None:
        """A damaged index could hide the last revision, and with it an edit."""
        if (found := self.run("PRAGMA integrity_check(1)")) != [("ok",)]:
            raise self._damaged(found[0][0])

    def copy_to(self, other: sqlite3.Connection) -> None:
        with self._using():
            self._connection.backup(other)

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._using():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing, and unseen by other threads until it ends. One inside another is a part of it."""
        with self._using():
            if self._connection.in_transaction:
                yield
                return
            with self._connection:
                self.run("BEGIN IMMEDIATE")
                yield

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._mutex:
                yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if code == sqlite3.SQLITE_IOERR_DIR_FSYNC:
                # The one failure that comes after the commit point. The commit can be neither taken back nor promised,
                # and to go on would be to serve other weights than the ledger's. A start settles it.
                log.critical("stopping: a commit could not be synced", file=str(self._path))
                os._exit(1)
            if code & 0xFF in DAMAGE:
                raise self._damaged(error) from error
            if code & 0xFF in FAILURES:
                raise StorageFailed(f"cannot use {self._path}: {error}") from error
            raise

    def _damaged(self, cause: object) -> DamagedFile:
        return DamagedFile(f"{self._path} is damaged, so restore the state folder from a backup: {cause}")
