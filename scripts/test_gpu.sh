#!/usr/bin/env bash
# Tests the CUDA back end on this machine's GPU, then measures it. Arguments go to the benchmark.
#
# It needs no network, no checkpoint and no build: only a Python (PYTHON, else .venv's, else
# python3) with a CUDA PyTorch, triton, numpy, msgspec, pytest, pytest-timeout and hypothesis.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} TRITON_INTERPRET=0

"$python" -c 'from selfright.backends.device import use_gpu; print(use_gpu())'
KERNEL_TEST_ISAS=cuda "$python" -m pytest -q tests/cuda \
  tests/kernels/test_{row_operations,sequence_operations,sampler,adapters,shards}.py
"$python" -m benchmarks.gpu "$@"
