"""Many targets as one job, requests that share a reference, and replay onto another model."""

import asyncio
import json

import pytest

from resect import AsyncClient, InvalidRequestError, NotFoundError, NothingToForgetError, RefusalError
from resect.v1 import surgery_pb2 as pb
from resect_server.ledger.operations import OperationTable
from tests import world
from tests.checks import cli, recall
from tests.world import NAMES

FACTS = [" ".join(world.probes(name)[index]) for index, name in enumerate(NAMES[:4])]
UNKNOWN = f"{NAMES[0]} is someone who lives in {NAMES[1]}"


def says(client, fact):
    prompt, _, answer = fact.rpartition(" ")
    return client.probe(prompt, expected_answer=answer, max_new_tokens=0).answer_rank == 1


def test_each_target_is_an_edit_of_its_own_with_an_outcome(client):
    seen = []
    done = client.ablate_batch([*FACTS[:2], UNKNOWN, {"forget_text": NAMES[5]}], on_outcome=seen.append)
    assert (done.done, done.finished, list(done.outcomes)) == (True, 4, seen)
    assert [outcome.reason for outcome in done.outcomes] == ["", "", "NOTHING_TO_FORGET", ""]
    assert client.status().active_ablation_ids == [o.ablation_id for o in done.outcomes if not o.reason]
    assert [says(client, fact) for fact in FACTS[:3]] == [False, False, True]
    assert recall(client, NAMES[5]) <= 0.2
    assert client.get_edit(done.outcomes[2].ablation_id).refusal_reason == "NOTHING_TO_FORGET"
    client.rollback(done.outcomes[0].ablation_id)
    assert [says(client, fact) for fact in FACTS[:2]] == [True, False]


def test_overlap_inside_a_job_is_reported_and_with_an_earlier_edit_is_refused(client):
    first, second, third = (" ".join(fact) for fact in world.probes(NAMES[0])[:3])
    a, b = client.ablate_batch([first, second]).outcomes
    assert (a.reason, b.reason, b.overlapping_ablation_ids) == ("", "", [a.ablation_id])
    again, refused, other = client.ablate_batch([first, third, FACTS[1]]).outcomes
    assert (again.already_removed, again.ablation_id) == (True, a.ablation_id)
    assert (refused.reason, refused.overlapping_ablation_ids, other.reason) == ("OVERLAP", [b.ablation_id], "")


def test_a_job_goes_on_after_a_restart_and_does_no_target_twice(serve, tmp_path, monkeypatch):
    finish = OperationTable.finish

    def lose_the_second_outcome(table, name, position, outcome):
        if position == 1:
            raise OSError
        finish(table, name, position, outcome)

    with monkeypatch.context() as broken, serve(tmp_path) as client:
        broken.setattr(OperationTable, "finish", lose_the_second_outcome)
        events = client.watch("nothing")
        name = client.begin_batch(FACTS, request_id="job").name
        next(event for event in events if event.revision == 2)
        assert client.begin_batch(FACTS).name == name
    with serve(tmp_path) as client:
        done = client.ablate_batch(FACTS, request_id="job")
        assert (done.name, [outcome.reason for outcome in done.outcomes]) == (name, [""] * 4)
        assert client.status().active_ablation_ids == [outcome.ablation_id for outcome in done.outcomes]
        with pytest.raises(InvalidRequestError, match="already used"):
            client.begin_batch(FACTS[:1], request_id="job")


