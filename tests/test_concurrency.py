"""Readers, watchers and callers that leave, while an edit is being fitted."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from resect import AsyncClient, NotFoundError, OverlapError
from resect_server.engine.worker import QUEUE_LIMIT, Caller, Worker
from resect_server.errors import Busy, Unavailable
from tests import world
from tests.world import NAMES

PROMPT = world.probes(NAMES[0])[0][0]


def test_readers_get_answers_during_an_edit_and_see_only_committed_weights(client):
    def look():
        return client.probe(PROMPT, max_new_tokens=1)

    before, seen = look(), []
    with ThreadPoolExecutor() as pool:
        editing = pool.submit(client.ablate, NAMES[0])
        while not editing.done():
            seen.append(look())
    after = look()
    assert (editing.result().revision, after.revision) == (1, 1)
    assert after.next_tokens != before.next_tokens
    assert seen.count(before) > 10
    assert all(answer in (before, after) for answer in seen)


def test_a_caller_that_leaves_changes_nothing_and_may_try_again(client):
    def leave(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.ablate(NAMES[0], request_id="again", on_progress=leave)
    assert client.locate(NAMES[0]).revision == 0
    assert client.ablate(NAMES[0], request_id="again").revision == 1


def test_one_request_sent_twice_at_once_commits_once(client):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: client.ablate(NAMES[0], request_id="twice"), range(2))
    assert first == second
    assert client.status().revision == 1


def test_watch_gives_every_revision_and_only_the_progress_asked_for(edited, edits):
    events = edited.watch("mine")
    assert next(events).revision == 3
    edited.rollback(edits[2].ablation_id, request_id="theirs")
    edited.rollback(edits[1].ablation_id, request_id="mine")
    seen = [next(events) for _ in range(3)]
    assert [(event.revision, event.progress.request_id) for event in seen] == [(4, ""), (4, "mine"), (5, "")]


def test_the_async_client_does_the_whole_job(client, tmp_path):
    async def job():
        async with AsyncClient(client.address) as model:
            await model.wait_until_ready(10)
            stages, events = [], model.watch("none")
            assert (await anext(events)).revision == 0
            edit = await model.ablate(NAMES[0], on_progress=lambda progress: stages.append(progress.stage))
            assert (await anext(events)).revision == 1
            await events.aclose()
            assert "attempt 1: fitting" in stages
            assert await model.probe(PROMPT) == client.probe(PROMPT)
            assert [entry async for entry in model.edits()] == [await model.get_edit(edit.ablation_id)]
            assert (await model.locate(NAMES[0])).overlaps[0].ablation_id == edit.ablation_id
            assert (await model.export(tmp_path / "out")).weights_digest == edit.weights_digest
            with pytest.raises(OverlapError) as overlap:
                await model.ablate(NAMES[0])
            assert overlap.value.past_concept == NAMES[0]
            with pytest.raises(NotFoundError):
                await model.rollback("nope")
            assert (await model.rollback(edit.ablation_id)).weights_digest == (await model.status()).base_digest

    asyncio.run(job())


def test_a_full_queue_refuses_at_once_and_stopping_ends_every_job():
    worker, started, release = Worker(), threading.Event(), threading.Event()

    def block(job):
        started.set()
        release.wait()
        while True:
            job.pause()

    with ThreadPoolExecutor(QUEUE_LIMIT + 2) as pool:
        jobs = [pool.submit(worker.run, block, Caller())]
        started.wait()
        jobs += [pool.submit(worker.run, block, Caller()) for _ in range(QUEUE_LIMIT + 1)]
        refused = threading.Event()
        for job in jobs:
            job.add_done_callback(lambda _: refused.set())
        refused.wait(30)
        release.set()
        worker.stop()
    outcomes = [type(job.exception()) for job in jobs]
    assert (outcomes.count(Busy), outcomes.count(Unavailable)) == (1, QUEUE_LIMIT + 1)
