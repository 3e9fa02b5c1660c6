"""Storage for uploaded checkpoints, in `uploads/ID/` under the state directory.

`uploads/` can also contain a user's files. Each upload therefore has a journal, `.resect-upload-ID`, to which a file
name is appended before that file is created. Only the files in a journal are ever deleted.
"""

import os
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from resect_server.errors import BadCheckpoint

MAX_UPLOADS = 4
MAX_FILES = 1000
MAX_FILE_NAME_BYTES = 255
# A float32 checkpoint of a 16-bit model is twice its size.
MAX_SIZE_RATIO = 3
FILE_NAME = re.compile(r"[^/\\\x00-\x1f]+\.(json|safetensors)")

_lock = threading.Lock()
_pending_directories: set[Path] = set()


def get_root(state_directory: Path) -> Path:
    return state_directory / "uploads"


def is_upload(directory: Path) -> bool:
    """Whether the daemon created `directory`. A copy or a link under another name is not an upload."""
    return _get_journal(directory).is_file() and not directory.is_symlink()


@contextmanager
def create_upload(state_directory: Path) -> Iterator[Path]:
    """Yields a new upload directory. If the block raises, it is deleted; otherwise the oldest uploads are evicted."""
    directory = get_root(state_directory) / uuid.uuid4().hex
    with _lock:
        _pending_directories.add(directory)
    try:
        directory.mkdir(mode=0o700, parents=True)
        _get_journal(directory).touch(mode=0o600)
        yield directory
        with _lock:
            # Eviction is in order of completion. The clock of the file system can be too coarse to give that order.
            os.utime(_get_journal(directory), ns=(time.time_ns(),) * 2)
            _pending_directories.remove(directory)
            completed = [path for path in _list_uploads(state_directory) if path not in _pending_directories]
            for path in sorted(completed, key=lambda path: _get_journal(path).stat().st_mtime_ns)[:-MAX_UPLOADS]:
                _delete_upload(path)
    except BaseException:
        with _lock:
            _delete_upload(directory)
            _pending_directories.discard(directory)
        raise


def write_files(directory: Path, pieces: Iterable[tuple[str, bytes]], model_bytes: int) -> None:
    """Appends each (file name, data) piece to its file. `model_bytes` is the size of the resident checkpoint."""
    names: set[str] = set()
    byte_count = 0
    for name, data in pieces:
        if name not in names:
            _validate_file_name(name)
            if len(names) == MAX_FILES:
                raise BadCheckpoint(f"the upload has more than {MAX_FILES} files")
            names.add(name)
            with _get_journal(directory).open("ab") as journal:
                journal.write(os.fsencode(name) + b"\n")
        if (byte_count := byte_count + len(data)) > MAX_SIZE_RATIO * model_bytes:
            raise BadCheckpoint(f"the upload is over {MAX_SIZE_RATIO} times the size of the resident model")
        with (directory / name).open("ab") as file:
            file.write(data)


def delete_all_uploads(state_directory: Path) -> None:
    for directory in _list_uploads(state_directory):
        _delete_upload(directory)


def _validate_file_name(name: str) -> None:
    if (length := len(name.encode())) > MAX_FILE_NAME_BYTES:
        raise BadCheckpoint(f"path: {name[:40]!r}... has {length} bytes, and the limit is {MAX_FILE_NAME_BYTES}")
    if not FILE_NAME.fullmatch(name):
        raise BadCheckpoint(f"path: {name[:100]!r} is not the bare name of a JSON or safetensors file")


def _get_journal(directory: Path) -> Path:
    return directory / f".resect-upload-{directory.name}"


def _list_uploads(state_directory: Path) -> list[Path]:
    return list(filter(is_upload, get_root(state_directory).glob("*")))


def _delete_upload(directory: Path) -> None:
    """A failure leaves the journal, so that the next start retries. A directory with other files in it remains."""
    journal = _get_journal(directory)
    with suppress(OSError):
        if journal.exists():
            names = set(map(os.fsdecode, journal.read_bytes().splitlines()))
            for path in [path for path in directory.iterdir() if path.name in names]:
                path.unlink()
            journal.unlink()
        directory.rmdir()
