"""Back ends run a model's forward pass. `interface` is all that the engine knows of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from selfright.backends.interface import Backend, BackendOptions


def create_backend(name: str, options: BackendOptions) -> Backend:
    """`name` is "cpu" (native kernels), "cuda" (Triton) or "torch" (the plain references)."""
    if name == "cuda":
        from selfright.backends.cuda.backend import CudaBackend

        return CudaBackend(options)
    if name == "torch":
        from selfright.backends.torch.backend import TorchBackend

        return TorchBackend(options)
    from selfright.backends.cpu.backend import CpuBackend

    return CpuBackend(options)
