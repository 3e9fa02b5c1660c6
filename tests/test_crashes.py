"""An acknowledged change survives anything, and one that was not is whole or absent. `make soak` does more of this."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.faults import ACTIONS, at_each_step, calls_in, set_scene, traced
from tests.forked import Daemon
from tests.processes import eventually
from tests.soak import kill_at_random

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="strace injects the faults")


@pytest.fixture(scope="module")
def scene(tmp_path_factory, cache_dir):
    return set_scene(tmp_path_factory.mktemp("scene"), cache_dir)


@needs_strace
@pytest.mark.parametrize("fault", ["kill", "failed write"])
@pytest.mark.parametrize("action", ACTIONS)
def test_a_fault_at_each_step_leaves_the_action_whole_or_absent(scene, tmp_path, cache_dir, action, fault):
    endings = at_each_step(scene, tmp_path, cache_dir, action, fault, thinned=True)
    assert 5 <= endings["absent"] < endings.total()


@needs_strace
def test_all_is_synced_in_order_before_the_answer(scene, tmp_path, cache_dir):
    """What a power cut would test, and a kill cannot."""
    shutil.copytree(scene[0], tmp_path / "state")
    with Daemon(tmp_path, cache_dir) as daemon, traced(daemon) as trace:
        ACTIONS["ablate"](daemon.client, scene[1])
    unsynced, committed = set(), False
    for name, _, path in calls_in(trace):
        if "sync" in name:
            unsynced.discard(path)
        elif "write" in name:
            unsynced.add(path)
        else:
            # A file gets its name, or the journal goes, only once all that this vouches for is on the disk.
            assert not unsynced, (name, path)
            unsynced.add(str(Path(path).parent))
            committed |= path.endswith("-journal")
    assert (committed, unsynced) == (True, set())


@needs_strace
def test_sigterm_in_mid_commit_lets_it_finish_and_be_answered(scene, tmp_path, cache_dir):
    shutil.copytree(scene[0], tmp_path / "state")
    with Daemon(tmp_path, cache_dir) as daemon, ThreadPoolExecutor() as pool:
        with traced(daemon, "--inject=fsync,fdatasync:delay_enter=300ms"):
            editing = pool.submit(ACTIONS["ablate"], daemon.client, scene[1])
            eventually(lambda: (daemon.state / "ledger.sqlite-journal").exists() or editing.done())
            daemon.process.terminate()
            digest = editing.result().weights_digest
        daemon.process.join(60)
        assert daemon.process.exitcode == 0
        assert daemon.start().client.status().weights_digest == digest


def test_kills_at_random_moments_lose_nothing(scene, tmp_path, cache_dir):
    with Daemon(tmp_path, cache_dir) as daemon:
        assert kill_at_random(daemon, 4, seed=0)["revisions"] > 0
