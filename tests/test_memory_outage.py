"""An overlap memory that stops responding blocks no other call, and shows in GetStatus."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from resect import UnavailableError
from resect_memory import remote
from resect_memory.local import LocalMemory
from resect_server import daemon
from resect_server.engine import overlap
from tests.checks import cli
from tests.processes import chroma_process, eventually, frozen
from tests.world import NAMES


@pytest.mark.parametrize("blocked_method", ["nearest", "remove", "reset"])
def test_model_serves_calls_while_store_is_blocked(edited, edits, monkeypatch, blocked_method):
    is_blocked, is_released, thread_names = threading.Event(), threading.Event(), set()
    original = getattr(LocalMemory, blocked_method)

    def block_until_released(*arguments):
        thread_names.add(threading.current_thread().name)
        is_blocked.set()
        assert is_released.wait(120)
        return original(*arguments)

    calls = {
        "nearest": lambda: edited.locate(NAMES[0]),
        "remove": lambda: edited.rollback(edits[2].ablation_id),
        "reset": lambda: edited.purge(edits[2].ablation_id),
    }
    monkeypatch.setattr(LocalMemory, blocked_method, block_until_released)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(calls[blocked_method])
        try:
            assert is_blocked.wait(120)
            assert edited.probe("The city of").completion
            if blocked_method != "nearest":
                assert edited.report(edits[0].ablation_id).json
            assert not future.done()
        finally:
            is_released.set()
        assert future.result().revision == edited.status().revision
    assert "model" not in thread_names


def test_frozen_chroma_shows_in_status_until_it_recovers(serve, edited_state, edits, tmp_path, monkeypatch):
    monkeypatch.setattr(daemon, "CATCH_UP_SECONDS", 0.05)
    monkeypatch.setattr(overlap, "RECOVERY_TIMEOUT_SECONDS", 0.05)
    with chroma_process(tmp_path / "chroma") as (process, url), serve(edited_state, memory=url) as client:
        assert client.status().memory_error == ""
        with frozen(process), monkeypatch.context() as patch:
            patch.setattr(remote, "TIMEOUT_SECONDS", 0.2)
            eventually(lambda: "no answer in 0.2 seconds" in client.status().memory_error)
            assert "Chroma failed" in cli(client, "status").stdout
            # Longer than the client's timeout, so none of these calls can be waiting for Chroma.
            patch.setattr(remote, "TIMEOUT_SECONDS", 600)
            with pytest.raises(UnavailableError, match="overlap cannot be checked"):
                client.locate(NAMES[0])
            assert client.rollback(edits[2].ablation_id).revision == client.probe("The city of").revision == 4
        eventually(lambda: client.status().memory_error == "")
        assert client.locate(NAMES[2]).overlaps == []
