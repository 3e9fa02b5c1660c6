"""Exports: the manifest's claims, interrupted transfers and stalled readers."""

import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import grpc
import pytest

from resect import Client, ExportError, requests
from resect.audit.digests import MANIFEST_FILE, checkpoint_digest
from resect.audit.verify import verify
from resect.v1.surgery_pb2 import ExportRequest
from resect_server.rpc import streams

KILLED_EXPORT = """
import os, signal, sys
from pathlib import Path
from resect import Client
address, output_directory, stage = sys.argv[1:]
def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)
rename = Path.rename
Path.rename = lambda path, target: kill_process() if path.name == "config.json" else rename(path, target)
Client(address).export(output_directory, on_progress=kill_process if stage == "receiving" else None)
"""


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_manifest_lists_purged_edits_apart_from_checked_ones(edited, edits, tmp_path):
    ids = [edit.ablation_id for edit in edits]
    edited.purge(ids[1])
    manifest = verify(edited.export(tmp_path / "out").folder / MANIFEST_FILE, edited.public_key().pem).content
    assert (manifest["ablation_ids"], manifest["purged_ablation_ids"]) == ([ids[0], ids[2]], [ids[1]])


def test_export_with_an_empty_file_verifies(serve, tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "base") / "LICENSE").touch()
    with serve(tmp_path / "state", tmp_path / "base") as client:
        manifest = verify(client.export(tmp_path / "out").folder / MANIFEST_FILE, client.public_key().pem).content
    assert "LICENSE" in manifest["files"]


@pytest.mark.parametrize("stage", ["receiving", "moving"])
def test_killed_export_can_be_retried(untouched, tiny, tmp_path, stage):
    killed = subprocess.run([sys.executable, "-c", KILLED_EXPORT, untouched.address, tmp_path, stage], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert any(name.startswith(".partial-") for name in list_names(tmp_path))

    (tmp_path / ".partial-notes").mkdir()
    with pytest.raises(ExportError, match=r"not empty \(it contains \.partial-notes\)"):
        untouched.export(tmp_path)
    (tmp_path / ".partial-notes").rmdir()
    assert untouched.export(tmp_path).weights_digest == checkpoint_digest(tmp_path)
    assert list_names(tmp_path) == {*list_names(tiny), MANIFEST_FILE}


def test_second_export_does_not_disturb_a_running_one(untouched, tmp_path):
    errors = []

    def start_second_export(_):
        with pytest.raises(ExportError) as error:
            untouched.export(tmp_path)
        errors.append(str(error.value))

    assert untouched.export(tmp_path, on_progress=start_second_export).weights_digest == checkpoint_digest(tmp_path)
    assert set(errors) == {f"another export is writing to {tmp_path}"}


def test_stalled_readers_do_not_block_an_export(untouched, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "STALL_TIMEOUT_SECONDS", 1.0)
    # Without BDP probing, the flow-control window stays smaller than the tiny model.
    monkeypatch.setattr(requests, "CHANNEL_OPTIONS", (*requests.CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)))
    with ExitStack() as stack:
        readers = []
        for _ in range(8):
            client = stack.enter_context(Client(untouched.address))
            readers.append(client._stub.Export(ExportRequest()))
            next(readers[-1])
        assert untouched.export(tmp_path).weights_digest == checkpoint_digest(tmp_path)
        with pytest.raises(grpc.RpcError) as error:
            list(readers[0])
        assert error.value.code() == grpc.StatusCode.CANCELLED
        assert list(readers[-1])[-1].path == MANIFEST_FILE
