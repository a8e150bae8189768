# Each target sets up its own virtual environment, so Python 3.11 and make are all it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs

demo: $(VENV)/demo.stamp
	PATH="$(abspath $(BIN)):$$PATH" sh examples/demo.sh

# The tests start Python hundreds of times, and some set-ups never save bytecode by themselves.
test: $(VENV)/dev.stamp
	$(BIN)/python -m compileall -q replay tools
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -n auto $(ARGS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(VENV)/demo.stamp
	$(BIN)/python tools/command_reference.py > docs/commands.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/demo.stamp
