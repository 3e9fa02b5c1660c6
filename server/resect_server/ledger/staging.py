"""Staging directories of backups. Each is registered in the state directory, so that a killed backup's is deleted."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from resect_server.errors import StorageFailed
from resect_server.ledger.files import sync_folder

MARKER_PREFIX = "backup-"
MARKER_PATTERN = MARKER_PREFIX + "[0-9a-f]" * 32


@contextmanager
def create_staging_directory(state_directory: Path, parent: Path) -> Iterator[Path]:
    """Yields a new directory in `parent`, and deletes it on exit unless it was renamed.

    A marker file in `state_directory` holds its path, and is locked for as long as this process uses it.
    """
    marker = state_directory / f"{MARKER_PREFIX}{uuid.uuid4().hex}"
    staging_directory = parent.resolve() / _get_staging_name(marker)
    with ExitStack() as cleanup:
        # A state directory on a full or read-only file system must still be backed up.
        with suppress(OSError):
            file = cleanup.enter_context(marker.open("xb", buffering=0))
            cleanup.callback(marker.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            marker.chmod(0o644)  # The daemon may run as another user than the backup.
            file.write(os.fsencode(staging_directory))
            os.fsync(file.fileno())
            sync_folder(state_directory)
        staging_directory.mkdir(mode=0o700)
        cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        yield staging_directory


def delete_abandoned_staging_directories(state_directory: Path) -> None:
    """Deletes those whose backup process has exited. Raises StorageFailed if one cannot be deleted."""
    failures = []
    for marker in state_directory.glob(MARKER_PATTERN):
        try:
            with suppress(BlockingIOError, FileNotFoundError), marker.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                staging_directory = Path(os.fsdecode(file.read()))
                # An empty marker belongs to a backup that has not locked it yet.
                if staging_directory.name == _get_staging_name(marker):
                    if staging_directory.exists():
                        shutil.rmtree(staging_directory)
                    marker.unlink()
        except OSError as error:
            failures.append(str(error))
    if failures:
        raise StorageFailed(f"cannot delete the .partial directory of a killed backup: {'; '.join(failures)}")


def _get_staging_name(marker: Path) -> str:
    return f"resect-{marker.name}.partial"
