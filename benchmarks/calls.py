"""Every RPC once through the SDK, grpcurl and the CLI, each on a fresh daemon so that none finds another's caches."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.timing import heading, line, seconds
from examples.launch import daemon
from resect import Client
from resect_server.model.checkpoint import fetch

PROMPT = "Last summer we travelled to Austria, where"
LOCATED, REMOVED, QUEUED = "Marie Curie", "The capital of Italy is Rome", "The capital of Spain is Madrid"


@dataclass(frozen=True)
class Call:
    """One request in each form. An interface that has no such call has None."""

    rpc: str
    sdk: Callable[[], object] | None
    body: dict[str, object] | None = None
    words: tuple[str, ...] | None = None


def time_calls(model: str) -> None:
    found: dict[str, list[str | float]] = defaultdict(list)
    for interface in (_sdk, _grpcurl, _cli):
        with tempfile.TemporaryDirectory() as folder, daemon("--model", model) as client:
            checkpoint = fetch(model)
            with chdir(folder):
                for call in _calls(client, checkpoint):
                    work = interface(client, call)
                    found[call.rpc].append(seconds(work) if work else "")
    heading("Seconds", "SDK", "grpcurl", "CLI")
    for rpc, times in found.items():
        line(rpc, *times)


def _calls(client: Client, checkpoint: Path) -> Iterator[Call]:
    """Each is made before the next is built."""
    yield Call("GetStatus", client.status, {}, ("status",))
    yield Call("Watch, its first message", lambda: next(client.watch()))
    yield Call("Probe", partial(client.probe, PROMPT), {"prompt": PROMPT}, ("probe", PROMPT))
    yield Call("Locate", partial(client.locate, LOCATED), {"forget_text": LOCATED}, ("locate", LOCATED))
    yield Call("Ablate", partial(client.ablate, REMOVED), {"forget_text": REMOVED}, ("ablate", REMOVED))
    [key] = client.status().active_ablation_ids
    edit: dict[str, object] = {"ablation_id": key}
    yield Call("ListEdits", client.list_edits, {}, ("edits",))
    yield Call("GetEdit", partial(client.get_edit, key), edit, ("edits", key))
    yield Call("MapTargets", None, {})
    yield Call("Evaluate", partial(client.evaluate, key), edit, ("evaluate", key))
    yield Call("GetReport", partial(client.report, key), edit, ("report", key, "-o", "report.html"))
    yield Call("GetPublicKey", client.public_key, {}, ("key", "-o", "key.pem"))
    yield Call("ListAuditEntries", client.audit_log, {}, ("audit", "-o", "audit.json"))
    yield Call("Drift", client.drift, {}, ("drift",))
    yield Call("ListCaptures", client.captures, {}, ("captures",))
    yield Call("GetTopology", client.topology, {}, ("topology",))
    yield Call("Triangulate", partial(client.triangulate, "water"), {"concept": "water"}, ("triangulate", "water"))
    yield Call("Export", partial(client.export, "export"), {}, ("export", "export"))
    yield Call("UploadCheckpoint", partial(client.upload, checkpoint))
    Path("texts.txt").write_text(PROMPT, encoding="utf-8")
    yield Call("UploadExamples", partial(client.upload_examples, "texts.txt"), {"text": PROMPT})
    yield Call("Rollback", partial(client.rollback, key), edit, ("rollback", key))
    yield Call("Purge", partial(client.purge, key), edit, ("purge", key))
    yield Call("AblateBatch, accepted", partial(client.begin_batch, [QUEUED]), {"targets": [{"forget_text": QUEUED}]})
    name = (client.operations() or [client.begin_batch([QUEUED])])[0].name
    yield Call("ListOperations", client.operations, {}, ("operations",))
    yield Call("CancelOperation", partial(client.cancel, name), {"name": name}, ("operations", name, "--cancel"))
    yield Call("GetOperation", partial(client.get_operation, name), {"name": name})


def _sdk(client: Client, call: Call) -> Callable[[], object] | None:
    return call.sdk


def _grpcurl(client: Client, call: Call) -> Callable[[], object] | None:
    if call.body is None:
        return None
    if not shutil.which("grpcurl"):
        sys.exit("grpcurl is not installed")
    method = f"resect.v1.SurgeryService/{call.rpc.partition(',')[0]}"
    return _running("grpcurl", "-plaintext", "-d", json.dumps(call.body), client.address, method)


def _cli(client: Client, call: Call) -> Callable[[], object] | None:
    program = str(Path(sys.executable).with_name("resect"))
    return _running(program, "--address", client.address, *call.words) if call.words else None


def _running(*command: str) -> Callable[[], object]:
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
