"""Nearest-neighbour indexes of forget vectors, which the ledger refills. Only a `SharedMemory` is given any text."""

from importlib.util import find_spec
from pathlib import Path

from resect_memory.chroma_files import delete_indexes
from resect_memory.local import LocalMemory
from resect_memory.protocol import FOREIGN, Match, MemoryUnavailable, OverlapMemory, Record, SharedMemory, Vector

__all__ = ["FOREIGN", "Match", "MemoryUnavailable", "OverlapMemory", "Record", "SharedMemory", "Vector", "open_memory"]


def open_memory(backend: str, folder: Path, namespace: str) -> OverlapMemory:
    """`backend` is "local", "chroma" (kept in `folder`) or a server's URL, where daemons differ by namespace."""
    # No purge would reach an embedded index that an earlier start left there.
    delete_indexes(folder, namespace)
    if backend == "local":
        return LocalMemory()
    if backend == "chroma" or backend.startswith(("http://", "https://")):
        from resect_memory.chroma import ChromaMemory  # Importing chromadb takes a second.

        return ChromaMemory(folder if backend == "chroma" else backend, namespace)
    if backend.startswith(("hindsight+http://", "hindsight+https://")):
        if not find_spec("hindsight_client"):
            raise ValueError("Hindsight's client is missing: install Resect with its [hindsight] extra")
        from resect_memory.hindsight import HindsightMemory

        return HindsightMemory(backend.removeprefix("hindsight+"), namespace)
    raise ValueError(
        f"unknown memory {backend!r}: use local, chroma, the http(s) URL of a Chroma server, or hindsight+URL/BANK"
    )
