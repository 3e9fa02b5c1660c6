"""PEFT adapters: merging one into its base, and writing edits as one."""

import hashlib
import json
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor
from transformers import AutoModelForCausalLM

from resect.audit.digests import SHARD_INDEX, file_hash
from resect.uploads import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_DESCRIPTOR
from resect_server.errors import InvalidRequest, StartError
from resect_server.model.checkpoint import COMPANIONS, Checkpoint, fetch
from resect_server.model.delta import Dense, LowRank
from resect_server.model.network import Network
from resect_server.model.weights import Weights


@dataclass(frozen=True)
class BaseReference:
    """How an adapter identifies its base model.

    name: a path or a hub id.
    revision: the pinned hub commit, tag or branch. As in peft, it does not apply to a path.
    weights_digest: of the base model on the client's machine, or "" if the client did not supply it.
    """

    name: str
    revision: str | None
    weights_digest: str


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def read_base_reference(adapter_directory: Path) -> BaseReference:
    config = _read_json_object(adapter_directory / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise StartError(f"the PEFT adapter does not name its base in base_model_name_or_path of {ADAPTER_CONFIG}")
    if not isinstance(revision, str | None):
        raise StartError(f"revision in the PEFT adapter's {ADAPTER_CONFIG} must be a string or null")
    path = adapter_directory / BASE_DESCRIPTOR
    descriptor = _read_json_object(path) if path.exists() else {}
    # A descriptor is stale once the adapter's config names another base.
    is_current = (descriptor.get("base_model_name_or_path"), descriptor.get("revision")) == (name, revision)
    return BaseReference(name, revision or None, str(descriptor.get("weights_digest", "")) if is_current else "")


def base_checkpoint(model: str, cache: Path) -> Checkpoint:
    """The model, or if it is an adapter, its own base with it merged in. The merge is cached."""
    folder = fetch(model)
    if not is_adapter(folder):
        return Checkpoint(model, folder)
    reference = read_base_reference(folder)
    base = Checkpoint(reference.name, fetch(reference.name, reference.revision))
    parts = [base.digest, *(file_hash(path) for path in (folder / ADAPTER_CONFIG, _weights_of(folder)))]
    merged = cache / f"merged-{hashlib.sha256(' '.join(parts).encode()).hexdigest()[:32]}"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(merged.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=cache) as scratch:
        if not merged.exists():
            merge(folder, base, Path(scratch) / "model")
            (Path(scratch) / "model").rename(merged)
    return Checkpoint(model, merged, adapter_base=base)


def merge(adapter: Path, base: Checkpoint, into: Path, edited_parameters: Mapping[str, Tensor] | None = None) -> None:
    """Writes the merged checkpoint, in the base's dtype. The adapter's own tokenizer files win over the base's.

    `edited_parameters`, keyed by `Matrix.parameter`, replace the values in `base` before the adapter is applied.
    """
    from peft import PeftModel  # Importing it takes seconds.

    _weights_of(adapter)
    try:
        model = base.load_model(AutoModelForCausalLM, dtype=base.dtype)
        for name, tensor in (edited_parameters or {}).items():
            parameter = model.base_model.get_parameter(name)
            parameter.data = tensor.to(parameter.dtype, copy=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted: Any = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        adapted.merge_and_unload(safe_merge=True).save_pretrained(into)
    except (
        OSError,
        ValueError,
        RuntimeError,
        KeyError,
        TypeError,
        AttributeError,
        UserWarning,
        SafetensorError,
    ) as error:
        raise StartError(f"cannot merge the PEFT adapter into {base.name}: {error}") from error
    for source in (base.folder, adapter):
        for path in (p for pattern in COMPANIONS for p in source.glob(pattern) if p.parent == source):
            if path.name not in ("config.json", SHARD_INDEX):
                shutil.copyfile(path, into / path.name)


def adapter_files(weights: Weights) -> dict[str, bytes]:
    """The edits as one LoRA. Every matrix gets the same rank, and alpha equals it: vLLM reads no other kind."""
    if not isinstance(network := weights.model, Network):
        raise InvalidRequest("adapter: a classifier's edits are not of low rank, so export the whole checkpoint")
    if network.checkpoint.adapter_base:
        raise InvalidRequest("adapter: the base model is itself a merged adapter, so export the whole checkpoint")
    factors = {network.matrices[key]: _factors(network, weights, key) for key in sorted(weights.tensors)}
    if not factors:
        # Every active delta is empty. peft requires a target module, so write a zero change of rank 1.
        row_count, column_count = network.layers[0].mlp_output.shape
        factors = {network.layers[0].mlp_output: (torch.zeros(row_count, 1), torch.zeros(1, column_count))}
    rank = max(len(inputs) for _, inputs in factors.values())
    paths = {
        matrix: f"{network.module.base_model_prefix}.{matrix.parameter.removesuffix('.weight')}" for matrix in factors
    }
    tensors = {}
    for matrix, (outputs, inputs) in factors.items():
        name, missing = f"base_model.model.{paths[matrix]}", rank - len(inputs)
        tensors[f"{name}.lora_A.weight"] = torch.nn.functional.pad(inputs, (0, 0, 0, missing)).contiguous()
        tensors[f"{name}.lora_B.weight"] = torch.nn.functional.pad(outputs, (0, missing)).contiguous()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": network.checkpoint.name,
        "revision": None if Path(network.checkpoint.name).is_dir() else network.checkpoint.hub_revision or None,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(paths.values()),
        "fan_in_fan_out": any(matrix.transposed for matrix in factors),
        "inference_mode": True,
    }
    return {ADAPTER_CONFIG: json.dumps(config, indent=2).encode(), ADAPTER_WEIGHTS: save(tensors, {"format": "pt"})}


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartError(f"cannot read the PEFT adapter's {path.name}: {error}") from error
    if not isinstance(value, dict):
        raise StartError(f"the PEFT adapter's {path.name} is not a JSON object")
    return value


def _weights_of(adapter: Path) -> Path:
    if not (adapter / ADAPTER_WEIGHTS).exists():
        raise StartError(f"the PEFT adapter has no {ADAPTER_WEIGHTS}: Resect reads weights as safetensors only")
    return adapter / ADAPTER_WEIGHTS


def _factors(network: Network, weights: Weights, key: str) -> tuple[Tensor, Tensor]:
    """[out, rank] and [rank, in], of at most full rank, whose product is the sum of the tensor's changes."""
    changes = [_to_low_rank(delta[key]) for delta in weights.deltas if key in delta]
    left = torch.cat([change.left.double() * 2.0 ** (change.exponent // 2) for change in changes], 1)
    right = torch.cat([change.right.double() * 2.0 ** -(-change.exponent // 2) for change in changes])
    outputs, inputs = (right.T, left.T) if network.matrices[key].transposed else (left, right)
    basis, mixing = torch.linalg.qr(outputs)
    return basis.float(), (mixing @ inputs).float()


def _to_low_rank(change: LowRank | Dense) -> LowRank:
    """Factors a dense change exactly, as its product with the smaller identity matrix."""
    if isinstance(change, LowRank):
        return change
    identity = torch.eye(min(change.values.shape), dtype=change.values.dtype)
    left, right = (identity, change.values) if len(change.values) == len(identity) else (change.values, identity)
    return LowRank(left, right, change.exponent)
