"""Step loops in this process whose cache outlasts them, in a file or a folder."""

import os

from selfright.worker.start.startup import warm_up
from tests.support.checkpoints import random_checkpoint
from tests.support.step_loop import Client, sequence, start_loop
from tests.test_same_bits import tokens


def start(family="llama", file=None, folder=None, **options):
    options = {"backend": "cpu", "num_gpu_blocks_override": 64, **options}
    if folder:
        options = {"kv_offloading_bytes": 1 << 30, "kv_offloading_dir": str(folder), **options}
    loop = start_loop(random_checkpoint(family), cache_file=file, **options)
    assert warm_up(loop) is None
    return Client(loop)


def request(seed=1, length=100, **spec):
    return sequence(seed, tokens(seed, length), 20, spec, logprobs=1)


def flip(file, offset):
    """A byte of an open file."""
    os.pwrite(file, bytes([os.pread(file, 1, offset)[0] ^ 0x40]), offset)
