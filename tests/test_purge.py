"""Purge leaves none of a request's text, and no way behind its edit."""

import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from queue import Queue

import pytest

from resect import InvalidRequestError, OverlapError, RefusalError, ResectError
from resect.audit.verify import verify
from resect_server.engine.operations import Operations
from resect_server.engine.requests import AblateRequest
from resect_server.engine.target_terms import TargetTerms, contains_phrase
from resect_server.engine.worker import Worker
from resect_server.ledger.wiping import without
from tests import world
from tests.checks import cli, recall
from tests.world import NAMES

TARGET, SECRET = NAMES[3], "a sentence that only the request holds"


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_no_byte_of_the_text_or_the_vector_is_left_and_the_chain_still_verifies(serve, tmp_path):
    state = tmp_path / "state"
    with serve(state, memory="chroma") as client:
        other = client.ablate(NAMES[1], reference="kept").ablation_id
        files = set((state / "tensors").iterdir())
        first = client.ablate(TARGET, forget_examples=[SECRET], reference=f"from {TARGET}", request_id="once")
        key = first.ablation_id
        vector = min(set((state / "tensors").iterdir()) - files, key=lambda path: path.stat().st_size)
        with suppress(OverlapError):
            client.ablate(TARGET.upper())
        ship = client.ablate_batch([world.FACTS[TARGET]["owns the ship"], TARGET]).outcomes[0].ablation_id
        client.evaluate(key, level="full")
        client.evaluate(ship)
        client.drift(capture="before", sentinels=[{"concept": TARGET, "language": "en", "word": TARGET}])
        salt = json.loads(client.report(key).json)["content"]["salt"]
        traces = [TARGET.lower().encode(), SECRET.encode(), salt.encode()]
        assert all(trace in stored(state).lower() for trace in traces)
        assert key.encode() in stored(state / "chroma")

        assert client.purge(key, duplicates="purge").mentioning_ablation_ids == []
        assert sum(edit.purged for edit in client.edits(include_refused=True)) == 3
        assert not any(trace in stored(state).lower() for trace in traces)
        assert (vector.exists(), key.encode() in stored(state / "chroma")) == (False, False)
        assert client.get_edit(other).request.forget_text == NAMES[1]

    with serve(state) as client:
        assert recall(client, TARGET) <= 0.2
        assert client.get_edit(key).purged
        # Locate now draws on the edited weights. What they still let slip is the edit's measure, not the purge's.
        drawn = [{term.text for term in one.related_terms} for one in (client.locate(TARGET), first)]
        assert len(drawn[0] & {*world.FACTS[TARGET].values()}) < len(drawn[1] & {*world.FACTS[TARGET].values()})
        client.export(tmp_path / "model")
        assert cli(client, "audit", "-o", tmp_path / "log").exit_code == 0
        (tmp_path / "report").write_text(client.report(key).html)
        verify(tmp_path / "log", client.public_key().pem)
        assert (
            "no longer rechecked" in verify(tmp_path / "report", client.public_key().pem, tmp_path / "model").notes[0]
        )


def test_nothing_goes_behind_a_purged_edit(edited, edits, tmp_path):
    first, second, third = (edit.ablation_id for edit in edits)
    assert second in cli(edited, "purge", "--reference", "ticket-1").stdout
    calls = (
        lambda: edited.rollback(second, allow_revival=True),
        lambda: edited.rollback(reference="ticket-1"),
        lambda: edited.rollback(to_revision=1, allow_revival=True),
        lambda: edited.rollback(first),
        lambda: edited.probe(NAMES[1], base=True),
        lambda: edited.export(tmp_path / "out", revision=0),
        lambda: edited.evaluate(second),
    )
    for call in calls:
        with pytest.raises(RefusalError) as refusal:
            call()
        assert refusal.value.reason == "PURGED"
    own = [{"prompt": prompt, "answer": answer} for prompt, answer in world.probes(NAMES[1])]
    assert edited.evaluate(first, probes=own).evaluations[0].recovery[-5].control <= 1
    assert edited.rollback(third).weights_digest == edits[1].weights_digest
    edited.rollback(first, allow_revival=True)
    assert edited.status().active_ablation_ids == [second]


