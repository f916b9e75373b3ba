PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FLAGS ?=
VENV ?= .venv
CAPABILITIES ?= 80 86 89 90 120

BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

# Without cached bytecode, every process that starts compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-native test-install test-clients test-gpu-kernels gpu-check bench

run: $(VENV)/.core
	$(BIN)/selfright serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest -q -n 3 --dist loadfile --durations 15 $(TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-native: $(VENV)/.test
	PYTHON=$(abspath $(BIN))/python scripts/test_native.sh sanitize

test-install: $(VENV)/.test
	$(BIN)/python scripts/test_install.py

test-clients: $(VENV)/.test
	tests/clients/run

test-gpu-kernels: $(VENV)/.test
	CAPABILITIES="$(CAPABILITIES)" $(BIN)/pytest -q tests/backends/cuda/test_compiling.py

gpu-check: $(VENV)/.test
	$(BIN)/python -m scripts.pack_gpu_check dist/gpu-check.pyz

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks.compare --precision default int8 int4

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.test: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[test]' \
		--config-settings cmake.define.SELFRIGHT_WERROR=ON
	touch $@ $(VENV)/.core