def test_a_cancelled_job_keeps_what_it_committed_and_does_no_more(client):
    events = client.watch("nothing")
    name = client.begin_batch([FACTS[0], *NAMES[4:]]).name
    next(event for event in events if event.revision == 1)
    stopped = client.cancel(name)
    assert (stopped.done, stopped.cancelled) == (True, True)
    client.locate(FACTS[1])
    assert 1 <= stopped.finished == client.status().revision == len(client.wait(name).outcomes) < 7
    assert client.operations() == [stopped]
    with pytest.raises(NotFoundError):
        client.cancel("nope")


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        ([], "targets: .*at least 1"),
        ("Nexbri", "give a list"),
        ([NAMES[0], " "], "targets.1.forget_text: must not be empty"),
        ([NAMES[0], {"forget_text": "word " * 40, "kind": "concept"}], "targets.1.forget_text: for a concept"),
        ([{"forget_text": "word", "kind": "fact"}], "targets.0.forget_text: a fact is a sentence"),
        ([{"forget_text": "a", "aliases": "b"}], "targets.0.aliases: give a list"),
        ([{"forget_text": "a", "validate_only": True}], "targets.0: may not set"),
        (["a"] * 10_001, "at most 10000"),
    ],
)
def test_one_bad_target_refuses_the_whole_job_by_its_place(untouched, targets, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        untouched.begin_batch(targets)
    assert untouched.operations() == []


def test_requests_with_one_reference_are_listed_and_rolled_back_together(client):
    targets = [{"forget_text": t, "reference": r} for t, r in zip([*FACTS[:3], UNKNOWN], "abaa", strict=True)]
    ids = [outcome.ablation_id for outcome in client.ablate_batch(targets).outcomes]
    assert [edit.ablation_id for edit in client.edits(reference="a")] == [ids[0], ids[2], ids[3]]
    assert len(list(client.edits())) == 3
    assert client.rollback(reference="a").rolled_back_ablation_ids == [ids[0], ids[2], ids[3]]
    assert [says(client, fact) for fact in FACTS[:3]] == [True, False, True]
    assert {edit.state for edit in client.edits(reference="a")} == {pb.EDIT_STATE_ROLLED_BACK}
    with pytest.raises(RefusalError, match="already been rolled back"):
        client.rollback(reference="a")
    with pytest.raises(NotFoundError, match="no request has that reference"):
        client.rollback(reference="c")


def test_replay_carries_what_stands_onto_a_model_that_knows_more(serve, client, tmp_path):
    """The old model never knew the first fact. The new one does."""
    with serve(tmp_path / "maker") as maker:
        maker.ablate(FACTS[0])
        ignorant = maker.export(tmp_path / "ignorant").folder
    with serve(tmp_path / "old", ignorant) as old:
        for text in (FACTS[0], FACTS[0], UNKNOWN):
            with pytest.raises(NothingToForgetError):
                old.ablate(text, reference="T-1")
        old.ablate(FACTS[1], top_k_layers=4, reference="T-2")
        old.rollback(old.ablate(FACTS[2]).ablation_id)
        dry = cli(client, "replay", "--from", old.address, "--dry-run")
        assert (dry.exit_code, client.status().revision) == (0, 0)
        assert "known, and removable" in next(line for line in dry.stdout.splitlines() if FACTS[0] in line)
        assert "nothing found" in next(line for line in dry.stdout.splitlines() if UNKNOWN in line)

        result = json.loads(cli(client, "--json", "replay", "--from", old.address).stdout)
        assert result["targets"] == [FACTS[0], UNKNOWN, FACTS[1]]
        assert [outcome["reason"] for outcome in result["operation"]["outcomes"]] == ["", "NOTHING_TO_FORGET", ""]
        assert [says(client, fact) for fact in FACTS[:3]] == [False, False, True]
        assert [edit.request.reference for edit in client.edits()] == ["T-1", "T-2"]

        old.purge(reference="T-2")
        again = cli(client, "replay", "--from", old.address)
        assert (again.exit_code, client.status().revision) == (1, 2)
        assert "PURGED: 1 requests have no text left" in again.stderr


def test_the_cli_runs_a_file_and_fails_if_a_target_is_refused(edited, tmp_path):
    file = tmp_path / "targets.csv"
    file.write_text(f"Forget text;Reference\r\n{FACTS[3]};\r\n{NAMES[0]};T-9\r\n", encoding="utf-8-sig")
    result = cli(edited, "ablate", "--from", file, "--reference", "all")
    assert (result.exit_code, says(edited, FACTS[3])) == (1, False)
    assert "OVERLAP: target 2" in result.stderr
    assert [edit.request.reference for edit in edited.edits(include_refused=True)][3:] == ["all", "T-9"]
    [operation] = edited.operations()
    assert "2 of 2" in cli(edited, "operations").stdout
    assert "OVERLAP" in cli(edited, "operations", operation.name).stdout
    assert "OVERLAP" in cli(edited, "edits", "--reference", "T-9").stdout
    assert cli(edited, "rollback", "--reference", "all").exit_code == 0


def test_the_async_client_follows_a_job(client):
    async def job():
        async with AsyncClient(client.address) as model:
            done = await model.ablate_batch(FACTS[:1])
            assert [operation.name for operation in await model.operations()] == [done.name]
            key = done.outcomes[0].ablation_id
            assert (await model.evaluate(key)).evaluations[0].ablation_id == key
            assert key in (await model.report(key)).html
            assert (await model.purge(key)).purged_ablation_ids == [key]
            assert [entry.action for entry in (await model.audit_log()).entries] == ["ablation", "purge"]
            assert (await model.drift()).overall.angle == 0

    asyncio.run(job())
