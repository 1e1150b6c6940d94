# Each target first sets up a virtual environment with all that it needs.
PYTHON ?= python3
BIN := .venv/bin
# As pip does for an ordinary installation. Python may be set not to keep bytecode by itself.
BYTECODE := $(BIN)/python -m compileall -q src

.PHONY: demo extras test lint bench bench-quick bench-docs

demo: .venv/runtime
	$(BYTECODE)
	$(BIN)/rivloom demo

# Without the frameworks, their tests skip. PyTorch comes first and by version, so that pip takes a
# CPU build where an index has one (see PIP_EXTRA_INDEX_URL), and not the newest CUDA build.
extras: .venv/development
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[chip,cluster,generate,hf,tensorflow,torch,tune]"

test: .venv/development
	$(BYTECODE)
	$(BIN)/pytest --numprocesses auto --dist worksteal

lint: .venv/development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/benchmark.md lists the options, as in: make bench BENCH="--tiny FOLDER"
RUN_BENCH = PYTHONPATH=benchmarks $(BIN)/python -m bench

bench: .venv/benchmark
	$(RUN_BENCH) $(BENCH)

bench-quick: .venv/benchmark
	$(RUN_BENCH) --quick $(BENCH)

# Measures only Rivloom, and takes the peers' figures from the records.
bench-docs: .venv/benchmark
	$(RUN_BENCH) --peers --reuse docs/benchmark.json --docs $(BENCH)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/benchmark: .venv/runtime
	$(BIN)/python -m pip install --quiet --editable ".[tflite]" "matplotlib>=3.8"
	touch $@

.venv/development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/runtime
