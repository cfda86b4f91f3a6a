PYTHON ?= python3
BIN := .venv/bin
BIN_1_0 := .venv-1.0/bin
LEFT_OUT := tests/host/left_out_of_1_0.txt
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.* csrc/cpu/* csrc/lookup/*)

# Without cached bytecode, each of a server's processes would compile SGLang and torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-1.0 serve test test-servers test-all test-1.0 lint

install: .venv/.installed

install-1.0: .venv-1.0/.installed

serve: install
	$(BIN)/spectre serve $(ARGS)

# Servers fill the cores by themselves, so only the other tests run side by side.
test: lint
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest -m "not server and not exhaustive" --numprocesses 2 --dist loadfile
	$(BIN)/python -m pytest -m "main_job and not exhaustive"
endif

test-servers: install
	$(BIN)/python -m pytest -m "server and not main_job and not exhaustive"

test-all: test test-servers test-1.0
	$(BIN)/python -m pytest -m exhaustive

test-1.0: install-1.0
	$(BIN_1_0)/python -m pytest $(or $(ARGS),tests/host)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# uv installs SGLang's 11 GB several times faster than pip.
.venv/.installed: $(SOURCES) | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --reinstall-package sglang-spectre --editable '.[dev]' sglang==0.5.23
	touch $@

# For a CPU only. SGLang imports dill, and gets it only through datasets.
.venv-1.0/.requirements: pyproject.toml $(LEFT_OUT) | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-1.0
	$(BIN)/uv pip install --quiet --python $(BIN_1_0)/python --excludes $(LEFT_OUT) \
		--requirements pyproject.toml sglang==1.0.1 dill hypothesis mooncake-transfer-engine-non-cuda pybind11 pytest
	touch $@

# The first environment's editable install serves this one too, and saves building the extensions again.
.venv-1.0/.installed: .venv-1.0/.requirements .venv/.installed
	cp -R .venv/lib/python*/site-packages/*sglang_spectre* .venv-1.0/lib/python*/site-packages/
	touch $@
