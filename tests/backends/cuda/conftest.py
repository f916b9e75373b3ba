"""Without a GPU, the kernels run under Triton's interpreter, which is chosen at its import."""

import os

from selfright.backends.device import why_not_cuda

if why_not_cuda():
    os.environ.setdefault("TRITON_INTERPRET", "1")
