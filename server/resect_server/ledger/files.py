"""Deltas and forget vectors as safetensors files, each named by the hash of its bytes."""

import hashlib
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from resect_server.errors import DamagedFile, StorageFailed
from resect_server.model.delta import Delta, to_tensors

DATABASE, KEY, TENSORS, EXAMPLES = "ledger.sqlite", "signing-key.pem", "tensors", "examples"
LOCK, GENERATION = "lock", "generation"
HASH_NAME = re.compile("[0-9a-f]{64}")


def encode_delta(delta: Delta) -> bytes:
    return save(to_tensors(delta))


def name_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def list_hash_names(directory: Path, suffix: str = ".safetensors") -> set[str]:
    """The stems of the files in `directory` that are named as `TensorFiles` names its own."""
    return {path.stem for path in directory.glob(f"*{suffix}") if HASH_NAME.fullmatch(path.stem) and path.is_file()}


def write_durably(path: Path, data: bytes) -> None:
    """Whole or absent, private, and on the disk by the time that it returns."""
    partial = path.with_suffix(".partial")
    try:
        partial.touch(mode=0o600)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise StorageFailed(f"cannot write in {path.parent}: {error.strerror}") from error


def sync_folder(path: Path) -> None:
    """Puts its list of names on the disk."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)

    def write(self, data: bytes) -> str:
        """A file counts for nothing until the database names it."""
        name = name_of(data)
        write_durably(self._path(name), data)
        return name

    def read(self, name: str) -> dict[str, Tensor]:
        return load(self.verified(name))

    def verified(self, name: str) -> bytes:
        path = self._path(name)
        if not path.exists() or name_of(data := path.read_bytes()) != name:
            raise DamagedFile(f"{path} is missing or damaged: restore it from a backup")
        return data

    def list_unknown(self, known_names: Collection[str]) -> list[str]:
        """The files outside `known_names` that this class wrote: those whose name is the hash of their bytes."""
        names = sorted(list_hash_names(self._folder).difference(known_names))
        return [name for name in names if name_of(self._path(name).read_bytes()) == name]

    def sweep(self, retained_names: Collection[str]) -> None:
        """Deletes the files that this class wrote, except `retained_names`."""
        self.delete(self.list_unknown(retained_names))

    def delete(self, names: Collection[str]) -> None:
        """Deletes the files `names`, and the temporary files of interrupted writes."""
        for name in list_hash_names(self._folder, ".partial"):
            self._path(name).with_suffix(".partial").unlink()
        for name in names:
            self._path(name).unlink(missing_ok=True)
        sync_folder(self._folder)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
