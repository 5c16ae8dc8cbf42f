PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: native demo lora test lint lint-python lint-native bench conformance fuzz fuzz-asan chains soak test-models test-matrix test-install test-targets gpu-check

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/installed-models: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,models]'
	touch $@

# It returns at once if the front is built. Without a compiler the examples run all the same.
native: $(VENV)/installed
	$(BIN)/python -m torch_weft --build

demo: $(VENV)/installed
	-$(BIN)/python -m torch_weft --build
	$(BIN)/python examples/train_gpt.py $(ARGS)

lora: $(VENV)/installed-models
	-$(BIN)/python -m torch_weft --build
	$(BIN)/python examples/finetune_lora.py $(ARGS)

WITHOUT_NATIVE := tests/core/test_sequences.py tests/core/test_tensors.py tests/fuzz/test_random_programs.py

test: native
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)
	WEFT_NATIVE=0 $(BIN)/pytest -q -n auto --dist worksteal $(WITHOUT_NATIVE)

NATIVE := src/torch_weft/native
CXX_FLAGS = $(shell WEFT_NATIVE=0 $(BIN)/python -c 'from torch_weft.native import build; print(*build.flags())')

lint: lint-python lint-native

lint-python: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-native: $(VENV)/installed
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)/*.h $(NATIVE)/*.cpp
	$(CXX) -fsyntax-only -Wall -Wextra -Werror $(CXX_FLAGS) $(NATIVE)/front.cpp

bench: native $(VENV)/installed-models
	$(BIN)/python -m benchmarks $(ARGS)

conformance: native
	$(BIN)/python -m tests.conformance $(ARGS)

# torchvision loads only beside the very build of PyTorch that it was made for, which takes 5 GB.
VISION_VENV := .venv-vision

$(VISION_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VISION_VENV)
	$(VISION_VENV)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm==1.0.32 jax==0.10.2 pytest --editable .
	touch $@

# Hundreds of tiny programs, which compile sooner without LLVM's optimizer.
FAMILIES := tests/models/test_families.py

test-models: native $(VENV)/installed-models $(VISION_VENV)/installed
	$(BIN)/pytest -q $(filter-out $(FAMILIES),$(wildcard tests/models/test_*.py)) $(ARGS)
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/pytest -q $(FAMILIES) $(ARGS)
	$(VISION_VENV)/bin/python -m torch_weft --build
	$(VISION_VENV)/bin/pytest -q tests/models/vision/test_*.py $(ARGS)

fuzz: native
	$(BIN)/python -m tests.fuzz $(ARGS)

# Python is not built with the sanitizer, so its runtime, and C++'s for exceptions, are loaded first.
fuzz-asan: export CXXFLAGS := -O1 -g1 -fsanitize=address
fuzz-asan: export ASAN_OPTIONS := detect_leaks=0
fuzz-asan: $(VENV)/installed
	WEFT_NATIVE=0 $(BIN)/python -m torch_weft --build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m tests.fuzz --programs 2000 --needs-native $(ARGS)

chains: native
	$(BIN)/python -m tests.chains $(ARGS)

soak: native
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
	-PYTHONPATH=src $(PYTHON) -m torch_weft --build
	PYTHONPATH=src $(PYTHON) -m tests.gpu_check $(ARGS)
