"""The base checkpoint on disk: the source of pristine tensors, and the template of every export."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from resect.audit.digests import CHUNK_BYTES, SHARD_INDEX, SINGLE_FILE, Span, tensor_spans, weight_files, weights_digest
from resect.uploads import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MALFORMED_FILE_ERRORS
from resect_server.errors import DamagedFile, StartError

PREPROCESSOR = "preprocessor_config.json"
# Named one by one, since a training folder also holds optimiser state and other copies of the unedited weights.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    PREPROCESSOR,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    SHARD_INDEX,
)


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(torch.uint8).flatten().numpy().data


def tensor_hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor_bytes(tensor)).hexdigest()


class Checkpoint:
    """A folder of safetensors weights, which Resect reads and never writes.

    If it is the result of merging an adapter, `adapter_base` is the checkpoint that the adapter was merged into.
    """

    def __init__(self, model: str, folder: Path | None = None, *, adapter_base: Checkpoint | None = None) -> None:
        self.name, self.adapter_base = model, adapter_base
        self.folder = folder or fetch(model)
        if not (self.folder / SINGLE_FILE).exists() and not (self.folder / SHARD_INDEX).exists():
            raise StartError(f"{model} has no {SINGLE_FILE}: Resect reads weights as safetensors only")
        path = self.folder / SHARD_INDEX
        try:
            for path in weight_files(self.folder):
                safe_open(path, "pt")
        except (*MALFORMED_FILE_ERRORS, SafetensorError) as error:
            raise StartError(f"cannot read the weights of {model}: {path.name}: {error}") from error
        self._spans = tensor_spans(self.folder)
        with ThreadPoolExecutor() as pool:
            self.hashes = dict(zip(self._spans, pool.map(Span.sha256, self._spans.values()), strict=True))
        self.digest = weights_digest(self.hashes)

    @property
    def hub_revision(self) -> str:
        """The commit that the hub served, if the model came from there."""
        return self.folder.name if self.folder.parent.name == "snapshots" else ""

    @property
    def weight_bytes(self) -> int:
        return sum(span.end - span.start for span in self._spans.values())

    def pristine(self, key: str) -> Tensor:
        """The base's own value of a tensor, in its stored dtype, on the CPU."""
        path = self._spans[key].path
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key).clone()
        if tensor_hash(tensor) != self.hashes[key]:
            raise DamagedFile(f"{path} has changed since the daemon loaded it: restore the base checkpoint")
        return tensor

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest tensor. A config's own word on it is often missing or stale."""
        key, span = max(self._spans.items(), key=lambda item: item[1].end - item[1].start)
        with safe_open(span.path, "pt") as file:
            dtype: torch.dtype = file.get_slice(key)[:1].dtype
        return dtype

    def load_config(self) -> PreTrainedConfig:
        """Parses config.json, and runs no code from the checkpoint."""
        if not (self.folder / "config.json").exists():
            raise StartError(f"cannot load {self.name}: it has no config.json")
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # The validators of transformers raise classes with no narrower common base.
            raise StartError(f"cannot load the config.json of {self.name}: {' '.join(str(error).split())}") from error
        hashed_file = SINGLE_FILE if (self.folder / SINGLE_FILE).exists() else SHARD_INDEX
        if (loaded_file := getattr(config, "transformers_weights", None)) not in (None, hashed_file):
            raise StartError(f"the config.json of {self.name} sets transformers_weights to {loaded_file!r}: remove it")
        return config

    def load_model(self, model_class: Any, **options: Any) -> Any:
        """Calls `model_class.from_pretrained` with `options`, and runs no code from the checkpoint or the hub.

        By default, transformers replaces layers on a GPU with kernels from the hub. The guard would then measure other
        code than the fit differentiates.
        """
        model, loading_info = model_class.from_pretrained(
            self.folder,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,
            # Checked below, because the error of transformers does not name the tensor.
            ignore_mismatched_sizes=True,
            **options | {"output_loading_info": True},
        )
        if mismatches := loading_info["mismatched_keys"]:
            key, stored_shape, expected_shape = min(mismatches)
            raise StartError(
                f"the tensor {key} in {self.name} has the shape {list(stored_shape)}, "
                f"but its config.json requires {list(expected_shape)}"
            )
        return (model, loading_info) if options.get("output_loading_info") else model

    def files(self) -> list[Path]:
        """Everything that an export holds."""
        companions = sorted(path for pattern in COMPANIONS for path in self.folder.glob(pattern) if path.is_file())
        if (self.folder / SINGLE_FILE).exists():
            # A leftover index names shards that are not exported, and some loaders prefer it to the single file.
            companions = [path for path in companions if path.name != SHARD_INDEX]
        return companions + weight_files(self.folder)

    def stream(self, path: Path, replaced: Mapping[str, Tensor]) -> Iterator[bytes]:
        """The bytes of one of `files()`, with some tensors replaced by others of the same shape and dtype."""
        position = 0
        for start, key in sorted((self._spans[key].start, key) for key in replaced if self._spans[key].path == path):
            yield from Span(path, position, start).chunks()
            data = tensor_bytes(replaced[key])
            for offset in range(0, len(data), CHUNK_BYTES):
                yield bytes(data[offset : offset + CHUNK_BYTES])
            position = self._spans[key].end
        yield from Span(path, position, path.stat().st_size).chunks()


def fetch(model: str, revision: str | None = None) -> Path:
    """Returns the directory of a local model, or downloads a hub model at `revision`: a commit, tag or branch."""
    patterns = [*COMPANIONS, "model*.safetensors", ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    try:
        if Path(model).is_dir():
            return Path(model).resolve()
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        at_revision = f" at revision {revision}" if revision else ""
        raise StartError(
            f"{model} is neither a folder nor a model that the hub serves{at_revision}: {error}"
        ) from error
