"""One edit can hide another's target, so that a rollback would bring that target back."""

import shutil

import pytest

from resect import WouldReviveError
from resect.v1 import surgery_pb2 as pb
from resect_server.engine import revival
from tests.checks import recall
from tests.world import NAMES, probes

TARGET = NAMES[0]


@pytest.fixture(scope="module")
def _leaning(serve, tmp_path_factory):
    """The first edit takes some of the target's facts with it. The second is too weak to do without that."""
    folder = tmp_path_factory.mktemp("leaning")
    with serve(folder) as client:
        first = client.ablate(NAMES[1], forget_examples=[" ".join(fact) for fact in probes(TARGET)[:3]])
        # From so low, the cascade stops at about the least strength that passes.
        second = client.ablate(TARGET, ablation_strength=0.03)
    return folder, first.ablation_id, second.ablation_id


@pytest.fixture
def leaning(_leaning, tmp_path):
    return shutil.copytree(_leaning[0], tmp_path / "state"), *_leaning[1:]


def test_a_rollback_repairs_the_edit_that_it_would_revive(serve, leaning):
    folder, first, second = leaning
    with serve(folder) as client:
        answer = client.rollback(first)
        assert (answer.repaired_ablation_ids, answer.revived_ablation_ids) == ([second], [])
        assert recall(client, TARGET) <= 0.4
    with serve(folder) as client:
        assert client.status().weights_digest == answer.weights_digest
        assert client.rollback(second).weights_digest == client.status().base_digest


def test_a_rollback_that_cannot_repair_is_refused_unless_revival_is_allowed(serve, leaning, monkeypatch):
    folder, first, second = leaning
    monkeypatch.setattr("resect_server.evaluation.guard.NEIGHBOURS_KEPT", 2)
    with serve(folder) as client:
        before = client.status()
        with pytest.raises(WouldReviveError) as refusal:
            client.rollback(first)
        assert (refusal.value.ablation_ids, client.status()) == ([second], before)

        assert client.rollback(first, allow_revival=True).revived_ablation_ids == [second]
        assert client.get_edit(second).state == pb.EDIT_STATE_REVIVED
        assert client.status().revived_ablation_ids == [second]
        assert client.rollback(to_revision=2).revived_ablation_ids == []


def test_export_rechecks_what_a_commit_did_not(serve, leaning, monkeypatch, tmp_path):
    folder, first, second = leaning
    monkeypatch.setattr(revival, "NEAREST", 0)
    monkeypatch.setattr(revival, "ROTATING", 0)
    with serve(folder) as client:
        assert client.rollback(first).repaired_ablation_ids == []
        with monkeypatch.context() as strict:
            strict.setattr("resect_server.evaluation.guard.NEIGHBOURS_KEPT", 2)
            with pytest.raises(WouldReviveError, match="nothing was exported"):
                client.export(tmp_path / "refused")
        assert not (tmp_path / "refused").exists()
        assert client.export(tmp_path / "out").revision == client.status().revision == 4
        assert client.status().active_ablation_ids == [second]
        assert recall(client, TARGET) <= 0.4
