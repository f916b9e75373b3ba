PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FLAGS ?=
VENV ?= .venv
CAPABILITIES ?= 80 86 89 90 120
# `make run` builds only the kernels that this CPU uses, unless SELFRIGHT_ISA may ask for others.
ISAS ?= $(if $(SELFRIGHT_ISA),all,best)

BIN := $(VENV)/bin
CLIENTS := $(VENV)-clients
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

# Without cached bytecode, every process that starts compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-native test-install test-clients test-gpu-kernels gpu-check bench

run: $(VENV)/.$(ISAS)
	$(BIN)/selfright serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest -q -n 3 --dist loadfile -rfEs --durations 15 $(TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-native: $(VENV)/.test
	PYTHON=$(abspath $(BIN))/python scripts/test_native.sh sanitize

test-install: $(VENV)/.test
	$(BIN)/python scripts/test_install.py $(INSTALLS)

test-clients: $(VENV)/.test $(CLIENTS)/.installed
	$(BIN)/python -m tests.clients.beside_a_server $(CLIENTS)/bin/python -m pytest -q \
		-c /dev/null --rootdir . --confcutdir tests/clients -p tests.support.no_silent_skips \
		tests/clients $(TESTS)

test-gpu-kernels: $(VENV)/.test
	CAPABILITIES="$(CAPABILITIES)" $(BIN)/pytest -q tests/backends/cuda/test_compiling.py

gpu-check: $(VENV)/.test
	$(BIN)/python -m scripts.pack_gpu_check dist/gpu-check.pyz

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks.compare --precision default int8 int4

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp says what is installed now: .test has all that .all has, and .all all that .best has.
$(VENV)/.best $(VENV)/.all: $(VENV)/.%: $(BUILD_INPUTS) | $(BIN)/python
	@rm -f $(VENV)/.all $(VENV)/.test
	@$(BIN)/python scripts/install.py --isas $*
	@touch $@ $(VENV)/.best

$(VENV)/.test: $(BUILD_INPUTS) | $(BIN)/python
	@$(BIN)/python scripts/install.py --isas all --test
	@touch $@ $(VENV)/.all $(VENV)/.best

# The client libraries have an environment of their own, so that their pins cannot touch ours.
$(CLIENTS)/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip install --quiet --no-compile --requirement $<
	@touch $@
