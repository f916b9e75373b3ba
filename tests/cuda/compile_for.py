"""Compiles every kernel that a step launches for one GPU, with none present, and lists them.

python -m tests.cuda.compile_for 80
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget

from selfright.backends.cuda.backend import CudaBackend
from selfright.backends.cuda.device import Device
from selfright.backends.interface import BackendOptions, Draw
from tests.cuda.model import VOCABULARY, Everything, batch_of


class Driver:
    """As much of Triton's driver as compiling asks for."""

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiler(Device):
    def __init__(self):
        super().__init__("cpu")
        self.built = {}

    def _call(self, kernel, grid, arguments, constants):
        built = kernel.warmup(*arguments, grid=grid, **constants)
        assert built.asm["cubin"]
        self.built[built.hash] = built.name, built.metadata.shared


def main():
    triton.runtime.driver.set_active(Driver())
    compiler = Compiler()
    options = BackendOptions(cache_dtype=sys.argv[2], exact=sys.argv[2] == "float32")
    program = Everything(128, 512).start(CudaBackend(options, compiler))
    counts = []
    for tokens in (1, 3, 300):
        program.run(batch_of((1, 0, [1] * tokens)))
        program.start_sample([Draw(0, VOCABULARY, temperature=1.0, top_p=0.9)])
        counts.append(len(compiler.built))
    print(json.dumps({"kernels": list(compiler.built.values()), "counts": counts}))


if __name__ == "__main__":
    main()
