"""The `resectd` command."""

import ctypes
import os
import platform
import signal
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from resect.requests import DEFAULT_ADDRESS
from resect_server.errors import ResectError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
REUSED_BYTES = 1 << 29

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _file(variable: str, description: str) -> Any:
    def reject_empty_variable(path: Path | None) -> Path | None:
        """Typer treats an empty variable as unset, which would turn the file's check off."""
        if path is None and os.environ.get(variable) == "":
            sys.exit(f"resectd: {variable} is empty: set it to a file's path, or unset it")
        return path

    return Option(envvar=variable, readable=False, callback=reject_empty_variable, help=description)


@app.command()
def resectd(
    model: Annotated[str, Option(envvar="RESECT_MODEL", help="A Hugging Face model id, or a folder.")] = DEFAULT_MODEL,
    state_dir: Annotated[
        Path | None, Option(envvar="RESECT_STATE_DIR", help="Holds the edits.", show_default="~/.local/share/resect")
    ] = None,
    listen: Annotated[
        str, Option(envvar="RESECT_LISTEN", help="HOST:PORT or unix:PATH. Port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    memory: Annotated[
        str, Option(envvar="RESECT_MEMORY", help="local, chroma, a Chroma server's URL, or hindsight+URL/BANK.")
    ] = "local",
    cache_dir: Annotated[
        Path | None, Option(envvar="RESECT_CACHE_DIR", help="Holds calibrations.", show_default="~/.cache/resect")
    ] = None,
    device: Annotated[str, Option(envvar="RESECT_DEVICE", help="auto, cpu, cuda:0, or several with commas.")] = "auto",
    damage_budget: Annotated[
        float, Option(envvar="RESECT_DAMAGE_BUDGET", help="Per cent that neutral perplexity may rise over all edits.")
    ] = 10.0,
    checkpoint_root: Annotated[
        Path | None,
        Option(
            envvar="RESECT_CHECKPOINT_ROOT", exists=True, file_okay=False, help="Callers may name checkpoints in it."
        ),
    ] = None,
    monitor_only: Annotated[
        bool, Option("--monitor-only", envvar="RESECT_MONITOR_ONLY", help="Serve Probe and Drift, with no calibration.")
    ] = False,
    factory: Annotated[
        str, Option(envvar="RESECT_FACTORY", help="MODULE:FUNCTION that builds your own image classifier.")
    ] = "",
    teacher: Annotated[
        str, Option(envvar="RESECT_TEACHER", help="A model id or folder that `distill` takes concepts from.")
    ] = "",
    tls_cert: Annotated[Path | None, _file("RESECT_TLS_CERT", "The daemon's certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, _file("RESECT_TLS_KEY", "Its private key.")] = None,
    tls_client_ca: Annotated[Path | None, _file("RESECT_TLS_CLIENT_CA", "Callers need a certificate from it.")] = None,
    tokens: Annotated[Path | None, _file("RESECT_TOKENS", "A table of name, role and token.")] = None,
    allow_user: Annotated[
        list[str] | None,
        Option(envvar="RESECT_ALLOW_USER", help="The name or uid of another local user who may call. Repeatable."),
    ] = None,
    metrics: Annotated[str, Option(envvar="RESECT_METRICS", help="HOST:PORT for Prometheus. Off by default.")] = "",
    backup_to: Annotated[
        Path | None, Option(help="Only copy the state folder to this new one. Its daemon may be running.")
    ] = None,
) -> None:
    """Keep a model resident, and serve edits to it over gRPC."""
    if not 0 <= damage_budget <= 1000:
        raise typer.BadParameter("must be from 0 to 1000", param_hint="--damage-budget")
    if not all(map(find_spec, ("torch", "transformers", "structlog", "grpc_health", "prometheus_client"))):
        sys.exit("resectd: the daemon's libraries are missing: install Resect with its [server] extra")
    # Imported only now, so that --help is quick, and works without the extra.
    import platformdirs
    import structlog

    from resect_server import logs
    from resect_server.daemon import serving
    from resect_server.engine.backup import back_up
    from resect_server.engine.resident import Settings
    from resect_server.rpc.access import Security

    logs.configure()
    os.umask(0o077)
    keep_freed_memory()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = Settings(
        model,
        state_dir or platformdirs.user_data_path("resect"),
        cache_dir or platformdirs.user_cache_path("resect"),
        memory,
        device,
        damage_budget,
        checkpoint_root,
        monitor_only,
        factory=factory,
        teacher=teacher,
    )
    try:
        if backup_to:
            print(f"{backup_to} holds revision {back_up(settings.state_dir, backup_to)}")
            return
        security = Security(tls_cert, tls_key, tls_client_ca, tokens, tuple(allow_user or ()))
        with serving(settings, listen, security, metrics):
            threading.Event().wait()
    except KeyboardInterrupt:
        if backup_to:
            sys.exit("resectd: the backup was interrupted")
        structlog.get_logger().info("stopped")
    except (ResectError, OSError) as error:
        sys.exit(f"resectd: {error}")


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor's pages back, and faulting them in again takes time."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, REUSED_BYTES)


def main() -> None:
    app()
