"""Checkpoint uploads: validation on receipt, eviction, stalled clients and the cleanup at start."""

import shutil
import threading
import time
import uuid

import pytest
import torch
from safetensors.torch import load_file, save_file

from resect import InputFileError, InvalidRequestError, uploads
from resect.audit.digests import checkpoint_digest
from resect.errors import translated
from resect.v1.drift_pb2 import UploadCheckpointRequest
from resect_server.rpc import streams
from tests.checkpoints import save_zero_adapter, update_json

NORM, INDEX = "model.norm.weight", "model.safetensors.index.json"


@pytest.fixture(scope="module")
def state_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def monitor(serve, state_directory, tiny):
    """A daemon that stores the maximum number of uploads."""
    with serve(state_directory, monitor_only=True) as client:
        for _ in range(4):
            client.upload(tiny)
        yield client


def list_uploads(state_directory):
    return {f"upload:{path.name}" for path in (state_directory / "uploads").iterdir()}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def send_files(client, files):
    """Bypasses the checks of the SDK."""
    with translated():
        pieces = (UploadCheckpointRequest(path=name, data=data) for name, data in files.items())
        return client._stub.UploadCheckpoint(pieces).checkpoint


def start_stalled_upload(client, directory, release):
    """Sends all of `directory`, and keeps the stream open until `release` is set."""

    def generate_pieces():
        yield from uploads.pieces(directory)
        release.wait()

    return client._stub.UploadCheckpoint.future(generate_pieces())


def set_config(**values):
    return lambda directory: update_json(directory / "config.json", **values)


def set_tensor(key, value):
    def corrupt(directory):
        weights = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
        weights[key] = value
        save_file({name: t for name, t in weights.items() if t is not None}, directory / "model.safetensors")

    return corrupt


def write_file(name, text):
    return lambda directory: (directory / name).write_text(text)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (set_config(hidden_size="wide"), "config.json.*hidden_size"),
        (set_config(num_attention_heads=0), "num_attention_heads=0"),
        (set_config(hidden_act="unknown"), 'hidden_act="unknown"'),
        (set_config(dtype="float99"), "float99"),
        (set_config(rope_parameters={"rope_type": "default", "rope_theta": "x"}), "rope_theta"),
        (set_config(num_hidden_layers=10**7), "10000000 layers, and 4 are expected"),
        (set_config(intermediate_size=10**9), r"mlp.down_proj.weight is \[96, 1000000000\], and \[96, 256\]"),
        (set_config(transformers_weights="other.safetensors"), "transformers_weights"),
        (write_file("config.json", "[]"), "config.json"),
        (write_file("config.json", "[" * 500_000), "config.json"),
        (write_file("model.safetensors", "truncated"), "cannot read the weights.*model.safetensors"),
        (write_file("adapter_config.json", "{}"), "both a PEFT adapter and full weights"),
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
        (set_tensor(NORM, torch.ones(95)), rf"{NORM}.*\[95\].*\[96\]"),
        (set_tensor(NORM, None), f"lacks weights, among them {NORM}"),
    ],
)
def test_bad_checkpoint_is_refused_on_receipt_and_evicts_nothing(
    monitor, state_directory, tiny, tmp_path, corrupt, cause
):
    expected = list_uploads(state_directory)
    corrupt(directory := shutil.copytree(tiny, tmp_path / "model"))
    with pytest.raises(InvalidRequestError, match=cause) as error:
        monitor.upload(directory)
    assert (error.value.reason, list_uploads(state_directory)) == ("BAD_CHECKPOINT", expected)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"r": 3}, r"size mismatch for .*lora_A"),
        ({"r": "eight"}, "cannot merge"),
        ({"peft_type": "UNKNOWN"}, "UNKNOWN"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "x" * 305}, "is not known"),
        ({"revision": 7}, "revision .* must be a string"),
    ],
)
def test_bad_adapter_is_refused_on_receipt(monitor, tiny, tmp_path, values, cause):
    update_json(save_zero_adapter(tiny, tmp_path) / "adapter_config.json", **values)
    with pytest.raises(InvalidRequestError, match=cause):
        monitor.upload(tmp_path)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"x" * 300 + ".json": b"{}"}, "has 305 bytes, and the limit is 255"),
        ({"é" * 200 + ".json": b"{}"}, "has 405 bytes"),
        ({"../config.json": b"{}"}, "not the bare name"),
        ({"a\nb.json": b"{}"}, "not the bare name"),
        ({f"{index}.json": b"{}" for index in range(1001)}, "more than 1000 files"),
        ({}, "has no model.safetensors"),
        ({INDEX: b'{"weight_map": []}'}, INDEX),
        ({INDEX: b'{"weight_map": {"a": 1}}'}, INDEX),
        ({INDEX: b'{"weight_map": {"a": "missing.safetensors"}}'}, "missing.safetensors"),
    ],
)
def test_bad_stream_is_refused_and_evicts_nothing(monitor, state_directory, files, cause):
    expected = list_uploads(state_directory)
    with pytest.raises(InvalidRequestError, match=cause):
        send_files(monitor, files)
    assert list_uploads(state_directory) == expected


