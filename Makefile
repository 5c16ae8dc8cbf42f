PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench conformance fuzz chains soak test-models test-matrix test-install

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/installed-models: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,models]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python examples/train_gpt.py $(ARGS)

test: $(VENV)/installed
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-models
	$(BIN)/python -m benchmarks $(ARGS)

conformance: $(VENV)/installed
	$(BIN)/python -m tests.conformance $(ARGS)

test-models: $(VENV)/installed-models
	$(BIN)/pytest -q tests/models/test_*.py $(ARGS)

fuzz: $(VENV)/installed
	$(BIN)/python -m tests.fuzz $(ARGS)

chains: $(VENV)/installed
	$(BIN)/python -m tests.chains $(ARGS)

soak: $(VENV)/installed
	$(BIN)/python -m tests.soak $(ARGS)

test-matrix: $(VENV)/installed
	$(MAKE) test ARGS="--slow $(ARGS)"
	.ci/matrix $(ARGS)

test-install:
	.ci/install $(ARGS)
