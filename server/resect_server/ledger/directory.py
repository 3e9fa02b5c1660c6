"""Checks on the state directory itself: that it belongs to resectd, and that its ledger is the latest one."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from resect_server.errors import DamagedFile, StartError, StorageFailed
from resect_server.ledger.files import DATABASE, GENERATION, KEY, LOCK, TENSORS, list_hash_names, write_durably

JOURNAL = f"{DATABASE}-journal"
LEDGER_TABLES = frozenset(["base", "revisions", "edits", "receipts", "files"])
"""Present in every state format."""

IGNORED_ENTRIES = frozenset(["lost+found", ".snapshot", ".snapshots", ".zfs", ".DS_Store", ".gitkeep"])
"""File systems and tools create these in a directory that is otherwise empty. The daemon never touches them."""

MAX_LISTED_ENTRIES = 5


def check_state_directory(directory: Path) -> None:
    """Raises StartError unless `directory` is missing, empty or a state directory. Writes nothing."""
    if not directory.exists() or has_ledger(directory):
        return
    if (directory / GENERATION).exists() or list_hash_names(directory / TENSORS):
        raise StartError(f"{directory} was a state directory, but its {DATABASE} is gone: restore it from a backup")
    foreign_names = sorted(
        path.name for path in directory.iterdir() if path.name not in IGNORED_ENTRIES and not _precedes_ledger(path)
    )
    if foreign_names:
        listing = ", ".join(foreign_names[:MAX_LISTED_ENTRIES]) + ", ..." * (len(foreign_names) > MAX_LISTED_ENTRIES)
        raise StartError(
            f"{directory} is neither empty nor a resectd state directory: it contains {listing}. "
            "Nothing was changed. Set --state-dir to a new or empty directory"
        )


def has_ledger(directory: Path) -> bool:
    """Whether `directory` contains a ledger.sqlite that resectd created, even a damaged one."""
    path = directory / DATABASE
    if not path.is_file():
        return False
    try:
        # With immutable=1, SQLite takes no lock, replays no journal and creates no file.
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as connection:
            return LEDGER_TABLES.issubset(name for (name,) in connection.execute("SELECT name FROM sqlite_schema"))
    except sqlite3.DatabaseError:
        # Damaged, or in the middle of a transaction. Opening it normally recovers it or reports the damage.
        return (directory / TENSORS).is_dir() and any((directory / name).exists() for name in (LOCK, KEY, JOURNAL))


def _precedes_ledger(path: Path) -> bool:
    """Whether `path` can exist before the schema does: after an interrupted first start, or as a provisioned key."""
    if path.name == TENSORS:
        return path.is_dir() and not any(path.iterdir())
    if path.name in (LOCK, DATABASE):
        return path.is_file() and path.stat().st_size == 0
    return path.name == KEY or (path.name == JOURNAL and path.with_name(DATABASE).exists())


def read_generation(directory: Path) -> int | None:
    """The ledger's commit count as last recorded outside the ledger. None for a backup, and before format 4."""
    path = directory / GENERATION
    try:
        return int(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise DamagedFile(f"{path} does not contain an integer: delete it if {DATABASE} is the latest one") from None


def write_generation(directory: Path, generation: int) -> None:
    """Called after the commit point, so it never raises. A stale value is lower, and cannot cause a refusal."""
    with suppress(StorageFailed):
        write_durably(directory / GENERATION, f"{generation}\n".encode())
