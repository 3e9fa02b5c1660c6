"""The metrics and the log of a real daemon."""

import json
import subprocess
import sys
from urllib.request import urlopen

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from resect import OverlapError
from resect.v1 import surgery_pb2 as pb
from resect.v1.surgery_pb2_grpc import SurgeryServiceStub
from tests.forked import Daemon
from tests.processes import eventually
from tests.world import NAMES


def test_metrics_and_log_lines_follow_the_calls_and_hold_no_text(tmp_path, cache_dir):
    with Daemon(tmp_path, cache_dir, "--metrics", "127.0.0.1:0") as daemon:
        daemon.client.ablate(NAMES[0], request_id="first")
        with pytest.raises(OverlapError):
            daemon.client.ablate(NAMES[0])
        with grpc.insecure_channel(daemon.client.address) as channel:
            SurgeryServiceStub(channel).Probe(pb.ProbeRequest(prompt=NAMES[0]), metadata=[("x-request-id", "traced")])
        eventually(lambda: len(daemon.logged("call")) == 3)
        with urlopen(f"http://{daemon.logged('listening')[0]['metrics']}/metrics") as response:
            page = response.read().decode()
    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    found = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    expected = {
        ("resect_calls_total", "Ablate", "OK"): 1,
        ("resect_calls_total", "Ablate", "OVERLAP"): 1,
        ("resect_call_seconds_count", "Ablate"): 2,
        ("resect_calls_open", "Ablate"): 0,
        **{(f"resect_{name}",): 1 for name in ("ready", "revision", "active_edits")},
        **{(f"resect_{name}",): 0 for name in ("revived_edits", "tasks_waiting", "memory_behind")},
    }
    assert {key: found[key] for key in expected} == expected
    log = (tmp_path / "log").read_text()
    calls = {line["request_id"]: line for line in map(json.loads, log.splitlines()) if line["event"] == "call"}
    assert (calls["first"]["outcome"], calls["traced"]["method"], len(calls)) == ("OK", "Probe", 3)
    assert NAMES[0] not in page + log


def test_libraries_write_json_too_and_a_log_that_cannot_be_written_fails_nothing():
    script = (
        "import structlog, transformers, warnings; from resect_server import logs; logs.configure(); "
        "transformers.logging.get_logger('transformers.any').warning('one'); warnings.warn('two'); "
        "structlog.get_logger().info('three'); import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 2); "
        "structlog.get_logger().info('four'); print('went on')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    lines = list(map(json.loads, result.stderr.splitlines()))
    assert [line["level"] for line in lines] == ["warning", "warning", "info"]
    assert result.stdout == "went on\n"
