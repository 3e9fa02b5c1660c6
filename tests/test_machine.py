"""Any order of calls, retries and restarts gives what a simple model says."""

import uuid
from contextlib import ExitStack

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.expected import NAMES, Expected
from tests.rehearsed import rehearse


def test_the_daemon_follows_the_model(serve, tmp_path, cache_dir, monkeypatch):
    rehearse(cache_dir, monkeypatch.setattr)
    with serve(tmp_path / "fitting") as client:
        for name in NAMES:
            client.ablate(name, validate_only=True)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.state, self.expected, self.running = tmp_path / uuid.uuid4().hex, Expected(), ExitStack()
            self.restart()

        def teardown(self):
            self.running.close()

        def call(self, method, argument):
            method(self.client, uuid.uuid4().hex, argument)

        @rule()
        def restart(self):
            self.running.close()
            self.client = self.running.enter_context(serve(self.state))

        @rule(name=st.sampled_from(NAMES))
        def ablate(self, name):
            self.call(self.expected.ablate, name)

        @precondition(lambda self: self.expected.names)
        @rule(data=st.data(), purging=st.booleans())
        def rollback(self, data, purging):
            keys = list(self.expected.names)
            key = keys[data.draw(st.integers(0, len(keys) - 1))]
            self.call(self.expected.rollback, key)
            if purging:
                self.call(self.expected.purge, key)

        @precondition(lambda self: self.expected.names)
        @rule(data=st.data())
        def go_back(self, data):
            self.call(self.expected.go_back, data.draw(st.integers(0, len(self.expected.revisions) - 1)))

        @precondition(lambda self: self.expected.answered)
        @rule(data=st.data())
        def retry(self, data):
            self.call(self.expected.retry, data.draw(st.integers(0, len(self.expected.answered) - 1)))

        @invariant()
        def serves_what_the_model_says(self):
            self.expected.check(self.client)

    run_state_machine_as_test(Machine, settings=settings(max_examples=6, stateful_step_count=14))
