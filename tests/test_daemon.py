"""resectd as a process."""

import json
import os
import signal
import stat
import subprocess

import pytest

from resect import Client, OverlapError, UnavailableError
from resect_server.daemon import serving
from resect_server.engine.resident import Settings
from resect_server.errors import StartError
from tests.processes import BIN, health, resectd
from tests.world import NAMES


def test_a_daemon_calibrates_once_survives_a_kill_and_stops_cleanly_in_mid_edit(tiny, device, tmp_path):
    state, log = tmp_path / "state", tmp_path / "log"
    env = os.environ | {"RESECT_MODEL": str(tiny), "RESECT_CACHE_DIR": str(tmp_path / "cache"), "RESECT_DEVICE": device}
    with resectd(log, "--state-dir", state, env=env) as (process, address), Client(address) as client:
        assert health(address) == "NOT_SERVING"
        with pytest.raises(UnavailableError, match="not ready"):
            client.status()
        stages = []
        client.wait_until_ready(120, lambda progress: stages.append(progress.stage))
        assert "calibrating" in stages
        assert health(address) == "SERVING"
        edit = client.ablate(NAMES[0], request_id="first")
        with pytest.raises(OverlapError):
            client.ablate(NAMES[0])
    assert process.returncode == -signal.SIGKILL
    calls = [line for line in map(json.loads, log.read_text().splitlines()) if line.get("method") == "Ablate"]
    assert [call["outcome"] for call in calls] == ["OK", "OVERLAP"]
    assert calls[0]["request_id"] == "first"
    assert NAMES[0] not in log.read_text()
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [state, *state.rglob("*.s*")])

    with resectd(log, "--state-dir", state, env=env) as (process, address), Client(address) as client:
        client.wait_until_ready(120)
        assert client.status().weights_digest == edit.weights_digest
        signals = iter([process.terminate])
        with pytest.raises(UnavailableError, match="stopping"):
            client.ablate(NAMES[1], on_progress=lambda _: next(signals, lambda: None)())
        assert process.wait(30) == 0
    assert "calibrating" not in log.read_text()
    assert json.loads(log.read_text().splitlines()[-1])["event"] == "stopped"


@pytest.mark.parametrize(
    ("options", "listen", "cause"),
    [
        ({}, "50051", "takes HOST:PORT"),
        ({}, "127.0.0.1:70000", "takes HOST:PORT"),
        ({"memory": "redis"}, "127.0.0.1:0", "unknown memory 'redis'"),
        ({"device": "abacus"}, "127.0.0.1:0", "cannot use the device 'abacus'"),
    ],
)
def test_a_bad_setting_stops_the_start_with_the_cause(options, listen, cause, tiny, cache_dir, tmp_path):
    with pytest.raises(StartError, match=cause), serving(Settings(str(tiny), tmp_path, cache_dir, **options), listen):
        pass


def test_a_port_has_one_daemon(client, tiny, cache_dir, tmp_path):
    settings = Settings(str(tiny), tmp_path / "second", cache_dir)
    with pytest.raises(StartError, match="the port is taken"), serving(settings, client.address):
        pass


def test_a_failed_start_exits_non_zero_with_one_line(tmp_path):
    flags = ["--model", tmp_path, "--state-dir", tmp_path / "state", "--cache-dir", tmp_path / "cache"]
    result = subprocess.run([BIN / "resectd", "--listen", "127.0.0.1:0", *flags], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"resectd: {tmp_path} has no model.safetensors")
