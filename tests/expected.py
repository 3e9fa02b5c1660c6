"""A simple model of the daemon, which says what each call must answer and what must be served after it."""

import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from resect import RefusalError, ResectError
from tests import world
from tests.rehearsed import ONLY_OVERLAP

NAMES = world.NAMES[:3]


def voice(client):
    """Tells any two sets of these edits apart, by what the served weights do."""
    return [client.probe(world.probes(name)[0][0], max_new_tokens=0).next_tokens[0] for name in NAMES]


def indexed(client):
    """The edits that the overlap check finds."""
    found = set()
    for name in NAMES:
        with pytest.raises(ResectError, match="overlap") as ended:
            client.ablate(name, validate_only=True, reference=ONLY_OVERLAP)
        assert ended.value.reason in ("OVERLAP", "INVALID_REQUEST")
        found |= {overlap.ablation_id for overlap in ended.value.detail.overlaps}
    return found


@contextmanager
def refused(reason):
    with pytest.raises(RefusalError) as refusal:
        yield
    assert refusal.value.reason == reason


@dataclass
class Expected:
    """Each call takes a request id, and changes the model only once it is answered. So one that fails can be resent."""

    revisions: list = field(default_factory=lambda: [()])
    names: dict = field(default_factory=dict)
    purged: set = field(default_factory=set)
    answered: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)

    @property
    def active(self):
        return self.revisions[-1]

    def ablate(self, client, request_id, name):
        if name in map(self.names.get, self.active):
            with refused("OVERLAP"):
                client.ablate(name, request_id=request_id)
            return
        answer = self._commit(client, lambda client: client.ablate(name, request_id=request_id))
        self.names[answer.ablation_id] = name
        self.revisions.append((*self.active, answer.ablation_id))

    def rollback(self, client, request_id, key):
        if key not in self.active:
            with refused("ALREADY_ROLLED_BACK"):
                client.rollback(key, request_id=request_id)
            return
        self._commit(client, lambda client: client.rollback(key, request_id=request_id))
        self.revisions.append(tuple(other for other in self.active if other != key))

    def go_back(self, client, request_id, number):
        if self.purged & set(self.revisions[number]):
            with refused("PURGED"):
                client.rollback(to_revision=number, request_id=request_id)
            return
        self._commit(client, lambda client: client.rollback(to_revision=number, request_id=request_id))
        self.revisions.append(self.revisions[number])

    def purge(self, client, _, key):
        """Only targets that are out of the weights, since a purged edit would stay in them for good."""
        if key not in self.purged and self.names[key] not in map(self.names.get, self.active):
            client.purge(key, duplicates="purge")
            self.purged |= {other for other, name in self.names.items() if name == self.names[key]}

    def retry(self, client, _, index):
        send, answer = self.answered[index]
        if getattr(answer, "ablation_id", None) not in self.purged:
            again = send(client)
            assert again == answer or self.purged, "a purge may take words out of it, and nothing else may change it"
            assert (again.revision, again.weights_digest) == (answer.revision, answer.weights_digest)

    def choose(self, rng):
        """A call at random, as a function of the client."""
        calls = [(self.ablate, NAMES), (self.ablate, NAMES), (self.rollback, self.active), (self.purge, [*self.names])]
        calls += [(self.go_back, range(len(self.revisions))[-10:]), (self.retry, range(len(self.answered)))]
        call, arguments = rng.choice([one for one in calls if one[1]])
        request_id, argument = uuid.uuid4().hex, rng.choice(arguments)
        return lambda client: call(client, request_id, argument)

    def check(self, client):
        status = client.status()
        assert (status.revision, tuple(status.active_ablation_ids)) == (len(self.revisions) - 1, self.active)
        served, edits = (status.weights_digest, voice(client)), tuple(map(self.names.get, self.active))
        assert self.weights.setdefault(edits, served) == served
        assert all(other[1] != served[1] for names, other in self.weights.items() if set(names) != set(edits))
        assert indexed(client) == set(self.active)
        assert {e.ablation_id: e.purged for e in client.edits()} == {key: key in self.purged for key in self.names}

    def _commit(self, client, send):
        answer = send(client)
        assert answer.revision == len(self.revisions)
        self.answered.append((send, answer))
        return answer
