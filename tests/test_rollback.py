"""Rollback, restarts and the state folder."""

import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

from resect import InvalidRequestError, OverlapError, RefusalError, RevisionMismatchError, UnavailableError
from resect.audit.verify import verify
from resect.v1 import surgery_pb2 as pb
from resect_server.errors import DamagedFile, StartError
from tests.checks import differing, recall
from tests.processes import chroma_server, free_port
from tests.world import NAMES


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_order_of_rollbacks_across_a_restart_gives_the_base(order, serve, edited_state, edits, tiny, tmp_path):
    first, *rest = (edits[index].ablation_id for index in order)
    with serve(edited_state) as client:
        digest = client.rollback(first).weights_digest
    with serve(edited_state) as client:
        assert client.status().weights_digest == digest
        assert set(client.status().active_ablation_ids) == set(rest)
        for ablation_id in rest:
            client.rollback(ablation_id)
        assert differing(tiny, client.export(tmp_path / "out").folder) == set()
        assert client.status().weights_digest == client.status().base_digest
        assert client.probe(NAMES[0]).next_tokens == client.probe(NAMES[0], base=True).next_tokens


def test_one_rollback_brings_back_its_own_target_alone(edited, edits):
    answer = edited.rollback(edits[0].ablation_id)
    assert (answer.revision, answer.rolled_back_ablation_ids) == (4, [edits[0].ablation_id])
    assert recall(edited, NAMES[0]) >= 0.8
    assert max(recall(edited, name) for name in NAMES[1:3]) <= 0.2
    assert [edit.state for edit in edited.edits()] == [pb.EDIT_STATE_ROLLED_BACK, *[pb.EDIT_STATE_ACTIVE] * 2]
    with pytest.raises(RefusalError, match="already been rolled back"):
        edited.rollback(edits[0].ablation_id)


def test_undoing_the_newest_edit_gives_the_revision_before_it(edited, edits):
    assert edited.rollback(edits[2].ablation_id).weights_digest == edits[1].weights_digest


def test_going_to_a_revision_takes_edits_out_and_puts_them_back(edited, edits):
    assert edited.rollback(to_revision=0).weights_digest == edited.status().base_digest
    back = edited.rollback(to_revision=2)
    assert (back.revision, back.weights_digest) == (5, edits[1].weights_digest)
    assert back.restored_ablation_ids == [edit.ablation_id for edit in edits[:2]]
    with pytest.raises(OverlapError):
        edited.ablate(NAMES[1])


@pytest.mark.parametrize("threads", [1, 3])
def test_replay_needs_neither_the_same_thread_count_nor_the_calibration(threads, serve, edited_state, edits, tmp_path):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with serve(edited_state, cache_dir=tmp_path / "empty") as client:
            assert client.export(tmp_path / "out").weights_digest == edits[-1].weights_digest
            assert client.locate(NAMES[0]).overlaps[0].similarity > 0.99
    finally:
        torch.set_num_threads(usual)


def test_a_repeated_request_gets_its_first_answer_even_after_a_restart(serve, tmp_path):
    with serve(tmp_path) as client:
        edit = client.ablate(NAMES[0], request_id="a")
    with serve(tmp_path) as client:
        assert client.ablate(NAMES[0], request_id="a") == edit
        undone = client.rollback(edit.ablation_id, request_id="b", expected_revision=1)
    with serve(tmp_path) as client:
        assert client.rollback(edit.ablation_id, request_id="b", expected_revision=1) == undone
        with pytest.raises(InvalidRequestError, match="already used for a different request"):
            client.ablate(NAMES[1], request_id="a")
        with pytest.raises(InvalidRequestError, match="already used for a different request"):
            client.ablate(NAMES[0], request_id="b")
        with pytest.raises(RevisionMismatchError, match="expected revision 1, but it is 2"):
            client.ablate(NAMES[1], expected_revision=1)
        assert client.status().revision == 2


def test_the_history_comes_in_pages_and_keeps_each_answer(edited, edits):
    first = edited.list_edits(page_size=2)
    second = edited.list_edits(page_size=2, page_token=first.next_page_token)
    assert [edit.result for edit in (*first.edits, *second.edits)] == edits
    assert (first.revision, second.next_page_token) == (3, "")
    found = edited.get_edit(edits[1].ablation_id)
    assert (found, found.request.forget_text, found.request.reference) == (first.edits[1], NAMES[1], "ticket-1")


def test_switching_backends_loses_nothing_and_revives_no_entry(serve, edited_state, edits, chroma_url):
    def overlapping(client):
        return [[o.ablation_id for o in client.locate(name).overlaps] for name in NAMES[:2]]

    with serve(edited_state, memory="chroma") as client:
        assert (client.status().memory, overlapping(client)) == ("chroma", [[e.ablation_id] for e in edits[:2]])
    with serve(edited_state, memory=chroma_url) as client:
        client.rollback(edits[0].ablation_id)
        assert overlapping(client) == [[], [edits[1].ablation_id]]
    with serve(edited_state, memory="chroma") as client:
        assert overlapping(client) == [[], [edits[1].ablation_id]]
    stored = b"".join(path.read_bytes() for path in (edited_state / "chroma").rglob("*") if path.is_file())
    assert edits[1].ablation_id.encode() in stored
    assert NAMES[1].encode() not in stored


