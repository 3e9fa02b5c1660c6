"""Checkpoints that callers bring: where they may lie, and loading one beside the resident model."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import AutoModelForCausalLM

from resect.audit.digests import SHARD_INDEX, SINGLE_FILE
from resect_server.engine import uploads
from resect_server.engine.resident import Resident, Settings
from resect_server.engine.worker import Caller, Job, Worker
from resect_server.errors import BadCheckpoint, Purged, ResectError, StartError, understood
from resect_server.ledger.records import Revision
from resect_server.model.adapters import BaseReference, is_adapter, merge, read_base_reference
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.classifier import Classifier, ClassifierView
from resect_server.model.network import Network, View
from resect_server.model.reading import final_states

UPLOAD = "upload:"
COMMIT_HASH = re.compile("[0-9a-f]{7,40}")
MAX_LISTED_DIFFERENCES = 3


def measured(resident: Resident, checkpoint: str, job: Job) -> tuple[View, str]:
    """The checkpoint that a request names, or else the current weights, with the digest."""
    if not checkpoint:
        return resident.view(resident.current, job), resident.revision.weights_digest
    network = _load_network(resident, find(resident.settings, checkpoint), job)
    return View(network, pause=job.pause), network.checkpoint.digest


def measured_any(resident: Resident, checkpoint: str, job: Job) -> tuple[View | ClassifierView, str]:
    """As `measured`, for either kind of model."""
    if not isinstance(resident.model, Classifier):
        return measured(resident, checkpoint, job)
    if not checkpoint:
        return resident.any_view(resident.current, job), resident.revision.weights_digest
    classifier = _load_classifier(resident, find(resident.settings, checkpoint), job)
    return ClassifierView(classifier, pause=job.pause), classifier.checkpoint.digest


def receive_checkpoint(resident: Resident, worker: Worker, pieces: Iterable[tuple[str, bytes]], caller: Caller) -> str:
    """Stores an upload and returns its name for requests. It is loaded once, so that a bad one is refused here."""
    load = _load_classifier if isinstance(resident.model, Classifier) else _load_network

    def validate_upload(directory: Path, job: Job) -> None:
        load(resident, directory, job)
        job.pause()  # Raises if the call was cancelled during the load.

    with uploads.create_upload(resident.settings.state_dir) as directory:
        uploads.write_files(directory, pieces, sum(path.stat().st_size for path in resident.model.checkpoint.files()))
        # Loading changes torch's global default dtype, so it must not run concurrently with the model thread.
        worker.run(partial(validate_upload, directory), caller)
    return UPLOAD + directory.name


def find(settings: Settings, name: str) -> Path:
    """The folder that a request names. A relative path counts from the root."""
    if name.startswith(UPLOAD):
        root, path = uploads.get_root(settings.state_dir), name.removeprefix(UPLOAD)
    elif settings.checkpoint_root:
        root, path = settings.checkpoint_root, name
    else:
        raise BadCheckpoint("checkpoint: the daemon was started without --checkpoint-root. Set that, or upload it")
    root = root.resolve()
    try:
        folder = (root / path).resolve()
        if not folder.is_relative_to(root):
            raise BadCheckpoint(f"checkpoint: {name} is outside the daemon's --checkpoint-root")
        if name.startswith(UPLOAD) and not uploads.is_upload(folder):
            retention = f"the daemon keeps the last {uploads.MAX_UPLOADS} until it restarts"
            raise BadCheckpoint(f"checkpoint: there is no {name[:100]}: {retention}")
        if not folder.is_dir():
            raise BadCheckpoint(f"checkpoint: there is no folder {name}")
        if stray := next((path for path in folder.iterdir() if not path.resolve().is_relative_to(root)), None):
            raise BadCheckpoint(f"checkpoint: {stray.name} is a link to outside the daemon's --checkpoint-root")
    except (OSError, ValueError) as error:
        raise BadCheckpoint(f"checkpoint: cannot read {name[:100]!r}: {error}") from error
    return folder


def _load_classifier(resident: Resident, directory: Path, job: Job) -> Classifier:
    job.report("loading the checkpoint", 0.0)
    with _translate_errors():
        if is_adapter(directory):
            raise StartError("PEFT adapters are not supported for image classifiers: send the merged checkpoint")
        checkpoint = Checkpoint("the checkpoint", directory)
        return Classifier(checkpoint, resident.model.device, resident.settings.factory, resident.classifier)


def _load_network(resident: Resident, directory: Path, job: Job) -> Network:
    """Loads on the CPU, so that no device memory is needed. An adapter is merged into its base first."""
    job.report("loading the checkpoint", 0.0)
    with _translate_errors():
        if not is_adapter(directory):
            return _load_variant(Checkpoint("the checkpoint", directory), resident.network)
        if (directory / SINGLE_FILE).exists() or (directory / SHARD_INDEX).exists():
            raise StartError(
                "the directory has both a PEFT adapter and full weights, and loaders disagree on which base the "
                "adapter applies to: put them in separate directories"
            )
        base, edited_parameters = _resolve_base(resident, read_base_reference(directory))
        resident.settings.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=resident.settings.cache_dir) as merged:
            merge(directory, base, Path(merged), edited_parameters)
            return _load_variant(Checkpoint("the merged adapter", Path(merged)), resident.network)


def _load_variant(checkpoint: Checkpoint, resident_network: Network) -> Network:
    """Loads a checkpoint that must have the shapes of `resident_network`, and checks that a forward pass runs."""
    try:
        _check_shapes(checkpoint, resident_network)
        network = Network(checkpoint, torch.device("cpu"), like=resident_network)
        final_states(View(network), [network.vocabulary.encode("The sky is blue.")])
    except Exception as error:
        # Many config values fail only deep inside transformers, with an error that does not name the field.
        if isinstance(understood(error), ResectError) and not isinstance(error, StartError):
            raise
        if differences := _list_config_differences(checkpoint, resident_network):
            raise StartError(f"{_describe_error(error)} (its config.json has {', '.join(differences)})") from error
        raise
    return network


def _check_shapes(checkpoint: Checkpoint, resident_network: Network) -> None:
    """Compares the shapes that config.json implies on the meta device, before any size in it is allocated."""
    config, expected_model = checkpoint.load_config(), resident_network.module
    prefix = f"{checkpoint.name} is not the resident model's shape"
    layer_count, expected_layer_count = getattr(config, "num_hidden_layers", None), len(resident_network.layers)
    if layer_count != expected_layer_count:
        raise StartError(f"{prefix}: it has {layer_count} layers, and {expected_layer_count} are expected")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    shapes, expected_shapes = (
        {name: list(parameter.shape) for name, parameter in module.named_parameters(remove_duplicate=False)}
        for module in (model, expected_model)
    )
    for name in sorted(shapes.keys() | expected_shapes.keys()):
        if (shape := shapes.get(name, "absent")) != (expected_shape := expected_shapes.get(name, "absent")):
            raise StartError(f"{prefix}: {name} is {shape}, and {expected_shape} in the resident model")


def _list_config_differences(checkpoint: Checkpoint, resident_network: Network) -> list[str]:
    """Returns `key=value` for the first config.json entries that differ from those of the resident model."""
    try:
        config, expected = (
            dict(json.loads((one.folder / "config.json").read_bytes()))
            for one in (checkpoint, resident_network.checkpoint)
        )
    except OSError, ValueError, TypeError, RecursionError:
        return []
    keys = [key for key in config if key != "transformers_version" and config[key] != expected.get(key)]
    keys.sort(key=lambda key: key not in expected or key in ("dtype", "use_cache"))
    return [f"{key}={json.dumps(config[key])}"[:80] for key in keys[:MAX_LISTED_DIFFERENCES]]


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Reports any failure to load a caller's files as `BadCheckpoint`, unless the daemon's memory or disk failed."""
    try:
        yield
    except Exception as error:
        if isinstance(understood(error), ResectError) and not isinstance(error, StartError):
            raise
        raise BadCheckpoint(f"checkpoint: {_describe_error(error)}") from error


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, StartError) else f"cannot load it: {type(error).__name__}: {error}"


