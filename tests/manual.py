"""Runs what a page of the manual says."""

import os
import re
import subprocess
from pathlib import Path

from tests import world
from tests.processes import BIN
from tests.world import NAMES

ROOT = Path(__file__).parents[1]
FACT = " ".join(world.probes(NAMES[1])[0])
TINY_WORLD = {"Harry Potter": NAMES[0], "The capital of Italy is Rome": FACT}


def page(name, address, replaced=None):
    text = (ROOT / name).read_text(encoding="utf-8")
    for theirs, ours in (TINY_WORLD | {"127.0.0.1:50051": address} | (replaced or {})).items():
        text = re.sub(rf"(?<!\w){re.escape(theirs)}(?!\w)", ours, text)
    return text


def run(name, client, replaced=None, program="resect", only=slice(None)):
    """What each of a page's commands prints in a shell. Each must succeed."""
    commands = re.findall(rf"(?m)^ *({program} .*)", page(name, client.address, replaced))[only]
    assert commands
    environment = os.environ | {"RESECT_ADDRESS": client.address, "PATH": f"{BIN}:{os.environ['PATH']}"}
    return [subprocess.check_output(["bash", "-c", command], text=True, env=environment) for command in commands]


def snippet(name, address, replaced=None, **names):
    """The names that a page's Python leaves."""
    [code] = re.findall(r"```python\n(.*?)```", page(name, address, replaced), re.DOTALL)
    exec(code, names)
    return names
