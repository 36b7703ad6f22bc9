# Each target creates .venv and installs what it needs. Pass options as in: make bench ARGS="--group all"
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda)
# The release that the tests are run with. The extras themselves accept others.
TORCH := torch==2.13.0
# pip would take minutes to compile every module, so it compiles none, and Python caches those it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench test stress lint package clean

bench: $(VENV)/bench.installed
	$(BIN)/anygemm bench $(ARGS)

test: $(VENV)/test.installed
	$(BIN)/pytest -q -n auto --maxprocesses 16 $(ARGS)

stress: $(VENV)/test.installed
	PYTHONPATH=tests $(BIN)/python -m stress $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

package:
	$(PYTHON) tools/check_package.py $(ARGS)

clean:
	rm -rf $(VENV) .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile \
		--editable ".[$*$(CUDA)]" $(if $(filter lint,$*),,$(TORCH))
	touch $@
