"""A request that fails or is dropped leaves the last revision served, and a damaged folder is never served."""

import shutil
import sqlite3
import stat
import subprocess
import threading
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import chromadb
import pytest
import torch

from resect import Client, OverlapError, ResectError, UnavailableError
from resect_memory import remote
from resect_server import daemon
from resect_server.engine import operations
from resect_server.engine.events import Events
from resect_server.engine.overlap import OverlapIndex
from resect_server.engine.resident import Resident
from resect_server.errors import Cancelled, DamagedFile, StorageFailed
from resect_server.ledger.store import Ledger
from resect_server.model.network import View
from tests.expected import voice
from tests.processes import BIN, chroma_process, eventually, frozen, resectd
from tests.rehearsed import rehearse
from tests.world import NAMES


def served(client):
    return client.status(), voice(client), len(client.audit_log().entries)


def test_a_lack_of_memory_anywhere_in_an_edit_changes_nothing(client, monkeypatch):
    before, run, stages = served(client), View.run, []

    def greedy(view, batch, taps=()):
        """In the middle of the pass, while other tensors and hooks stand in for the resident ones."""
        grab = (view.network.layers[0].matrices[-1].module, lambda *_: torch.empty(1 << 55))
        return run(view, batch, [*taps, grab] if any(failing in stage for stage in stages) else taps)

    monkeypatch.setattr(View, "run", greedy)
    monkeypatch.setattr(Events, "reporter", lambda *_: lambda stage, _: stages.append(stage))
    for failing in ("", "fitting", "verifying"):
        with pytest.raises(ResectError, match="ran out of memory") as error:
            client.ablate(NAMES[0])
        assert failing in stages[-1]
        stages.clear()
        assert (error.value.reason, served(client)) == ("OUT_OF_MEMORY", before)
    monkeypatch.undo()
    assert client.ablate(NAMES[0]).revision == 1


@pytest.mark.parametrize("leaving", ["cancel", "deadline"])
def test_a_caller_that_leaves_at_the_last_moment_changes_nothing(client, cache_dir, monkeypatch, leaving):
    rehearse(cache_dir, monkeypatch.setattr)
    client.ablate(NAMES[0], validate_only=True)
    before, commit, reached, ended = served(client), Resident.commit, threading.Event(), threading.Event()

    def late(resident, draft, revision, deed, job, *rest):
        reached.set()
        job.report("waiting", 0.0)
        with suppress(Cancelled):
            while True:
                job.pause()
                time.sleep(0.01)
        try:
            commit(resident, draft, revision, deed, job, *rest)
        finally:
            ended.set()

    def cancel(progress):
        if progress.stage == "waiting":
            raise KeyboardInterrupt

    with monkeypatch.context() as slow:
        slow.setattr(Resident, "commit", late)
        for seconds in (2, 8, 32) if leaving == "deadline" else (None,):
            with Client(client.address, timeout=seconds) as hasty, pytest.raises((ResectError, KeyboardInterrupt)) as e:
                hasty.ablate(NAMES[0], request_id="late", on_progress=None if seconds else cancel)
            assert not seconds or (e.value.reason, e.value.request_id) == ("DEADLINE_EXCEEDED", "late")
            if reached.is_set():
                break
        assert ended.wait(60)
    assert served(client) == before
    assert client.ablate(NAMES[0], request_id="late").revision == 1


def test_a_failure_just_after_the_commit_costs_neither_the_answer_nor_the_overlap_check(client, monkeypatch):
    def no_room(*_):
        raise MemoryError

    with monkeypatch.context() as failing:
        failing.setattr(OverlapIndex, "_vector", no_room)
        assert client.ablate(NAMES[0]).revision == 1
    with pytest.raises(OverlapError):
        client.ablate(NAMES[0])


def test_a_batch_waits_for_the_disk_and_loses_no_target(client, monkeypatch):
    commit, tries = Ledger.commit, count()

    def full_at_first(*arguments, **options):
        if next(tries) < 1:
            raise StorageFailed("the disk is full")
        commit(*arguments, **options)

    monkeypatch.setattr(Ledger, "commit", full_at_first)
    monkeypatch.setattr(operations, "FIRST_RETRY_SECONDS", 0.01)
    [outcome] = client.ablate_batch(NAMES[:1]).outcomes
    assert (outcome.reason, client.status().active_ablation_ids, next(tries)) == ("", [outcome.ablation_id], 2)


