"""The back end that engine tests run on: SELFRIGHT_BACKEND, or else the CPU's."""

import os

import pytest

BACKEND = os.environ.get("SELFRIGHT_BACKEND", "cpu")


def on_the_backend(options):
    """An engine's options, with the back end among them."""
    options = {"backend": BACKEND, **options}
    if options["backend"] != "cuda":
        return options
    if options.get("quantization"):
        pytest.skip("--quantization is refused on a GPU")
    return {"num_gpu_blocks_override": 2048, **options}  # or it would take the whole GPU
