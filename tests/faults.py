"""Kills a real daemon, or fails its write, at each system call with which an action changes the disk."""

import json
import re
import shutil
import signal
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing, contextmanager
from itertools import groupby

from resect import ResectError
from resect.audit.chain import check_links
from tests.expected import NAMES, indexed, voice
from tests.forked import Daemon

WRITES = "write,pwrite64,fsync,fdatasync,ftruncate,?rename,?renameat,renameat2,?unlink,unlinkat"
FAULTS = {"kill": "signal=KILL", "full disk": "error=ENOSPC", "failed write": "error=EIO"}
ACTIONS = {
    "ablate": lambda client, keys: client.ablate(NAMES[2], request_id="it"),
    "rollback": lambda client, keys: client.rollback(keys[0], request_id="it"),
    "purge": lambda client, keys: client.purge(keys[1]),
}


def set_scene(folder, cache):
    """A state folder with two edits, and their ids. The third target is fitted too."""
    with Daemon(folder, cache) as daemon:
        for name in NAMES:
            daemon.client.ablate(name, validate_only=True)
        return daemon.state, [daemon.client.ablate(name).ablation_id for name in NAMES[:2]]


@contextmanager
def traced(daemon, *options):
    """Gives the file that lists the model thread's writes once the block has ended."""
    trace = daemon.folder / "trace"
    command = ["strace", "-y", "-s0", "-o", trace, f"--trace={WRITES}", *options, "-p", str(daemon.model_thread)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            assert "attached" in (line := strace.stderr.readline()), line
            yield trace
        finally:
            strace.send_signal(signal.SIGINT)


def calls_in(trace):
    """Each call's name, which of that name it is, and the file that it is on."""
    seen, calls = Counter(), []
    for name, path in re.findall(r'^(\w+)\((?:AT_FDCWD\S*, )?(?:\d+<|")([^>"]*)', trace.read_text(), re.MULTILINE):
        seen[name] += 1
        calls.append((name, seen[name], path))
    return calls


def seen_by(daemon):
    """All that callers can tell of the state, less its random ids, once it is checked to agree with itself."""
    client = daemon.client
    status, edits, log = client.status(), list(client.edits()), client.audit_log().entries
    check_links([json.loads(entry.envelope) for entry in log], first=1)
    assert indexed(client) == {e.ablation_id for e in edits if not e.purged} & set(status.active_ablation_ids)
    with closing(sqlite3.connect(daemon.state / "ledger.sqlite")) as database:
        head = database.execute("SELECT max(number), digest FROM revisions").fetchone()
    assert head == (status.revision, status.weights_digest)
    return head, voice(client), [(e.request.forget_text, e.state, e.purged) for e in edits], [e.action for e in log]


def left_on_disk(daemon):
    stored = b"".join(path.read_bytes() for path in daemon.state.rglob("*") if path.is_file())
    return {path.name for path in (daemon.state / "tensors").iterdir()}, NAMES[1].encode() in stored


def at_each_step(scene, folder, cache, action, fault, *, thinned):
    """Counts how the action ended. `thinned` takes only the middle one of each run of page writes."""
    state, keys = scene

    def afresh():
        daemon.kill()
        shutil.rmtree(daemon.state, ignore_errors=True)
        shutil.copytree(state, daemon.state)
        daemon.start()

    def act():
        return ACTIONS[action](daemon.client, keys)

    daemon, endings = Daemon(folder, cache), Counter()
    try:
        afresh()
        before = seen_by(daemon), left_on_disk(daemon)
        with traced(daemon) as trace:
            act()
        after = seen_by(daemon), left_on_disk(daemon)
        assert before[0] != after[0]
        runs = [list(run) for _, run in groupby(calls_in(trace), lambda call: (call[0], call[2]))]
        ending = "whole"
        for name, number, path in [run[len(run) // 2] for run in runs] if thinned else calls_in(trace):
            if ending == "whole":
                afresh()
            with traced(daemon, f"--inject={name}:{FAULTS[fault]}:when={number}"):
                try:
                    reason = act() and ""
                except ResectError as error:
                    reason = error.reason
            step = f"{name} {number} on {path}: {reason or 'OK'}"
            if died := reason == "UNAVAILABLE":
                daemon.process.join(60)
                assert daemon.process.exitcode == (-signal.SIGKILL if fault == "kill" else 1), step
                daemon.start()
            else:
                assert fault != "kill", step
                assert "INJECTED" in trace.read_text(), step
                assert reason in ("", "STORAGE_FAILED"), step
            ending = "whole" if (seen := seen_by(daemon)) == after[0] else "absent"
            if ending == "absent":
                assert reason, step
                assert (seen, left_on_disk(daemon)) == before, step
            else:
                assert died or not reason or action == "purge", step
                assert left_on_disk(daemon) == after[1] or (reason and not died), step
                act()
                assert (seen_by(daemon), left_on_disk(daemon)) == after, step
            endings[ending + (", by stopping" if died and fault != "kill" else "")] += 1
    finally:
        daemon.kill()
    return endings
