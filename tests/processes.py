"""Real servers in processes of their own, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, threads=1, **options):
    options["env"] = options.get("env", os.environ) | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def chroma_server(folder, port=None):
    with chroma_process(folder, port) as (_, url):
        yield url


@contextmanager
def chroma_process(folder, port=None):
    port = port or free_port()
    command = [BIN / "chroma", "run", "--path", folder, "--host", "127.0.0.1", "--port", port]
    with running(command, stdout=subprocess.DEVNULL) as process:
        for _ in range(300):
            with socket.socket() as attempt:
                if attempt.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield process, f"http://127.0.0.1:{port}"


@contextmanager
def resectd(log, *flags, program=BIN / "resectd", **options):
    """Gives the process and its address as soon as it listens. Its log goes to the file `log`."""
    with (
        log.open("w") as sink,
        running([program, "--listen", "127.0.0.1:0", *flags], stderr=sink, **options) as process,
    ):
        while not (lines := [line for line in log.read_text().splitlines() if '"listening"' in line]):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield process, json.loads(lines[0])["address"]


@contextmanager
def frozen(process):
    """A server that takes connections and answers none."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def eventually(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def health(address):
    with grpc.insecure_channel(address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)
