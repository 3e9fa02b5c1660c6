"""Receiving a checkpoint: the folder appears whole and checked, or not at all."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from resect.audit.digests import MANIFEST_FILE, checkpoint_digest
from resect.errors import ExportError
from resect.requests import OnProgress
from resect.v1 import surgery_pb2 as pb

LOCK_FILE = ".resect-export.lock"
STAGING_NAME = re.compile(r"\.partial-[0-9a-f]{8}")
JOURNAL_FILE = ".resect-journal.json"
"""In a staging directory, once its files are verified: the names that are being moved to the output directory."""


@dataclass(frozen=True)
class Exported:
    folder: Path
    revision: int
    weights_digest: str
    total_bytes: int


class Receiver:
    """Gathers the pieces in a staging folder."""

    def __init__(self, folder: Path, staging: Path, adapter: bool, on_progress: OnProgress | None) -> None:
        self._folder = folder
        self._staging = staging
        self._adapter = adapter
        self._on_progress = on_progress
        self._last = pb.ExportResponse()
        self._received = 0

    def write(self, piece: pb.ExportResponse) -> None:
        path = (self._staging / piece.path).resolve()
        if not path.is_relative_to(self._staging):
            raise ExportError(f"the daemon sent a path outside the folder: {piece.path!r}", "EXPORT_FAILED")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece.data)
        self._last = piece
        self._received += len(piece.data) * (piece.path != MANIFEST_FILE)
        if self._on_progress:
            self._on_progress(pb.Progress(stage="writing", fraction=self._received / piece.total_bytes))

    def finish(self) -> Exported:
        last = self._last
        whole = self._received == last.total_bytes and last.path == MANIFEST_FILE
        if not whole or (not self._adapter and checkpoint_digest(self._staging) != last.weights_digest):
            cause = "the weights received do not match the daemon's digest: has its base checkpoint changed on disk?"
            raise ExportError(cause, "EXPORT_FAILED")
        names = [path.name for path in self._staging.iterdir()]
        (self._staging / JOURNAL_FILE).write_text(json.dumps(names))
        for name in sorted(names, key=lambda name: name in ("config.json", "adapter_config.json")):
            (self._staging / name).rename(self._folder / name)
        return Exported(self._folder, last.revision, last.weights_digest, last.total_bytes)


@contextmanager
def receiving(destination: str | os.PathLike[str], adapter: bool, on_progress: OnProgress | None) -> Iterator[Receiver]:
    """Stages inside `destination`, which may be a mount point. config.json is moved into place last.

    The lock distinguishes a running export from a killed one, whose leftovers are deleted.
    """
    output_directory = Path(destination).resolve()
    staging = output_directory / f".partial-{uuid.uuid4().hex[:8]}"
    existed = output_directory.exists()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(output_directory):
            _check_empty(output_directory)
            _delete_leftovers(output_directory)
            staging.mkdir()
            try:
                yield Receiver(output_directory, staging, adapter, on_progress)
            finally:
                _delete_leftovers(output_directory)
    except OSError as error:
        raise ExportError(f"cannot write to {output_directory}: {error.strerror}", "EXPORT_FAILED") from error
    finally:
        if not existed:
            with suppress(OSError):  # Only an empty directory is removed.
                output_directory.rmdir()


@contextmanager
def _lock_directory(output_directory: Path) -> Iterator[None]:
    lock = FileLock(output_directory / LOCK_FILE, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise ExportError(f"another export is writing to {output_directory}", "EXPORT_FAILED") from None
    try:
        yield
    finally:
        lock.release()
        (output_directory / LOCK_FILE).unlink(missing_ok=True)


def _check_empty(output_directory: Path) -> None:
    expected = {output_directory / LOCK_FILE, *_find_leftovers(output_directory)}
    if unexpected := sorted(set(output_directory.iterdir()) - expected):
        raise ExportError(
            f"{output_directory} is not empty (it contains {unexpected[0].name}): export to a new or empty directory",
            "EXPORT_FAILED",
        )


def _find_leftovers(output_directory: Path) -> list[Path]:
    """Returns each staging directory, preceded by the entries that an interrupted `finish` moved out of it."""
    leftovers = []
    entries = list(output_directory.iterdir())
    for staging in entries:
        if STAGING_NAME.fullmatch(staging.name) and staging.is_dir(follow_symlinks=False):
            with suppress(FileNotFoundError, ValueError):  # Without a complete journal, nothing has been moved.
                names = json.loads((staging / JOURNAL_FILE).read_text())
                moved_names = [name for name in names if not (staging / name).exists()]
                if moved_names != names:
                    leftovers += [path for path in entries if path.name in moved_names]
            leftovers.append(staging)
    return leftovers


def _delete_leftovers(output_directory: Path) -> None:
    for path in _find_leftovers(output_directory):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
