"""A copy of a state directory as of one commit, taken with or without its daemon running."""

import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from resect_server.errors import StorageFailed
from resect_server.ledger.database import RESTORES_TABLE, Database
from resect_server.ledger.directory import has_ledger
from resect_server.ledger.files import (
    DATABASE,
    EXAMPLES,
    KEY,
    TENSORS,
    TensorFiles,
    list_hash_names,
    sync_folder,
    write_durably,
)
from resect_server.ledger.staging import create_staging_directory, delete_abandoned_staging_directories


def back_up(state_directory: Path, target: Path) -> int:
    """Creates `target` atomically, and returns its last revision. Every file is verified as it is copied."""
    if target.exists():
        raise StorageFailed(f"{target} exists already: a backup goes to a new directory")
    if not has_ledger(state_directory):
        raise StorageFailed(f"{state_directory} is not a state folder: it has no {DATABASE} that resectd created")
    # Purge reports this failure. It must not prevent a new backup.
    with suppress(StorageFailed):
        delete_abandoned_staging_directories(state_directory)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        closing(sqlite3.connect(":memory:", isolation_level=None)) as snapshot,
        create_staging_directory(state_directory, target.parent) as staging_directory,
    ):
        with closing(Database(state_directory / DATABASE)) as database:
            database.check()
            database.copy_to(snapshot)
        # The snapshot keeps its format, so that a backup taken before an upgrade still opens in the earlier release.
        snapshot.execute(RESTORES_TABLE)
        snapshot.execute("INSERT INTO restores VALUES (?)", [datetime.now(UTC).isoformat()])
        # Tensor files never change, and each was on the disk before the database named it.
        originals, copies = TensorFiles(state_directory / TENSORS), TensorFiles(staging_directory / TENSORS)
        for (name,) in snapshot.execute("SELECT name FROM files").fetchall():
            copies.write(originals.verified(name))
        for name in list_hash_names(state_directory / EXAMPLES):
            TensorFiles(staging_directory / EXAMPLES).write(TensorFiles(state_directory / EXAMPLES).verified(name))
        if (state_directory / KEY).exists():
            write_durably(staging_directory / KEY, (state_directory / KEY).read_bytes())
        # Written last, so that a backup that is killed while it copies tensors leaves no request text.
        write_durably(staging_directory / DATABASE, snapshot.serialize())
        staging_directory.rename(target)
        [(revision,)] = snapshot.execute("SELECT coalesce(max(number), 0) FROM revisions")
    sync_folder(target.parent)
    return int(revision)
