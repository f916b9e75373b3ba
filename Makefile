PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FLAGS ?=
VENV ?= .venv
CAPABILITIES ?= 80 86 89 90 120
# `make run` builds only the kernels that this CPU uses, unless SELFRIGHT_ISA may ask for others.
ISAS ?= $(if $(SELFRIGHT_ISA),all,best)
INSTALLS ?= run wheel git
CLIENTS ?= agents lm_eval

BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

# Without cached bytecode, every process that starts compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chat run test lint test-native test-install test-clients test-gpu-kernels gpu-check bench
.PHONY: test-vllm test-wide test-packages
.PRECIOUS: $(VENV)-%/.installed

run: $(VENV)/.$(ISAS)
	$(BIN)/selfright serve $(MODEL) $(FLAGS)

chat: $(VENV)/.$(ISAS)
	$(BIN)/selfright chat $(MODEL) $(FLAGS)

# xdist would leave the files with few tests to the end, and some of those are the slowest.
test: lint
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder -rfEs --durations 15 $(TESTS)

test-wide:
	WIDE_TESTS=1 $(MAKE) test

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-native: $(VENV)/.test
	PYTHON=$(abspath $(BIN))/python scripts/test_native.sh sanitize

test-install:
	$(PYTHON) -m scripts.test_install $(INSTALLS)

test-clients: $(CLIENTS:%=test-client-%)

test-client-%: $(VENV)/.test $(VENV)-%/.installed
	$(BIN)/python -m tests.clients.beside_a_server $(VENV)-$*/bin/python -m pytest -q \
		-c /dev/null --rootdir . --confcutdir tests/clients -p tests.support.no_silent_skips \
		tests/clients/test_$*.py

test-vllm: $(VENV)/.test
	$(BIN)/python -m scripts.vllm_check $(FLAGS)

test-gpu-kernels: $(VENV)/.test
	WIDE_TESTS=1 CAPABILITIES="$(CAPABILITIES)" $(BIN)/pytest -q tests/backends/cuda/test_compiling.py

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

# The tests' packages without the kernels, so that CI can fetch them while it compiles elsewhere.
test-packages: | $(BIN)/python
	@rm -f $(VENV)/.best $(VENV)/.all $(VENV)/.test
	$(BIN)/pip install --quiet --no-compile --editable '.[test]' --config-settings wheel.cmake=false

# Client libraries have environments of their own, so that their pins cannot touch ours.
$(VENV)-%/.installed: tests/clients/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@
