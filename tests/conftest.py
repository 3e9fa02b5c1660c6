import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import structlog
import torch
import transformers
from hypothesis import settings

from resect import Client
from resect_server.daemon import serving
from resect_server.engine.resident import Settings
from tests import world
from tests.processes import chroma_server, resectd

# Tiny models gain nothing from more threads, and each core has a test process of its own.
torch.set_num_threads(1)
settings.register_profile("resect", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("resect")
transformers.logging.disable_progress_bar()
structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
for variable in [name for name in os.environ if name.startswith("RESECT_")]:
    del os.environ[variable]


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="where the models run: as the daemon's --device")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def tiny():
    return Path(__file__).parent / "data" / "tiny"


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("calibration")


@pytest.fixture(scope="session")
def serve(tiny, cache_dir, device):
    """Runs a daemon in this process, on a real socket, and gives a client of it."""

    @contextmanager
    def serve(state_dir, model=tiny, **options):
        config = Settings(str(model), state_dir, options.pop("cache_dir", cache_dir), **{"device": device} | options)
        with serving(config, "127.0.0.1:0") as address, Client(address, timeout=120) as client:
            yield client

    return serve


@pytest.fixture
def client(serve, tmp_path):
    """A daemon with no edits."""
    with serve(tmp_path / "state") as client:
        yield client


@pytest.fixture(scope="session")
def untouched(serve, tmp_path_factory):
    """A daemon for tests that commit nothing."""
    with serve(tmp_path_factory.mktemp("untouched")) as client:
        yield client


@pytest.fixture(scope="session")
def _three_edits(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three-edits")
    with serve(folder) as client:
        return folder, [client.ablate(name, reference=f"ticket-{i}") for i, name in enumerate(world.NAMES[:3])]


@pytest.fixture
def edits(_three_edits):
    """The answers to three Ablates, of the world's first three names."""
    return _three_edits[1]


@pytest.fixture
def edited_state(_three_edits, tmp_path):
    """A private copy of the state folder that those edits left."""
    return shutil.copytree(_three_edits[0], tmp_path / "edited")


@pytest.fixture
def edited(serve, edited_state):
    with serve(edited_state) as client:
        yield client


@pytest.fixture(scope="session")
def real_cache_dir(request):
    return request.config.cache.mkdir("calibration")


@pytest.fixture(scope="session")
def real(real_cache_dir, device):
    """Runs a daemon in a process of its own, on the default model unless `flags` name another."""

    @contextmanager
    def real(directory, *flags):
        flags = ["--state-dir", directory / "state", "--cache-dir", real_cache_dir, "--device", device, *flags]
        with resectd(directory / "log", *flags, threads=None) as (_, address), Client(address) as client:
            client.wait_until_ready(1800)
            yield client

    return real


@pytest.fixture(scope="session")
def chroma_url(tmp_path_factory):
    with chroma_server(tmp_path_factory.mktemp("chroma")) as url:
        yield url