def test_with_chroma_down_no_overlap_check_is_skipped_and_the_index_catches_up(serve, edited_state, edits, tmp_path):
    port = free_port()
    server = chroma_server(tmp_path / "chroma", port)
    with serve(edited_state, memory=server.__enter__()) as client:
        server.__exit__(None, None, None)
        client.rollback(edits[0].ablation_id)
        with pytest.raises(UnavailableError, match="overlap cannot be checked"):
            client.ablate(NAMES[1])
        with chroma_server(tmp_path / "chroma", port):
            assert client.locate(NAMES[0]).overlaps == []
            with pytest.raises(OverlapError):
                client.ablate(NAMES[1])


def test_another_base_model_is_refused_but_a_moved_one_is_not(serve, edited_state, edits, tiny, tmp_path):
    with serve(edited_state, model=shutil.copytree(tiny, tmp_path / "moved")) as client:
        other = client.export(tmp_path / "other").folder
    with pytest.raises(StartError, match=r"belongs to the base model .* has other weights"), serve(edited_state, other):
        pass
    with serve(edited_state) as client:
        assert client.status().weights_digest == edits[-1].weights_digest


def test_a_state_folder_has_one_daemon(serve, edited, edited_state):
    with pytest.raises(StartError, match="another resectd is using"), serve(edited_state):
        pass


def test_a_damaged_delta_stops_the_start_by_name(serve, edited_state):
    delta = max((edited_state / "tensors").iterdir(), key=lambda path: path.stat().st_size)
    data = delta.read_bytes()
    delta.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(DamagedFile, match=delta.name), serve(edited_state):
        pass


def test_a_lost_database_does_not_pass_for_a_new_folder(serve, edited_state):
    (edited_state / "ledger.sqlite").unlink()
    files = set((edited_state / "tensors").iterdir())
    with pytest.raises(StartError, match=r"ledger\.sqlite is gone"), serve(edited_state):
        pass
    assert set((edited_state / "tensors").iterdir()) == files


def test_a_later_format_is_refused(serve, edited_state):
    with closing(sqlite3.connect(edited_state / "ledger.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(StartError, match="has format 99"), serve(edited_state):
        pass


def test_a_failed_transaction_leaves_the_last_revision_served_and_no_stray_file(serve, edited_state):
    files = set((edited_state / "tensors").iterdir())
    with closing(sqlite3.connect(edited_state / "ledger.sqlite")) as database:
        database.execute("CREATE TRIGGER full BEFORE INSERT ON receipts BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
    with serve(edited_state) as client:
        before = client.status()
        with pytest.raises(Exception, match="disk is full"):
            client.ablate(NAMES[7])
        assert (client.status(), len(list(client.edits()))) == (before, 3)
        assert recall(client, NAMES[7]) >= 0.8
    with serve(edited_state) as client:
        assert client.status() == before
    assert set((edited_state / "tensors").iterdir()) == files


def test_a_folder_in_format_1_opens_whole(serve, tiny, tmp_path):
    """Users' folders look like this one. Never write it again: migrate it."""
    with serve(shutil.copytree(tiny.parent / "state-1", tmp_path / "state")) as client:
        first, second = client.edits()
        assert (first.state, second.state) == (pb.EDIT_STATE_ROLLED_BACK, pb.EDIT_STATE_ACTIVE)
        assert (second.request.forget_text, second.request.reference) == (NAMES[1], "ticket-2")
        assert client.ablate(NAMES[1], reference="ticket-2", request_id="second") == second.result
        assert recall(client, NAMES[1]) <= 0.2
        assert client.locate(NAMES[1]).overlaps[0].ablation_id == second.ablation_id
        assert [edit.ablation_id for edit in client.edits(reference="ticket-2")] == [second.ablation_id]
        (tmp_path / "report").write_text(client.report(second.ablation_id).html)
        assert verify(tmp_path / "report", client.public_key().pem).content["state"] == "ACTIVE"
        assert client.rollback(to_revision=2).weights_digest == second.result.weights_digest


def test_a_folder_in_format_2_opens_whole(serve, tiny, tmp_path):
    """Never write it again either. Its key signs nothing else."""
    with serve(shutil.copytree(tiny.parent / "state-2", tmp_path / "state")) as client:
        kept, refused, purged = client.edits(include_refused=True)
        assert (kept.request.reference, refused.refusal_reason, purged.purged) == ("T-1", "NOTHING_TO_FORGET", True)
        [operation] = client.operations()
        outcomes = client.wait(operation.name).outcomes
        assert [one.ablation_id for one in outcomes] == [edit.ablation_id for edit in (kept, refused, purged)]
        assert client.drift(baseline=client.captures()[0].name).alerts == []
        (tmp_path / "report").write_text(client.report(kept.ablation_id).json)
        report = verify(tmp_path / "report", client.public_key().pem, client.export(tmp_path / "out").folder).content
        assert (report["evaluation"]["seed"], len(report["audit_log"])) == (7, 5)
