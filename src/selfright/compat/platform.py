"""vLLM's `current_platform`: the device that an engine would choose here."""

from __future__ import annotations

import os

from selfright.backends.device import choose_backend, require_cuda


class _Platform:
    @property
    def device_type(self) -> str:
        backend = os.environ.get("SELFRIGHT_BACKEND", "").strip().lower() or choose_backend()
        return "cuda" if backend == "cuda" else "cpu"

    device_name = device_type

    def is_cpu(self) -> bool:
        return self.device_type == "cpu"

    def is_cuda(self) -> bool:
        return self.device_type == "cuda"

    is_cuda_alike = is_cuda

    def is_rocm(self) -> bool:
        return False

    is_tpu = is_xpu = is_rocm

    def device_count(self) -> int:
        return int(require_cuda().device_count()) if self.is_cuda() else 1


current_platform = _Platform()