def _resolve_base(resident: Resident, reference: BaseReference) -> tuple[Checkpoint, dict[str, Tensor]]:
    """Returns the weights that an adapter was trained on, as a checkpoint and the parameters that edits replace."""
    with suppress(BadCheckpoint):
        base = Checkpoint(reference.name, find(resident.settings, reference.name))
        if reference.weights_digest in ("", base.digest):
            return base, {}
    checkpoint = resident.network.checkpoint
    candidates = [checkpoint, *filter(None, [checkpoint.adapter_base])]
    digest = reference.weights_digest or next((one.digest for one in candidates if _matches(reference, one)), "")
    if revision := resident.ledger.latest_with(digest):
        _check_purged_edits(resident, revision)
        tensors = resident.draft(revision.patches).weights.tensors
        return checkpoint, {resident.network.matrices[key].parameter: tensor for key, tensor in tensors.items()}
    if checkpoint.adapter_base and digest == checkpoint.adapter_base.digest:
        _check_purged_edits(resident, resident.origin)
        return checkpoint.adapter_base, {}
    details = f" at revision {reference.revision[:64]}" if reference.revision else ""
    details += f" (digest {digest[:12]})" if digest else ""
    raise StartError(
        f"the adapter's base model {reference.name[:150]!r}{details} is not known to be the daemon's model, an export "
        "of it or a directory under --checkpoint-root: upload the adapter from a machine that has that base, "
        "or merge it into its base and send the result"
    )


def _matches(reference: BaseReference, checkpoint: Checkpoint) -> bool:
    """Whether the name and the pinned revision of `reference` select `checkpoint`."""
    if Path(reference.name).is_dir():
        return Path(reference.name).resolve() in (checkpoint.folder.resolve(), Path(checkpoint.name).resolve())
    if reference.name != checkpoint.name:
        return False
    if reference.revision is None:
        return True
    if COMMIT_HASH.fullmatch(reference.revision) and checkpoint.hub_revision.startswith(reference.revision):
        return True
    cached_config = try_to_load_from_cache(reference.name, "config.json", revision=reference.revision)
    return isinstance(cached_config, str) and Path(cached_config).parent == checkpoint.folder


def _check_purged_edits(resident: Resident, revision: Revision) -> None:
    """A zero adapter would otherwise expose weights that lack a purged edit, which Probe and Export refuse."""
    missing_ids = {patch.owner for patch in resident.base_patches} - set(revision.active)
    if missing_ids:
        raise Purged(
            f"the adapter's base is revision {revision.number}, which lacks the purged edit {min(missing_ids)}: "
            "merge the adapter into your own copy of its base, and send the result"
        )
