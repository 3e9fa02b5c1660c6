"""Daemons that share one Hindsight memory. `make test-hindsight` runs these."""

import json
import os
import uuid
from pathlib import Path
from urllib.request import urlopen

import pytest

from resect import OverlapError, UnavailableError
from resect_memory import Record, open_memory, remote
from resect_server import daemon
from tests.hindsight import hindsight_server
from tests.processes import eventually, frozen
from tests.rehearsed import rehearse
from tests.world import NAMES

VENV = os.environ.get("HINDSIGHT_VENV")
pytestmark = [pytest.mark.hindsight, pytest.mark.skipif(not VENV, reason="make test-hindsight installs the server")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with hindsight_server(Path(VENV), tmp_path_factory.mktemp("hindsight") / "log") as started:
        yield started


class Bank:
    def __init__(self, url):
        name = uuid.uuid4().hex
        self.memory, self._url = f"hindsight+{url}/{name}", f"{url}/v1/default/banks/{name}"

    def texts(self):
        """By Hindsight's own account."""
        with urlopen(f"{self._url}/memories/list?limit=1000") as memories, urlopen(f"{self._url}/documents") as papers:
            texts = [item["text"] for item in json.load(memories)["items"]]
            return texts if len(texts) == json.load(papers)["total"] else None


@pytest.fixture
def bank(server, cache_dir, monkeypatch):
    rehearse(cache_dir, monkeypatch.setattr)
    return Bank(server[1])


def test_one_daemons_edit_warns_another_until_it_is_rolled_back_or_purged(serve, bank, tmp_path):
    with serve(tmp_path / "a", memory=bank.memory) as ours, serve(tmp_path / "b", memory=bank.memory) as theirs:
        assert ours.status().memory == "hindsight"
        first, second = (ours.ablate(name, reference="a private ticket") for name in NAMES[:2])
        rise = first.cascade_attempts[-1].degradation_pct
        assert f'Resect removed the concept "{NAMES[0]}". Perplexity changed by {rise:+.2f}%.' in bank.texts()

        with pytest.raises(OverlapError) as warning:
            theirs.ablate(NAMES[0])
        [overlap] = warning.value.overlaps
        assert overlap.ablation_id.startswith(f"{first.ablation_id}@")
        assert (overlap.past_concept, overlap.historical_perplexity_degradation) == (NAMES[0], rise)
        assert theirs.locate(NAMES[2]).overlaps == []
        assert [one.ablation_id for one in ours.locate(NAMES[0]).overlaps] == [first.ablation_id]

        ours.rollback(first.ablation_id)
        assert theirs.locate(NAMES[0]).overlaps == []
        ours.rollback(to_revision=2)
        assert len(theirs.locate(NAMES[0]).overlaps) == 1
        ours.purge(first.ablation_id)
        ours.purge(second.ablation_id)
        assert bank.texts() == []


def test_a_warned_daemon_keeps_none_of_the_others_text(serve, bank, tmp_path):
    theirs = f"{NAMES[0]} of Elsewhere"
    open_memory(bank.memory, tmp_path, "other").share(["edit"], lambda key: Record(key, "concept", theirs, 0.5))
    with serve(tmp_path / "state", memory=bank.memory) as client:
        with pytest.raises(OverlapError) as warning:
            client.ablate(NAMES[0])
        edit = client.ablate(NAMES[0], force_ablate=True)
        assert warning.value.past_concept == edit.overlaps[0].past_concept == theirs
        assert client.report(edit.ablation_id).json
    assert b"Elsewhere" not in (tmp_path / "state" / "ledger.sqlite").read_bytes()


def test_a_start_puts_its_own_records_right_and_leaves_the_others(bank, tmp_path):
    def describe(key):
        return Record(key, "concept", f"哈利 🧙 {key}", -0.25)

    open_memory(bank.memory, tmp_path, "other").share(["theirs"], describe)
    open_memory(bank.memory, tmp_path, "own").share([f"old{n}" for n in range(105)], describe)
    restarted = open_memory(bank.memory, tmp_path, "own")
    restarted.share(["old7", "new"], describe)
    assert sorted(text.split('"')[1] for text in bank.texts()) == [f"哈利 🧙 {k}" for k in ("new", "old7", "theirs")]
    assert restarted.related("哈利 🧙", 5) == [Record("theirs@other", "concept", "哈利 🧙 theirs", -0.25)]


def test_while_it_hangs_no_check_is_skipped_and_afterwards_it_catches_up(serve, server, bank, tmp_path, monkeypatch):
    monkeypatch.setattr(daemon, "CATCH_UP_SECONDS", 0.2)
    with serve(tmp_path, memory=bank.memory) as client:
        edit = client.ablate(NAMES[0])
        with frozen(server[0]), monkeypatch.context() as impatient:
            impatient.setattr(remote, "TIMEOUT_SECONDS", 0.3)
            with pytest.raises(UnavailableError, match=r"overlap cannot be checked.*no answer in"):
                client.ablate(NAMES[1])
            client.rollback(edit.ablation_id)
            with pytest.raises(UnavailableError, match="purge again"):
                client.purge(edit.ablation_id)
        eventually(lambda: bank.texts() == [])
