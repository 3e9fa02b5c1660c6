PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
UPGRADE ?= --upgrade
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version $(PYTHON_VERSION) --custom-compile-command 'make lock' $(UPGRADE)
STUBS ?= clients/python
GPU_TESTS := ablate adapters architectures atlas batch classifier concurrency delta drift evaluate families kinds large \
	probe_batches proof purge revival rollback steering

.PHONY: install lock demo test test-hindsight soak lint proto proto-check bench bench-speed gpu bench-debias growth clean

install: .venv/installed

# Creates a virtual environment, and replaces one that was created for another Python version.
.PRECIOUS: %/python-$(PYTHON_VERSION)
%/python-$(PYTHON_VERSION):
	@$(PYTHON) --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || { \
		echo 'Python $(PYTHON_VERSION) is required: run `uv python install $(PYTHON_VERSION)` or `pyenv install $(PYTHON_VERSION)`, or set PYTHON to its path.' >&2; exit 1; }
	$(PYTHON) -m venv --clear $*
	touch $@

# pip comes first: --build-constraint is newer than the pip that some Python 3.14 releases bundle.
.venv/installed: .venv/python-$(PYTHON_VERSION) pyproject.toml constraints.txt
	$(INSTALL) pip
	$(INSTALL) --build-constraint constraints.txt --group dev --editable '.[server,hindsight,plot]'
	touch $@

$(BIN)/uv: | .venv/python-$(PYTHON_VERSION)
	$(INSTALL) uv

# Locks the latest releases that pyproject.toml allows. With `UPGRADE=`, changes only the pins that it must.
lock: | $(BIN)/uv
	$(LOCK) pyproject.toml --all-extras --group dev --group mnist --output-file constraints.txt
	$(LOCK) --group hindsight-server --output-file tests/hindsight-requirements.txt
	$(LOCK) --group soup --output-file benchmarks/soup-requirements.txt
	cd examples/node && npm $(if $(UPGRADE),update --save,install) --package-lock-only --no-audit --no-fund

demo: install
	$(BIN)/python -m examples.demo

# Tests of the real model take every core, so they come after the others.
test: install .tools/bin/grpcurl
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not real" $(TESTS)
	$(BIN)/pytest -m real $(TESTS)

# grpcurl is not on PyPI. With neither it nor micromamba at hand, its one test is skipped.
.tools/bin/grpcurl:
	command -v grpcurl || ! command -v micromamba || micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" --channel conda-forge grpcurl

soak: install
	$(BIN)/python -m tests.soak

# Hindsight's server gets an environment of its own, and a Postgres with pgvector.
.venv-hindsight/installed: .venv-hindsight/python-$(PYTHON_VERSION) tests/hindsight-requirements.txt
	.venv-hindsight/bin/pip install --quiet --requirement tests/hindsight-requirements.txt
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-hindsight/postgres" --channel conda-forge postgresql pgvector
	touch $@

test-hindsight: install .venv-hindsight/installed
	HINDSIGHT_VENV="$(CURDIR)/.venv-hindsight" $(BIN)/pytest -m hindsight

lint: install proto-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

# The stubs refuse a runtime older than their generator, so the floors of grpcio and protobuf follow grpcio-tools.
proto: install
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc --proto_path=proto \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) \
		proto/resect/v1/*.proto

proto-check: install
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) proto STUBS=build/stubs
	diff --recursive --exclude=__init__.py --exclude=__pycache__ build/stubs/resect/v1 clients/python/resect/v1

# The peer soup-cli gets an environment of its own. It declares an upper bound on Python below ours.
.venv-soup/installed: .venv-soup/python-$(PYTHON_VERSION) benchmarks/soup-requirements.txt
	.venv-soup/bin/pip install --quiet --ignore-requires-python --requirement benchmarks/soup-requirements.txt
	touch $@

bench: install .venv-soup/installed
	$(BIN)/python -m benchmarks.peers --soup .venv-soup/bin/soup

bench-speed: install .tools/bin/grpcurl
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python -m benchmarks.speed

# Needs no download: the tests' tiny models, and random weights in the shapes of large ones.
gpu: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 12 --device cuda $(GPU_TESTS:%=tests/test_%.py)
	$(BIN)/python -m benchmarks.large llama-3.2-1b phi-2 llama-3-8b --device cuda

bench-debias: install
	$(INSTALL) --no-deps --group mnist
	$(BIN)/python -m benchmarks.debias
	$(BIN)/python -m benchmarks.corner
	$(BIN)/python -m benchmarks.occupations

growth: install
	$(BIN)/python -m benchmarks.growth

clean:
	rm -rf .venv .venv-hindsight .venv-soup .tools build dist
