# Each target first sets up a virtual environment with all that it needs.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo extras test lint

demo: .venv/runtime
	$(BIN)/rivloom demo

# Without the frameworks, their tests skip. PyTorch comes first and by version, so that pip takes a
# CPU build where an index has one (see PIP_EXTRA_INDEX_URL), and not the newest CUDA build.
extras: .venv/development
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[hf,tensorflow,torch]"

test: .venv/development
	$(BIN)/pytest --numprocesses auto

lint: .venv/development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/runtime