def test_a_request_that_names_the_purged_text_stands_and_is_pointed_out(edited, edits):
    with pytest.raises(OverlapError) as refusal:
        edited.ablate(" ".join(world.probes(NAMES[0])[0]))
    assert edited.purge(edits[0].ablation_id).mentioning_ablation_ids == [refusal.value.ablation_id]
    assert edited.purge(edits[0].ablation_id).purged_ablation_ids == [edits[0].ablation_id]
    assert [entry.action for entry in edited.audit_log().entries].count("purge") == 1


def get_probes(name):
    return [{"prompt": prompt, "answer": answer} for prompt, answer in world.probes(name)]


def read_table(state_directory, table):
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as database:
        return database.execute(f"SELECT * FROM {table}").fetchall()


@contextmanager
def pause_operations(task_index):
    """Blocks operations before their task `task_index`, off the model worker thread. Yields a wait function."""
    run, reached, released = Worker.run, Queue(), threading.Event()

    def run_after_release(worker, work, *arguments, **options):
        if getattr(getattr(work, "func", None), "__func__", None) is Operations._perform and work.args[1] == task_index:
            reached.put(work.args[0])
            released.wait()
        return run(worker, work, *arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Worker, "run", run_after_release)
        try:
            yield lambda: reached.get(timeout=120)
        finally:
            released.set()


def test_purge_never_reaches_an_unnamed_request_by_default(edited, edited_state, edits):
    active_id = edits[0].ablation_id
    with pytest.raises(OverlapError) as overlap:
        edited.ablate(NAMES[0], reference="T-2")
    refused_id, original_bytes = overlap.value.ablation_id, stored(edited_state)
    for validate_only in (True, False):
        with pytest.raises(RefusalError, match=active_id) as refusal:
            edited.purge(reference="T-2", validate_only=validate_only)
        assert refusal.value.reason == "PURGE_SCOPE_EXCEEDED"
    preview = edited.purge(reference="T-2", duplicates="purge", validate_only=True)
    assert (preview.purged_ablation_ids, preview.permanent_ablation_ids) == ([refused_id, active_id], [active_id])
    assert "Would purge" in cli(edited, "purge", edits[1].ablation_id, "--dry-run").stdout
    with pytest.raises(InvalidRequestError, match="duplicates"):
        edited.purge(reference="T-2", duplicates="yes")
    assert stored(edited_state) == original_bytes

    preview = edited.purge(reference="T-2", duplicates="keep", validate_only=True)
    assert edited.purge(reference="T-2", duplicates="keep") == preview
    assert (preview.purged_ablation_ids, preview.mentioning_ablation_ids) == ([refused_id], [active_id])
    assert edited.get_edit(active_id).result == edits[0]
    assert edited.probe(NAMES[0], base=True).revision == 0
    assert edited.rollback(active_id).rolled_back_ablation_ids == [active_id]


def test_purge_leaves_records_of_other_requests_unchanged(edited, edited_state, edits):
    """The purged texts are a substring of another target, a word of every sample, and a one-letter answer."""
    edited.evaluate(edits[0].ablation_id, probes=get_probes(NAMES[0]))
    edited.drift(capture="baseline", sentinels=[{"concept": "browser", "language": "en", "word": "Google Chrome"}])
    tables = ("edits", "receipts", "evaluations", "captures")
    expected_rows = [read_table(edited_state, table) for table in tables]
    targets = [
        {"forget_text": "Rome"},
        {"forget_text": NAMES[1][:4]},
        {"forget_text": "water"},
        {"forget_text": "The symbol for nitrogen is N", "subject": "nitrogen", "forget_spans": ["N"]},
        {"forget_text": "Zorblat is someone", "kind": "fact", "subject": "Zorblat", "forget_spans": ["someone"]},
    ]
    with pause_operations(0):
        edited.begin_batch([target | {"reference": "T-9"} for target in targets])
        response = edited.purge(reference="T-9")
    assert (len(response.purged_ablation_ids), response.mentioning_ablation_ids) == (5, [])
    edited.purge(edits[2].ablation_id)
    rows = [read_table(edited_state, table) for table in tables]
    assert (rows[0][:2], rows[1], rows[2:]) == (expected_rows[0][:2], expected_rows[1][:2], expected_rows[2:])


