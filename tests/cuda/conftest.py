"""Without a GPU, the kernels run under Triton's interpreter, which is chosen at its import."""

import os

import numpy as np
import pytest

from selfright.backends.device import why_not_cuda

if why_not_cuda():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def rows_add_up_alike(monkeypatch):
    """The interpreter multiplies with BLAS, whose order of adding depends on a row's place."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, a, b, total, *precision):
        exact = a.data.astype(np.float64) @ b.data.astype(np.float64) + total.data
        return TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
