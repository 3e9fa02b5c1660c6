"""With every queue full the daemon still answers, and the SDK sends again only what is safe."""

import threading
from contextlib import ExitStack, suppress
from itertools import count

import grpc
import pytest

from resect import Client, ResectError, policy
from resect.v1 import operations_pb2
from resect.v1 import surgery_pb2 as pb
from resect.v1.surgery_pb2_grpc import SurgeryServiceStub
from resect_server.engine import locate
from resect_server.engine.engine import Engine
from resect_server.engine.events import WATCHER_LIMIT
from resect_server.engine.worker import QUEUE_LIMIT
from resect_server.errors import Busy, OutOfMemory, StorageFailed, Unavailable
from resect_server.rpc.access import Access
from resect_server.rpc.limits import OPEN_CALLS, THREADS
from resect_server.rpc.servicer import Servicer
from tests.processes import eventually, health
from tests.world import NAMES


def test_health_and_status_answer_while_more_calls_wait_than_there_are_threads(client, monkeypatch):
    holding, release = threading.Event(), threading.Event()

    def hold(*_):
        holding.set()
        release.wait()
        raise Unavailable("released")

    monkeypatch.setattr(locate, "examine", hold)
    with grpc.insecure_channel(client.address) as channel, ExitStack() as ending:
        ending.callback(release.set)
        stub = SurgeryServiceStub(channel)
        stuck = stub.Locate.future(pb.LocateRequest(forget_text=NAMES[0]))
        assert holding.wait(60)
        poll = operations_pb2.GetOperationRequest(name=client.begin_batch(NAMES[1:2]).name, wait_seconds=30)
        for send, limit in (
            (lambda: stub.Ablate.future(pb.AblateRequest(forget_text=NAMES[0])), QUEUE_LIMIT),
            (lambda: stub.Probe.future(pb.ProbeRequest(prompt="a")), QUEUE_LIMIT),
            (lambda: stub.Watch(pb.WatchRequest()), WATCHER_LIMIT),
            (lambda: stub.GetOperation.future(poll), OPEN_CALLS["GetOperation"]),
        ):
            calls = [send() for _ in range(THREADS)]
            for call in calls:
                ending.callback(call.cancel)
            eventually(lambda calls=calls, limit=limit: sum(not call.done() for call in calls) <= limit)
            assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert (health(client.address), client.status().revision, stuck.done()) == ("SERVING", 0, False)


def failing_once(monkeypatch, method, error):
    """Gives the counter of calls that reach the engine."""
    work, tries = getattr(Engine, method), count()

    def flaky(*arguments):
        if next(tries) == 0:
            raise error
        return work(*arguments)

    monkeypatch.setattr(Engine, method, flaky)
    return tries


def test_a_busy_daemon_is_asked_again(untouched, monkeypatch):
    tries = failing_once(monkeypatch, "probe", Busy("full"))
    assert untouched.probe("The city of").completion
    assert next(tries) == 2


@pytest.mark.parametrize(
    ("method", "options", "error"),
    [
        ("probe", {"prompt": "a"}, OutOfMemory("no")),
        ("ablate", {"forget_text": "a"}, StorageFailed("no")),
        ("ablate", {"forget_text": "a"}, Unavailable("no")),
        ("drift", {"capture": "a"}, Busy("no")),
        ("purge", {"reference": "a"}, Busy("no")),
    ],
)
def test_other_errors_and_other_calls_are_not_sent_again(untouched, monkeypatch, method, options, error):
    tries = failing_once(monkeypatch, method, error)
    with pytest.raises(ResectError) as raised:
        getattr(untouched, method)(**options)
    assert (raised.value.reason, next(tries)) == (error.reason, 1)


def test_an_edit_whose_answer_is_lost_is_sent_again_and_commits_once(serve, tmp_path, monkeypatch):
    answer, answers = Servicer.Ablate, []

    def lost_at_first(servicer, request, context):
        answers.append(answer(servicer, request, context))
        if len(answers) == 1:
            context.abort(grpc.StatusCode.UNAVAILABLE, "as a proxy says when it loses the connection")
        return answers[-1]

    monkeypatch.setattr(Servicer, "Ablate", lost_at_first)
    with serve(tmp_path) as client:
        assert [client.ablate(NAMES[0])] * 2 == answers
        assert client.status().revision == 1


@pytest.mark.parametrize(("timeout", "expected"), [(None, [60, 3600]), (90_000, [90_000] * 2)])
def test_calls_have_a_default_deadline_or_the_callers_own(untouched, monkeypatch, timeout, expected):
    admit, left = Access.admit, []
    monkeypatch.setattr(Access, "admit", lambda *a: left.append(a[2].time_remaining()) or admit(*a))
    with Client(untouched.address, timeout=timeout) as client, suppress(ResectError):
        client.status()
        client.ablate("")
    assert left == pytest.approx(expected, rel=0.3)


def test_the_policy_names_only_calls_that_exist():
    assert {*policy.REPEATABLE, *policy.DEADLINES, *OPEN_CALLS} <= set(policy.SERVICE.methods_by_name)
