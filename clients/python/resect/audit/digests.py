"""The weights digest, computed from safetensors files with the standard library alone."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
MANIFEST_FILE = "resect-manifest.json"
CHUNK_BYTES = 1 << 20
MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Span:
    """A range of bytes in a file."""

    path: Path
    start: int
    end: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for position in range(self.start, self.end, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, self.end - position))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def file_hash(path: Path) -> str:
    return Span(path, 0, path.stat().st_size).sha256()


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load from the folder."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    shards = json.loads((folder / SHARD_INDEX).read_bytes())["weight_map"].values()
    if any(Path(shard).name != shard for shard in shards):
        raise ValueError(f"{SHARD_INDEX} names a file outside its folder")
    return [folder / shard for shard in sorted(set(shards))]


def tensor_spans(folder: Path) -> dict[str, Span]:
    """Where the bytes of each tensor of a checkpoint lie."""
    spans = {}
    for path in weight_files(folder):
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)))
            data = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            spans[name] = Span(path, data + start, data + end)
    return spans


def weights_digest(tensor_hashes: Mapping[str, str]) -> str:
    """SHA-256 over one line a tensor, `NAME HASH`, sorted by name."""
    lines = "".join(f"{name} {tensor_hashes[name]}\n" for name in sorted(tensor_hashes))
    return hashlib.sha256(lines.encode()).hexdigest()


def checkpoint_digest(folder: Path) -> str:
    """The `weights_digest` of a checkpoint on disk."""
    return weights_digest({name: span.sha256() for name, span in tensor_spans(folder).items()})
