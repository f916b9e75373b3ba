"""Every kernel compiles for the GPUs that we claim, and none is reached without one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import selfright.backends

KERNELS = Path(selfright.backends.__file__).parent / "cuda" / "kernels"
LEAST_SHARED_MEMORY = 99 * 1024  # that any GPU from sm_80 on gives one program


def python(*arguments, **variables):
    env = {**os.environ, "TRITON_INTERPRET": "0", **variables}
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, *arguments], env=env, cwd=root, capture_output=True, text=True
    )


@pytest.mark.parametrize(("capability", "cache_dtype"), [("80", "int8"), ("90", "float16")])
def test_every_kernel_compiles_once_for_all_batch_sizes(capability, cache_dtype):
    child = python("-m", "tests.cuda.compile_for", capability, cache_dtype)
    assert child.returncode == 0, child.stderr
    built = json.loads(child.stdout)
    sources = "".join(path.read_text() for path in KERNELS.glob("*.py"))
    launchable = set(re.findall(r"@triton.jit.*\ndef ([a-z]\w+)", sources)) - {"dot", "activate"}
    assert {name for name, _ in built["kernels"]} == launchable
    assert max(shared for _, shared in built["kernels"]) <= LEAST_SHARED_MEMORY
    assert len(set(built["counts"])) == 1, "a kernel is specialised on the batch"


def test_without_a_gpu_the_cpu_is_chosen_and_cuda_is_refused():
    script = """
import sys
from selfright.backends import create_backend, device, interface
print(device.choose_backend(), "torch" in sys.modules)
create_backend("cuda", interface.BackendOptions())
"""
    child = python("-c", script, CUDA_VISIBLE_DEVICES="")
    assert child.stdout == "cpu False\n"
    assert re.search("ConfigError: The CUDA back end cannot run: .* --device cpu", child.stderr)
