"""Sending a checkpoint to the daemon."""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

from resect.audit.digests import SHARD_INDEX, SINGLE_FILE, Span, checkpoint_digest, weight_files
from resect.errors import InputFileError
from resect.v1 import drift_pb2

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_DESCRIPTOR = "resect-base.json"
"""Identifies an adapter's base model by its `weights_digest`, since a path is meaningless on another machine."""
MALFORMED_FILE_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def pieces(folder: str | os.PathLike[str]) -> Iterator[drift_pb2.UploadCheckpointRequest]:
    """It looks at the folder at once, since gRPC would hide an error raised while it iterates."""
    paths = _list_files(Path(folder))
    if unreadable := next((path for path in paths if not path.is_file() or not os.access(path, os.R_OK)), None):
        raise InputFileError(f"cannot read {unreadable}")
    spans = [Span(path, 0, path.stat().st_size) for path in paths]
    if empty := next((span.path for span in spans if not span.end), None):
        raise InputFileError(f"{empty} is empty")
    descriptor = describe_base(Path(folder))
    chunks = chain(
        [(BASE_DESCRIPTOR, descriptor)] if descriptor else [],
        ((span.path.name, data) for span in spans for data in span.chunks()),
    )
    return (drift_pb2.UploadCheckpointRequest(path=name, data=data) for name, data in chunks)


def describe_base(adapter_directory: Path) -> bytes | None:
    """Returns the contents of BASE_DESCRIPTOR, if this is an adapter whose base model is readable on this machine.

    Otherwise the daemon resolves the base by name, and reports what is wrong with a malformed adapter.
    """
    try:
        config = json.loads((adapter_directory / ADAPTER_CONFIG).read_bytes())
        name, revision = config["base_model_name_or_path"], config.get("revision")
        if not name or not (base_directory := _find_base_directory(name, revision)):
            return None
        versions = tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, weight_files(base_directory)))
        digest = _compute_digest(base_directory, versions)
    except MALFORMED_FILE_ERRORS:
        return None
    return json.dumps({"base_model_name_or_path": name, "revision": revision, "weights_digest": digest}).encode()


def _list_files(directory: Path) -> list[Path]:
    """Returns the files that a loader reads. A training directory also has optimizer state or stale shards."""
    paths = [
        directory / name for name in ("config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS) if (directory / name).exists()
    ]
    if (directory / SINGLE_FILE).exists():
        paths.append(directory / SINGLE_FILE)
    elif (directory / SHARD_INDEX).exists():
        try:
            paths += [directory / SHARD_INDEX, *weight_files(directory)]
        except MALFORMED_FILE_ERRORS as error:
            raise InputFileError(f"{directory / SHARD_INDEX} has no valid weight_map: {error}") from error
    if not any(path.suffix == ".safetensors" for path in paths):
        raise InputFileError(f"{directory} is not a folder with safetensors weights")
    return paths


def _find_base_directory(name: str, revision: str | None) -> Path | None:
    """Resolves `name` as peft does, as a local path or else a hub id, but without using the network."""
    if Path(name).is_dir():
        return Path(name).resolve()
    try:
        from huggingface_hub import try_to_load_from_cache
    except ImportError:  # The SDK does not depend on it, and without it there is no hub cache.
        return None
    config_path = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config_path).parent if isinstance(config_path, str) else None


@lru_cache(maxsize=8)
def _compute_digest(directory: Path, versions: object) -> str:
    """Cached, since all checkpoints of a training run share a base. `versions` changes when a weights file does."""
    return checkpoint_digest(directory)
