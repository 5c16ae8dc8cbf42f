PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo lora test lint bench conformance fuzz chains soak test-models test-matrix test-install test-targets gpu-check

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/installed-models: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,models]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python examples/train_gpt.py $(ARGS)

lora: $(VENV)/installed-models
	$(BIN)/python examples/finetune_lora.py $(ARGS)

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

# torchvision loads only beside the very build of PyTorch that it was made for, which takes 5 GB.
VISION_VENV := .venv-vision

$(VISION_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VISION_VENV)
	$(VISION_VENV)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm==1.0.32 jax==0.10.2 pytest --editable .
	touch $@

test-models: $(VENV)/installed-models $(VISION_VENV)/installed
	$(BIN)/pytest -q tests/models/test_*.py $(ARGS)
	$(VISION_VENV)/bin/pytest -q tests/models/vision/test_*.py $(ARGS)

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

# XLA's GPU compiler takes 5 GB, so it has an environment of its own.
TARGETS_VENV := .venv-targets

$(TARGETS_VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(TARGETS_VENV)
	$(TARGETS_VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev,cuda]'
	touch $@

test-targets: $(TARGETS_VENV)/installed
	JAX_PLATFORMS=cpu $(TARGETS_VENV)/bin/pytest -q -n auto --slow tests/targets
	JAX_PLATFORMS=cpu $(TARGETS_VENV)/bin/python -m tests.targets $(ARGS)

# Installs nothing: it is for a machine that has its own PyTorch and JAX, and may be offline.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m tests.gpu_check $(ARGS)