def can_mount():
    mount = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt"]
    return shutil.which("unshare") and subprocess.run(mount, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="a small disk of its own takes a mount namespace")
def test_on_a_full_disk_it_starts_and_serves_and_edits_again_once_there_is_room(
    edited_state, edits, tiny, cache_dir, tmp_path
):
    (disk := tmp_path / "disk").mkdir()
    script = tmp_path / "on-a-full-disk"
    script.write_text(
        f"#!/bin/sh\nexec unshare -rm sh -c 'mount -t tmpfs -o size=4m none {disk} && cp -r {edited_state} {disk}/state"
        f' && {{ cat /dev/zero > {disk}/filler; exec {BIN}/resectd "$@"; }}\' sh "$@"'
    )
    script.chmod(0o700)
    flags = ["--model", tiny, "--state-dir", disk / "state", "--cache-dir", cache_dir]
    with resectd(tmp_path / "log", *flags, program=script) as (process, address), Client(address) as client:
        client.wait_until_ready(120)
        before, key = served(client), edits[0].ablation_id
        for call in (lambda: client.ablate(NAMES[7]), lambda: client.rollback(key), lambda: client.purge(key)):
            with pytest.raises(ResectError, match=r"No space left|disk is full") as error:
                call()
            assert (error.value.reason, served(client)) == ("STORAGE_FAILED", before)
        Path(f"/proc/{process.pid}/root{disk}/filler").unlink()
        assert client.rollback(key).revision == 4


def test_a_damaged_ledger_stops_the_start_by_name(serve, edited_state):
    with closing(sqlite3.connect(ledger := edited_state / "ledger.sqlite")) as database:
        [(page,)] = database.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'audit'")
    with ledger.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    with pytest.raises(DamagedFile, match=r"ledger\.sqlite is damaged"), serve(edited_state):
        pass


def test_a_missing_delta_stops_the_start_by_name(serve, edited_state):
    (delta := max((edited_state / "tensors").iterdir(), key=lambda path: path.stat().st_size)).unlink()
    with pytest.raises(DamagedFile, match=delta.name), serve(edited_state):
        pass


def test_a_copy_that_anyone_could_read_is_made_private(serve, edited_state):
    kept = [edited_state / name for name in ("ledger.sqlite", "signing-key.pem", "tensors")]
    for path in kept:
        path.chmod(0o755)
    with serve(edited_state):
        assert [stat.S_IMODE(path.stat().st_mode) for path in kept] == [0o700] * 3


def test_a_chroma_that_hangs_is_given_up_on_and_catches_up_by_itself(serve, edited_state, edits, tmp_path, monkeypatch):
    monkeypatch.setattr(daemon, "CATCH_UP_SECONDS", 0.1)
    with chroma_process(tmp_path / "chroma") as (process, url), serve(edited_state, memory=url) as client:
        with frozen(process), monkeypatch.context() as impatient:
            impatient.setattr(remote, "TIMEOUT_SECONDS", 0.2)
            with pytest.raises(UnavailableError, match=r"overlap cannot be checked.*no answer in 0\.2 seconds"):
                client.ablate(NAMES[1], force_ablate=True)
            client.rollback(edits[0].ablation_id)
        eventually(lambda: stored_in(url) == {edit.ablation_id for edit in edits[1:]})


def test_a_chroma_that_lost_an_entry_is_not_believed(serve, edited_state, edits, tmp_path):
    with chroma_process(tmp_path / "chroma") as (_, url), serve(edited_state, memory=url) as client:
        collection_in(url).delete([edits[1].ablation_id])
        with pytest.raises(OverlapError):
            client.ablate(NAMES[1])


def test_with_chroma_down_it_starts_and_serves_all_but_edits(serve, edited_state, tmp_path):
    with chroma_process(tmp_path / "chroma") as (_, url):
        pass
    with serve(edited_state, memory=url) as client:
        assert client.probe(NAMES[0]).revision == 3
        with pytest.raises(UnavailableError, match="overlap cannot be checked"):
            client.ablate(NAMES[7])


def collection_in(url):
    [collection] = chromadb.HttpClient(url, settings=chromadb.Settings(anonymized_telemetry=False)).list_collections()
    return collection


def stored_in(url):
    with suppress(ValueError, chromadb.errors.NotFoundError):  # It is being made anew.
        return set(collection_in(url).get()["ids"])
