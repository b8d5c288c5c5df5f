PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK := requirements-dev.txt
OLDEST_LOCK := requirements-oldest.txt
COMPILE = $(BIN)/uv pip compile --quiet --python-version 3.11 --no-annotate --custom-compile-command 'make lock'

# `make demo volume.zarr` is short for `make demo DATA=volume.zarr`.
ifeq ($(firstword $(MAKECMDGOALS)),demo)
ARGUMENTS := $(filter-out demo test test-oldest lint lock,$(MAKECMDGOALS))
DATA ?= $(ARGUMENTS)
ifneq ($(ARGUMENTS),)
.PHONY: $(ARGUMENTS)
$(ARGUMENTS):
	@:
endif
endif
export DATA

.PHONY: demo test test-oldest lint lock

demo: $(VENV)/.core
	@$(BIN)/blazarr demo $${DATA:+"$$DATA"}

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4

# Under Python 3.11. The other folders compare blazarr with its peers as they behave today.
test-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/python -m pytest -n auto --maxprocesses 4 $(addprefix tests/,damage engine integrations storage)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(VENV)/.core
	$(BIN)/python -m pip install --quiet uv
	$(COMPILE) --universal --all-extras --group dev -o $(LOCK) pyproject.toml
	$(COMPILE) --resolution lowest-direct --group oldest -o $(OLDEST_LOCK) pyproject.toml \
		$(addprefix --extra ,cloud dask fsspec icechunk ml-dtypes xarray zarr)

$(VENV)/.core: pyproject.toml $(LOCK)
	@$(PYTHON) -c 'import sys; sys.exit("blazarr needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --no-deps --requirement $(LOCK)
	@touch $@

$(VENV)-oldest/.installed: pyproject.toml $(OLDEST_LOCK)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --requirement $(OLDEST_LOCK) --editable .
	@touch $@
