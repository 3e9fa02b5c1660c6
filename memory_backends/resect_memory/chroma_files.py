"""The files of embedded Chroma indexes. Their parent directory may also hold a user's files, or a user's own Chroma."""

import sqlite3
import uuid
from contextlib import closing, suppress
from pathlib import Path

DATABASE = "chroma.sqlite3"
DATABASE_FILES = (f"{DATABASE}-journal", f"{DATABASE}-wal", f"{DATABASE}-shm", DATABASE)
SEGMENT_FILES = ("data_level0.bin", "header.bin", "index_metadata.pickle", "length.bin", "link_lists.bin")
SEGMENT_PATTERN = "-".join("[0-9a-f]" * length for length in (8, 4, 4, 4, 12))
UUID_PATTERN = "[0-9a-f]" * 32


def get_collection_name(namespace: str) -> str:
    return f"resect-{namespace}"


def create_index_directory(parent: Path, namespace: str) -> Path:
    """Its name holds `namespace`, which identifies it as this daemon's even if a crash damages its contents."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = parent / f"{get_collection_name(namespace)}-{uuid.uuid4().hex}"
    directory.mkdir(mode=0o700)
    return directory


def delete_indexes(parent: Path, namespace: str) -> None:
    """Deletes the files that Chroma wrote for `namespace`, and nothing else."""
    collection_name = get_collection_name(namespace)
    directories = list(parent.glob(f"{collection_name}-{UUID_PATTERN}"))
    # Release 0.1.0 named an index's directory by a bare UUID.
    directories += (path for path in parent.glob(UUID_PATTERN) if _list_collections(path) == [collection_name])
    for directory in filter(_is_real_directory, directories):
        for segment in filter(_is_real_directory, list(directory.glob(SEGMENT_PATTERN))):
            _delete_files(segment, SEGMENT_FILES)
        _delete_files(directory, DATABASE_FILES)


def _list_collections(directory: Path) -> list[str]:
    # With immutable=1, SQLite writes nothing in the directory, not even a lock file.
    uri = f"{(directory / DATABASE).absolute().as_uri()}?mode=ro&immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
        return [name for (name,) in database.execute("SELECT name FROM collections")]
    return []


def _delete_files(directory: Path, names: tuple[str, ...]) -> None:
    """Also deletes `directory`, if that leaves it empty."""
    for name in names:
        (directory / name).unlink(missing_ok=True)
    if not any(directory.iterdir()):
        directory.rmdir()


def _is_real_directory(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False)
