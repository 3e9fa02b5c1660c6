"""The Python version and the lock files agree with every file that depends on them."""

import re
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from resect.v1 import surgery_pb2, surgery_pb2_grpc

ROOT = Path(__file__).parents[1]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT, GROUPS = PYPROJECT["project"], PYPROJECT["dependency-groups"]
LOCKED_REQUIREMENTS = {
    "constraints.txt": [
        *PYPROJECT["build-system"]["requires"],
        *PROJECT["dependencies"],
        *(requirement for extra in PROJECT["optional-dependencies"].values() for requirement in extra),
        *GROUPS["dev"],
        *GROUPS["mnist"],
    ],
    "tests/hindsight-requirements.txt": GROUPS["hindsight-server"],
    "benchmarks/soup-requirements.txt": GROUPS["soup"],
}


def read_pins(lock_file):
    return dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / lock_file).read_text()))


def test_package_and_image_follow_python_version_file():
    assert PROJECT["requires-python"] == f">={PYTHON_VERSION}"
    assert f"ARG PYTHON_VERSION={PYTHON_VERSION}\n" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("python", ["missing-python", "true"], ids=["missing", "other_version"])
def test_make_names_required_python_and_keeps_existing_environment(python, tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        (ROOT / name).copy_into(tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/pyvenv.cfg").touch()
    result = subprocess.run(["make", "install", f"PYTHON={python}"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert f"Python {PYTHON_VERSION} is required: run `uv python install {PYTHON_VERSION}`" in result.stderr
    assert [path.name for path in (tmp_path / ".venv").iterdir()] == ["pyvenv.cfg"]


@pytest.mark.parametrize("lock_file", LOCKED_REQUIREMENTS)
def test_lock_file_satisfies_pyproject(lock_file):
    pins = read_pins(lock_file)
    for requirement in map(Requirement, LOCKED_REQUIREMENTS[lock_file]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, "run: make lock UPGRADE="


def test_installed_packages_match_pins_and_have_pinned_dependencies():
    pins = read_pins("constraints.txt")
    installed = {canonicalize_name(package.name): package for package in metadata.distributions()}
    assert {"grpcio", "torch", "pytest"} <= pins.keys() & installed.keys()
    for name in pins.keys() & installed.keys():
        assert installed[name].version in Requirement(f"{name}=={pins[name]}").specifier, name
        for dependency in map(Requirement, installed[name].requires or ()):
            if not dependency.marker or dependency.marker.evaluate():
                assert canonicalize_name(dependency.name) in pins, name


@pytest.mark.parametrize("lock_file", [*LOCKED_REQUIREMENTS, "examples/node/package-lock.json"])
def test_lock_file_names_no_registry(lock_file):
    assert not re.search(r'(?m)^[^"\n]*://|"resolved"', (ROOT / lock_file).read_text())


def test_floors_satisfy_generated_stubs():
    [protobuf_version] = re.findall(r"Protobuf Python Version: (\S+)", Path(surgery_pb2.__file__).read_text())
    floors = {name: version for name, _, version in (line.partition(">=") for line in PROJECT["dependencies"])}
    assert floors["protobuf"] in Requirement(f"protobuf>={protobuf_version}").specifier
    assert floors["grpcio"] in Requirement(f"grpcio>={surgery_pb2_grpc.GRPC_GENERATED_VERSION}").specifier
