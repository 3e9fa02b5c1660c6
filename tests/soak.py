"""`make soak`: SIGKILL at random moments, and then each fault at every single write of each action."""

import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from resect import UnavailableError
from tests.expected import NAMES, Expected
from tests.faults import ACTIONS, FAULTS, at_each_step, set_scene
from tests.forked import Daemon
from tests.processes import chroma_server

LIFE_SECONDS = 0.6


def kill_at_random(daemon, kills, seed):
    """After each kill the daemon starts again, gets the call that had no answer, and must then match the model."""
    rng, expected, counts = random.Random(seed), Expected(), Counter()
    for name in NAMES:
        daemon.client.ablate(name, validate_only=True)
    for _ in range(kills):
        killer = threading.Timer(rng.uniform(0, LIFE_SECONDS), daemon.process.kill)
        killer.start()
        try:
            while True:
                (call := expected.choose(rng))(daemon.client)
        except UnavailableError:
            killer.join()
        if rng.random() < 0.1:
            daemon.launch()
            time.sleep(rng.uniform(0, LIFE_SECONDS))
            counts["killed again while starting"] += 1
        ahead = daemon.start().client.status().revision - (len(expected.revisions) - 1)
        assert ahead in (0, 1)
        counts["committed with no answer"] += ahead
        call(daemon.client)
        expected.check(daemon.client)
    return counts + Counter(kills=kills, revisions=len(expected.revisions) - 1, purged=len(expected.purged))


def main(
    kills: int = 200,
    seed: int = 0,
    fault: Annotated[list[str] | None, typer.Option(help=f"{', '.join(FAULTS)} or none. All by default.")] = None,
    action: Annotated[list[str] | None, typer.Option(help=f"{', '.join(ACTIONS)}. All by default.")] = None,
):
    with tempfile.TemporaryDirectory() as name:
        cache, scene, steps, soak = folders = [Path(name) / part for part in ("cache", "scene", "steps", "soak")]
        for folder in folders:
            folder.mkdir()
        if kills:
            with chroma_server(soak / "chroma") as url, Daemon(soak, cache, "--memory", url) as daemon:
                print("at random:", dict(kill_at_random(daemon, kills, seed)), flush=True)
        scene = set_scene(scene, cache)
        for kind in (kind for kind in FAULTS if kind in (fault or FAULTS)):
            for one in action or ACTIONS:
                endings = at_each_step(scene, steps, cache, one, kind, thinned=False)
                print(f"{kind} at each write of {one}:", dict(endings), flush=True)


if __name__ == "__main__":
    typer.run(main)
