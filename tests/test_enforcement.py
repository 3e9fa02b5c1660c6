"""Every active request stays enforced, and no response claims a removal that no longer holds."""

import shutil
import time

import pytest

from resect import RefusalError, WouldReviveError
from resect.v1 import surgery_pb2 as pb
from resect_server.engine import rechecker, revival
from tests import world
from tests.checks import cli, known, recall
from tests.world import NAMES

TARGET = NAMES[0]


@pytest.fixture(scope="module")
def duplicate_state(serve, tmp_path_factory):
    directory = tmp_path_factory.mktemp("duplicates")
    with serve(directory) as client:
        targets = [{"forget_text": TARGET, "reference": reference} for reference in ("T-1", "T-2", "T-3")]
        return directory, client.ablate_batch(targets, request_id="batch"), targets


@pytest.fixture
def duplicates(duplicate_state, serve, tmp_path):
    """A daemon with three requests for one target, and their ids."""
    with serve(shutil.copytree(duplicate_state[0], tmp_path / "state")) as client:
        yield client, [outcome.ablation_id for outcome in duplicate_state[1].outcomes]


@pytest.fixture
def skip_commit_rechecks(monkeypatch):
    monkeypatch.setattr(revival, "NEAREST", 0)
    monkeypatch.setattr(revival, "ROTATING", 0)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_hidden_target_stays_removed_until_its_last_request_is_withdrawn(
    duplicate_state, duplicates, skip_commit_rechecks
):
    client, ids = duplicates
    assert [(one.reason, one.already_removed) for one in duplicate_state[1].outcomes] == [
        ("", False),
        ("", True),
        ("", True),
    ]
    assert client.status().active_ablation_ids == ids
    assert "no knowledge" not in client.report(ids[1]).html
    for reference, repaired in (("T-1", ids[1]), ("T-2", ids[2])):
        assert client.rollback(reference=reference).repaired_ablation_ids == [repaired]
        assert recall(client, TARGET) <= 0.2
    assert client.rollback(reference="T-3").weights_digest == client.status().base_digest


def test_a_rollback_that_would_expose_a_hidden_target_is_refused(duplicates, monkeypatch):
    client, ids = duplicates
    monkeypatch.setattr("resect_server.evaluation.guard.NEIGHBOURS_KEPT", 2)
    client.rollback(ids[2])
    with pytest.raises(WouldReviveError) as refusal:
        client.rollback(ids[0])
    assert (refusal.value.ablation_ids, recall(client, TARGET) <= 0.2) == ([ids[1]], True)


def test_a_retry_says_that_its_edit_was_rolled_back(duplicate_state, duplicates):
    client, ids = duplicates
    fact = " ".join(world.probes(NAMES[5])[0])
    edit = client.ablate(fact, request_id="single")
    assert client.ablate(fact, request_id="single") == edit
    client.rollback(edit.ablation_id)
    with pytest.raises(RefusalError, match=f"{edit.ablation_id}, which has since been rolled back") as refusal:
        client.ablate(fact, request_id="single")
    assert refusal.value.reason == "ALREADY_ROLLED_BACK"

    client.rollback(ids[2])
    retried = client.ablate_batch(duplicate_state[2], request_id="batch")
    assert [outcome.reason for outcome in retried.outcomes] == ["", "", "ALREADY_ROLLED_BACK"]


def test_a_recheck_compares_with_the_recall_that_the_edit_left(edited, edits, monkeypatch):
    assert max(edit.recall_after for edit in edits) < 0.3
    monkeypatch.setattr(revival, "answered", lambda scores: 0.45)
    monkeypatch.setattr(revival, "_repair", lambda *arguments: None)
    with pytest.raises(WouldReviveError) as refusal:
        edited.rollback(edits[0].ablation_id)
    assert set(refusal.value.ablation_ids) == {edit.ablation_id for edit in edits[1:]}


def test_unverified_edits_are_counted_and_then_rechecked(serve, edited_state, edits, skip_commit_rechecks, monkeypatch):
    monkeypatch.setattr(rechecker, "IDLE_SECONDS", 3600)
    with serve(edited_state) as client:
        revision = client.rollback(edits[0].ablation_id).revision
        assert (client.status().unverified_count, client.get_edit(edits[1].ablation_id).verified) == (2, False)
        assert cli(client, "edits").stdout.count("not rechecked") == 2
    monkeypatch.setattr(rechecker, "IDLE_SECONDS", 0.05)
    with serve(edited_state) as client:
        wait_until(lambda: client.status().unverified_count == 0)
        assert (client.status().revision, client.get_edit(edits[1].ablation_id).verified) == (revision, True)


@pytest.fixture
def exposed_state(duplicates, monkeypatch):
    """A rollback has brought the target of the one remaining request back, without a recheck."""
    client, ids = duplicates
    client.rollback(ids[2])
    monkeypatch.setattr("resect_server.engine.rollback._list_suspects", lambda *arguments: [])
    return client, *ids[:2]


def test_a_background_recheck_repairs_a_target_that_is_back(exposed_state):
    client, first, second = exposed_state
    status = client.rollback(first)
    assert status.weights_digest == client.status().base_digest
    wait_until(lambda: client.get_edit(second).verified)
    assert known(client, world.probes(TARGET)) <= 1
    assert [(entry.action, entry.ablation_ids) for entry in client.audit_log().entries][-1] == ("repair", [second])


def test_a_failed_background_repair_is_shown_and_blocks_export(exposed_state, monkeypatch, tmp_path):
    client, first, second = exposed_state
    monkeypatch.setattr(revival, "_repair", lambda *arguments: None)
    client.rollback(first)
    wait_until(lambda: client.status().revived_ablation_ids == [second])
    assert (client.get_edit(second).state, client.status().unverified_count) == (pb.EDIT_STATE_REVIVED, 0)
    with pytest.raises(WouldReviveError):
        client.export(tmp_path / "out")


def test_retention_without_probes_is_not_a_figure(client, monkeypatch):
    monkeypatch.setattr("resect_server.elicit.fact.neighbour_probes", lambda *arguments: ())
    edit = client.ablate(" ".join(world.probes(TARGET)[0]))
    assert (edit.neighbour_probes, edit.HasField("neighbour_retention_after")) == (0, False)
    assert not edit.cascade_attempts[-1].HasField("neighbour_retention")
    assert "not measured" in cli(client, "edits", edit.ablation_id).stdout
    assert "not measured" in client.report(edit.ablation_id).html
