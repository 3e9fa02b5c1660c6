"""Real daemons that start in well under a second: each is forked from a process that has imported torch already."""

import ctypes
import json
import multiprocessing
import os
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import torch

from resect import Client, policy
from resect_server import main
from resect_server.engine.resident import Resident
from tests.rehearsed import rehearse

TINY = Path(__file__).parent / "data" / "tiny"
PR_SET_PTRACER, ANYONE = 0x59616D61, ctypes.c_ulong(-1)

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pytest", "resect_server.daemon", "transformers.models.llama.modeling_llama", "accelerate", "chromadb"]
)


def _resectd(flags, folder, fits):
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_APPEND), 2)
    torch.set_num_threads(1)
    rehearse(fits)
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(PR_SET_PTRACER, ANYONE, 0, 0, 0)  # So that strace, which is not this process's parent, may attach.
    load = Resident.__init__

    def noting_the_thread(*arguments):
        (folder / "thread").write_text(str(threading.get_native_id()))
        load(*arguments)

    Resident.__init__ = noting_the_thread
    main.app(flags)


class Daemon(AbstractContextManager):
    """Serves the tiny model with `folder`/state. `cache` keeps its calibration and its fits."""

    def __init__(self, folder, cache, *flags):
        self.folder, self.state, self._cache = folder, folder / "state", cache
        self._flags = ["--model", TINY, "--state-dir", self.state, "--cache-dir", cache, "--device", "cpu", *flags]
        self.process = self.client = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def launch(self):
        self.kill()
        (self.folder / "log").write_text("")
        flags = [*map(str, self._flags), "--listen", "127.0.0.1:0"]
        self.process = FORKS.Process(target=_resectd, args=(flags, self.folder, self._cache), daemon=True)
        self.process.start()

    def start(self):
        """Kills the process before it, if there is one."""
        self.launch()
        while not (lines := self.logged("serving")):
            assert self.process.is_alive(), (self.folder / "log").read_text()
            time.sleep(0.02)
        # With no retries, since a daemon that was killed does not return to its port.
        with patch.dict(policy.RETRIES, retryableStatusCodes=["RESOURCE_EXHAUSTED"]):
            self.client = Client(lines[0]["address"], timeout=120)
        self.client.address = lines[0]["address"]
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.join()
        if self.client:
            self.client.close()

    def logged(self, event):
        lines = (self.folder / "log").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"event": "{event}"' in line]

    @property
    def model_thread(self):
        """The one that commits."""
        return int((self.folder / "thread").read_text())
