PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.* csrc/cpu/* csrc/lookup/*)

# Without cached bytecode, each of a server's processes would compile SGLang and torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve test lint

install: .venv/.installed

serve: install
	$(BIN)/spectre serve $(ARGS)

# Servers fill the cores by themselves, so only the other tests run side by side.
test: lint
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest -m "not server" --numprocesses 2 --dist loadfile
	$(BIN)/python -m pytest -m server
endif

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
	$(BIN)/uv pip install --python $(BIN)/python --reinstall-package sglang-spectre --editable '.[dev]'
	touch $@