def test_purge_deletes_callers_probes_and_sentinels_about_the_target(edited, edited_state, edits):
    target, other_id = NAMES[0], edits[1].ablation_id
    edited.rollback(edits[2].ablation_id)
    edited.evaluate(probes=get_probes(target))
    mixed_probes = get_probes(target)[:2] + get_probes(NAMES[1])[:1]
    samples = edited.evaluate(other_id, probes=mixed_probes).evaluations[0].samples
    sentinels = [{"concept": name, "language": "en", "word": name} for name in (target, NAMES[4])]
    edited.drift(capture="baseline", sentinels=sentinels)

    assert edited.purge(edits[0].ablation_id).affected_capture_names == ["baseline"]
    for text in (target, *world.FACTS[target].values()):
        assert text.encode() not in stored(edited_state)
    drift = edited.drift(baseline="baseline")
    assert [sentinel.concept for sentinel in drift.sentinels][-2:] == ["night", NAMES[4]]
    assert max(sentinel.movement.angle for sentinel in drift.sentinels) < 0.1
    edited.purge(edits[2].ablation_id)
    retained_samples = json.loads(read_table(edited_state, "evaluations")[-1][2])["samples"]
    assert [one["prompt"] for one in retained_samples] == [one.prompt for one in (*samples[:-3], samples[-1])]


def test_purge_deletes_pending_batch_targets_and_reports_them(edited, edited_state, tmp_path):
    facts = [" ".join(probe) for probe in world.probes(TARGET)]
    other_fact = " ".join(world.probes(NAMES[4])[0])
    rows = [(facts[0], "T-7"), (facts[1], "T-7"), (other_fact, "T-8"), (facts[2], "T-7"), (SECRET, "T-9")]
    targets = [{"forget_text": text, "reference": reference} for text, reference in rows]
    with pause_operations(1) as wait_until_paused:
        name = edited.begin_batch(targets, request_id="batch").name
        wait_until_paused()
        assert edited.purge(reference="T-7", validate_only=True).cancelled_target_count == 2
        response = edited.purge(reference="T-7")
        assert (response.cancelled_target_count, response.affected_operation_names) == (2, [name])
        assert "1 pending batch targets were deleted" in cli(edited, "purge", "--reference", "T-9").stdout
    outcomes = edited.wait(name).outcomes
    assert [outcome.reason for outcome in outcomes] == ["", "PURGED", "", "PURGED", "PURGED"]
    assert response.purged_ablation_ids == [outcomes[index].ablation_id for index in (0, 1, 3)]
    assert edited.get_edit(outcomes[2].ablation_id).request.forget_text == other_fact
    assert [edit.refusal_reason for edit in edited.edits(reference="T-7")] == ["", "PURGED", "PURGED"]
    (tmp_path / "report").write_text(edited.report(outcomes[1].ablation_id).html)
    assert verify(tmp_path / "report", edited.public_key().pem).content["covered_digests"] == []
    with pytest.raises(InvalidRequestError, match=name):
        edited.begin_batch(targets, request_id="batch")
    assert not any(text.encode() in stored(edited_state) for text in (TARGET, SECRET))


def test_pending_duplicate_under_another_reference_refuses_the_purge(edited, edited_state, edits):
    with pause_operations(0):
        name = edited.begin_batch([{"forget_text": NAMES[0].lower(), "reference": "T-8"}]).name
        with pytest.raises(RefusalError, match=f"target 1 of the operation {name}"):
            edited.purge(edits[0].ablation_id)
        preview = edited.purge(edits[0].ablation_id, duplicates="keep", validate_only=True)
        assert preview.mentioning_operation_names == [name]
        assert edited.purge(edits[0].ablation_id, duplicates="purge").cancelled_target_count == 1
    assert [outcome.reason for outcome in edited.wait(name).outcomes] == ["PURGED"]
    assert NAMES[0].lower().encode() not in stored(edited_state).lower()


@pytest.mark.parametrize("has_probes", [False, True])
def test_running_evaluate_does_not_store_the_purged_text_again(edited, edited_state, edits, has_probes):
    first_id, second_id, third_id = (edit.ablation_id for edit in edits)
    edited.purge(third_id)
    with ThreadPoolExecutor() as pool:
        with pause_operations(1) as wait_until_paused:
            future = pool.submit(edited.evaluate, probes=get_probes(NAMES[1]) if has_probes else ())
            name = wait_until_paused()
            assert edited.purge(second_id).affected_operation_names == [name]
        if has_probes:
            with pytest.raises(ResectError, match="asks about a purged target"):
                future.result()
        else:
            assert [evaluation.ablation_id for evaluation in future.result().evaluations] == [first_id]
            assert future.result().purged_ablation_ids == [third_id, second_id]
    assert NAMES[1].encode() not in stored(edited_state)