def test_overlong_checkpoint_name_is_an_invalid_request(monitor):
    with pytest.raises(InvalidRequestError, match="checkpoint: "):
        monitor.drift(checkpoint="upload:" + "x" * 305)


def test_only_a_completed_upload_evicts_the_oldest(monitor, state_directory, tiny):
    names = [monitor.upload(tiny) for _ in range(4)]
    release = threading.Event()
    try:
        call = start_stalled_upload(monitor, tiny, release)
        wait_until(lambda: len(list_uploads(state_directory)) == 5)
        call.cancel()
    finally:
        release.set()
    wait_until(lambda: len(list_uploads(state_directory)) == 4)
    assert list_uploads(state_directory) == set(names)
    newest = monitor.upload(tiny)
    assert list_uploads(state_directory) == {*names[1:], newest}
    with pytest.raises(InvalidRequestError, match="keeps the last 4"):
        monitor.drift(checkpoint=names[0])


def test_stalled_uploads_do_not_block_another(monitor, state_directory, tiny, monkeypatch):
    monkeypatch.setattr(streams, "STALL_TIMEOUT_SECONDS", 1.0)
    release = threading.Event()
    calls = [start_stalled_upload(monitor, tiny, release) for _ in range(2)]
    try:
        wait_until(lambda: len(list_uploads(state_directory)) == 6)
        assert monitor.upload(tiny) in list_uploads(state_directory)
    finally:
        for call in calls:
            call.cancel()
        release.set()
    wait_until(lambda: len(list_uploads(state_directory)) == 4)


def test_sdk_sends_only_the_weights_that_a_loader_reads(monitor, tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    (directory / INDEX).write_text('{"weight_map": {"a": "model-1.safetensors"}}')
    (directory / "model-1.safetensors").write_bytes(bytes(10_000_000))
    assert monitor.drift(checkpoint=monitor.upload(directory)).weights_digest == checkpoint_digest(tiny)
    for name in ("model.safetensors", "model-1.safetensors"):
        (directory / name).unlink()
    with pytest.raises(InputFileError, match=r"cannot read .*model-1\.safetensors"):
        monitor.upload(directory)


def test_start_and_eviction_delete_only_uploaded_files(serve, tiny, tmp_path):
    root = tmp_path / "state" / "uploads"
    with serve(root.parent, monitor_only=True) as client:
        first = root / client.upload(tiny).removeprefix("upload:")
        shutil.copytree(first, root / "copy")
        shutil.copytree(tiny, root / uuid.uuid4().hex)
        (root / "customer.pdf").write_text("mine")
        (first / "notes.json").write_text("{}")
        expected = {path for path in root.rglob("*") if path.parent != first} | {first / "notes.json"}
        for _ in range(5):
            client.upload(tiny)
        with pytest.raises(InvalidRequestError, match="there is no upload:copy"):
            client.drift(checkpoint="upload:copy")
    with serve(root.parent, monitor_only=True):
        assert set(root.rglob("*")) == expected
