"""The built package, in a fresh environment and outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from resect import Client
from tests.checks import differing, recall
from tests.consoles import console, post, send
from tests.processes import resectd
from tests.world import NAMES

ROOT = Path(__file__).parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
PIP = [sys.executable, "-m", "pip"]

pytestmark = pytest.mark.install


def run_command(directory, *command, check=True):
    result = subprocess.run(list(map(str, command)), cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stderr
    return result


def create_environment(directory, python):
    """Returns the new environment's bin directory."""
    run_command(directory, python, "-m", "venv", "--without-pip", "venv")
    return directory / "venv/bin"


def install_package(bin_directory, *arguments):
    options = ["--no-compile", "--constraint", CONSTRAINTS, "--build-constraint", CONSTRAINTS]
    run_command(bin_directory, *PIP, "--python", bin_directory / "python", "install", *options, *arguments)


def check_main_job(bin_directory, client, model_directory, output_directory):
    """Ablates, exports, verifies a report and rolls back, with the installed CLI."""
    output_directory.mkdir()

    def run_cli(*arguments):
        command = [bin_directory / "resect", "--json", "--address", client.address, *arguments]
        return json.loads(run_command(output_directory, *command).stdout)

    edit = run_cli("ablate", NAMES[0])
    assert recall(client, NAMES[0]) <= 0.2
    assert differing(model_directory, Path(run_cli("export", "export")["folder"]))
    run_cli("key", "-o", "key.pem")
    run_cli("report", edit["ablation_id"], "-o", "report.html")
    assert run_cli("verify", "report.html", "--key", "key.pem", "--checkpoint", "export")["kind"] == "report"
    assert run_cli("rollback", edit["ablation_id"])["weights_digest"] == run_cli("status")["base_digest"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(directory, *PIP, "wheel", "--no-deps", "--build-constraint", CONSTRAINTS, ROOT)
    [path] = directory.glob("resect-*.whl")
    return path


@pytest.mark.parametrize("version", ["3.14", "3.15"])
def test_sdk_runs_main_job_and_console_without_torch(version, wheel, client, tiny, tmp_path):
    python = sys.executable if sys.version.startswith(version) else f"python{version}"
    if not shutil.which(python) and not os.environ.get("CI"):
        pytest.skip(f"{python} is not on PATH")
    bin_directory = create_environment(tmp_path, python)
    install_package(bin_directory, wheel)

    run = partial(run_command, tmp_path, check=False)
    assert run(bin_directory / "python", "--version").stdout.startswith(f"Python {version}.")
    assert "No module named 'torch'" in run(bin_directory / "python", "-c", "import torch").stderr
    assert "[server] extra" in run(bin_directory / "resectd").stderr
    check_main_job(bin_directory, client, tiny, tmp_path / "output")
    with console(client.address, bin_directory / "resect") as (_, link):
        assert post(link, "/get-status")[1]["revision"] == client.status().revision
        for path in ("/", "/main.js", "/plotly.min.js"):
            assert send(link, path, method="GET").getresponse().status == 200


def test_server_runs_main_job_from_wheel_and_from_git_url(wheel, tiny, cache_dir, tmp_path):
    """Both share one environment, since its libraries take 6 GB."""
    bin_directory = create_environment(tmp_path, sys.executable)
    sources = {
        "wheel": [f"{wheel}[server]"],
        "git": ["--force-reinstall", "--no-deps", f"resect[server] @ git+file://localhost{ROOT}"],
    }
    for label, arguments in sources.items():
        install_package(bin_directory, *arguments)
        flags = ["--model", tiny, "--state-dir", tmp_path / f"state-{label}", "--cache-dir", cache_dir]
        daemon = resectd(tmp_path / "log", *flags, program=bin_directory / "resectd", cwd=tmp_path)
        with daemon as (_, address), Client(address) as client:
            client.wait_until_ready(300)
            check_main_job(bin_directory, client, tiny, tmp_path / label)
