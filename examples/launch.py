"""Runs a daemon for as long as a script needs one."""

import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from resect import Client, ResectError
from resect.cli.progress import progress_bars


@contextmanager
def daemon(*flags: str) -> Iterator[Client]:
    """On a free port, with a state folder that is thrown away. If it cannot start, the script exits with its log."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log, Client(address) as client:
        command = [str(Path(sys.executable).with_name("resectd")), "--state-dir", folder, "--listen", address, *flags]
        process = subprocess.Popen(command, stderr=log)
        try:
            if not _becomes_ready(client, process):
                log.seek(0)
                sys.exit(log.read())
            yield client
        finally:
            process.terminate()
            process.wait()


def _becomes_ready(client: Client, process: subprocess.Popen[bytes]) -> bool:
    with progress_bars(Console(stderr=True)) as draw:
        while process.poll() is None:
            with suppress(ResectError):
                client.wait_until_ready(timeout=2, on_progress=draw)
                return True
    return False
