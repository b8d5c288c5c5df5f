PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK := requirements-dev.txt

# `make demo volume.zarr` is short for `make demo DATA=volume.zarr`.
ifeq ($(firstword $(MAKECMDGOALS)),demo)
ARGUMENTS := $(filter-out demo test lint lock,$(MAKECMDGOALS))
DATA ?= $(ARGUMENTS)
ifneq ($(ARGUMENTS),)
.PHONY: $(ARGUMENTS)
$(ARGUMENTS):
	@:
endif
endif
export DATA

.PHONY: demo test lint lock

demo: $(VENV)/.core
	@$(BIN)/blazarr demo $${DATA:+"$$DATA"}

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(VENV)/.core
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-annotate --custom-compile-command 'make lock' -o $(LOCK) pyproject.toml

$(VENV)/.core: pyproject.toml $(LOCK)
	@$(PYTHON) -c 'import sys; sys.exit("blazarr needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --no-deps --requirement $(LOCK)
	@touch $@
