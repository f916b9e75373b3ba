"""Which device to run on, and what a GPU has. Choosing imports no PyTorch."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from pathlib import Path
from typing import Any, Literal

from selfright.protocol.errors import ConfigError
from selfright.system.host import Limit, memory_limit

LEAST_CAPABILITY = 8  # Ampere: the kernels multiply bfloat16
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_REMEDY = "Pass --device cpu to run on the CPU."


def choose_backend() -> Literal["cpu", "cuda"]:
    return "cpu" if why_not_cuda() else "cuda"


def why_not_cuda() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    major = ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDeviceGetAttribute(
        ctypes.byref(major), _CAPABILITY_MAJOR, 0
    ):
        return f"the NVIDIA driver offers no GPU (CUDA error {error})"
    if major.value < LEAST_CAPABILITY:
        return f"the GPU's compute capability is {major.value}.x, below {LEAST_CAPABILITY}.0"
    torch, triton = (importlib.util.find_spec(name) for name in ("torch", "triton"))
    cuda_library = torch and torch.origin and Path(torch.origin).parent / "lib/libtorch_cuda.so"
    if not (triton and cuda_library and cuda_library.exists()):
        return "Triton or a CUDA build of PyTorch is missing (pip install torch triton)"
    return None


def require_cuda() -> Any:
    """Returns torch.cuda, once it is known to work."""
    if reason := why_not_cuda():
        raise ConfigError(f"The CUDA back end cannot run: {reason}. {_REMEDY}")
    import torch

    if not torch.cuda.is_available():
        raise ConfigError(
            f"PyTorch is built for CUDA {torch.version.cuda}, which this NVIDIA driver cannot run. "
            f"Update the driver, or install a PyTorch built for an older CUDA. {_REMEDY}"
        )
    return torch.cuda


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def use_gpu(slot: int = 0, slots: int = 1) -> str:
    """Gives this process the slot'th GPU that it sees. Returns a line for the start-up log."""
    if _interpreted():
        return "Running the GPU kernels under Triton's interpreter, as TRITON_INTERPRET asks."
    cuda = require_cuda()
    if slots > cuda.device_count():
        raise ConfigError(
            f"This host would run {slots} ranks, but has {cuda.device_count()} GPUs. Lower the "
            "parallel sizes, or list more GPUs in CUDA_VISIBLE_DEVICES."
        )
    cuda.set_device(slot)
    return (
        f"Running on GPU {slot}, {cuda.get_device_name()}. The kernels have been tested only on an "
        "H100: docs/gpu.md says how to check them."
    )


def gpu_memory(share: float) -> Limit:
    """What --gpu-memory-utilization takes its `share` of: the whole GPU, if that much is free."""
    if _interpreted():
        return memory_limit()
    cuda = require_cuda()
    free, total = cuda.mem_get_info()
    if free >= share * total:
        return Limit(total, f"the memory of the {cuda.get_device_name()}")
    return Limit(free, f"what other processes leave free of the {cuda.get_device_name()}")