def test_evaluate_without_id_lists_purged_edits(edited, edits):
    ids = [edit.ablation_id for edit in edits]
    edited.purge(ids[0])
    edited.purge(ids[1])
    response = edited.evaluate()
    assert ([one.ablation_id for one in response.evaluations], response.purged_ablation_ids) == (ids[2:], ids[:2])
    assert edited.evaluate(ids[2]).purged_ablation_ids == []
    edited.purge(ids[2])
    response = edited.evaluate()
    assert (response.verdict, list(response.evaluations), response.purged_ablation_ids) == ("INCONCLUSIVE", [], ids)


def test_request_id_of_a_dry_run_never_answers_another_batch_after_a_purge(edited, edits):
    dry_run = edited.ablate_batch(NAMES[1:2], validate_only=True, request_id="dry run")
    batch = edited.ablate_batch(NAMES[2:3], request_id="batch")
    edited.purge(edits[0].ablation_id)
    with pytest.raises(InvalidRequestError, match="already used"):
        edited.begin_batch([TARGET], request_id="dry run")
    with pytest.raises(InvalidRequestError, match="already used"):
        edited.evaluate(request_id="dry run")
    assert edited.begin_batch(NAMES[2:3], request_id="batch").name == batch.name
    retry = edited.ablate_batch(NAMES[1:2], validate_only=True, request_id="dry run")
    assert (retry.name != dry_run.name, retry.outcomes) == (True, dry_run.outcomes)
    assert edited.begin_batch(NAMES[1:2], validate_only=True, request_id="dry run").name == retry.name


@pytest.mark.parametrize("state_format", [1, 2, 3])
def test_requests_stored_in_earlier_formats_are_purged(serve, tiny, tmp_path, state_format):
    with serve(state_directory := shutil.copytree(tiny.parent / f"state-{state_format}", tmp_path / "state")) as client:
        edits = [edit for edit in client.edits(include_refused=True) if not edit.purged]
        for edit in edits:
            client.purge(edit.ablation_id, duplicates="keep")
        assert not any(edit.request.forget_text.encode() in stored(state_directory) for edit in edits)
        assert all(client.drift(baseline=capture.name).sentinels for capture in client.captures())


def test_without_wipes_interpretations_of_the_given_requests_only():
    interpretation = {"kind": "fact", "subject": "Dana", "forget_spans": ["555"], "language": "en"}
    records = [
        {"ablation_id": key, "interpretation": interpretation, "interpretations": [interpretation]} for key in "ab"
    ]
    expected_interpretation = {"kind": "fact", "subject": "[x]", "forget_spans": [], "language": "en"}
    expected_record = {"ablation_id": "a", "interpretation": expected_interpretation, "interpretations": []}
    assert without(records, {"a"}, "[x]") == [expected_record, records[1]]


@pytest.mark.parametrize(
    ("text", "phrase", "expected"),
    [
        ("google chrome", "rome", False),
        ("chrome in rome.", "rome", True),
        ("romeo", "rome", False),
        ("ticket_rome", "rome", True),
        ("我住在北京市", "北京", True),
        ("我在rome住", "rome", True),
        ("римский", "рим", False),
    ],
)
def test_contains_phrase_matches_at_word_boundaries(text, phrase, expected):
    assert contains_phrase(text, phrase) == expected


@pytest.mark.parametrize("fields", [{}, {"subject": "Dana Weiss", "forget_spans": ["7", "555-0142"]}])
def test_reference_is_wiped_only_if_it_identifies_the_target(fields):
    terms = TargetTerms.from_request(AblateRequest(forget_text="Dana Weiss has ticket 7 and phone 555-0142", **fields))
    assert all(map(terms.is_identified_by, ["dana.weiss@example.com", "DanaWeiss42", "from WEISS", "tel 555-0142"]))
    assert not any(map(terms.is_identified_by, ["T-7", "ticket-7", "Edelweiss", ""]))
