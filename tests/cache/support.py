"""Step loops in this process whose cache outlasts them, in a file or a folder."""

import os
from dataclasses import replace

from selfright.protocol.config import EngineConfig
from selfright.worker.start.plan import make_plan
from selfright.worker.start.site import Site
from selfright.worker.start.startup import load, warm_up
from tests.support.checkpoints import random_checkpoint
from tests.support.step_loop import Client, sequence
from tests.test_same_bits import tokens


def start(family="llama", file=None, folder=None, resets=0, **options):
    options = {"threads": 1, "speculative": None, "num_gpu_blocks_override": 64, **options}
    if folder:
        options = {"kv_offloading_bytes": 1 << 30, "kv_offloading_dir": str(folder), **options}
    config = EngineConfig(model=str(random_checkpoint(family)), **options)
    site = replace(Site.whole(config), cache_file=file, resets=resets)
    loop = load(make_plan(config, site=site))
    assert warm_up(loop) is None
    return Client(loop)


def request(seed=1, length=100, **spec):
    return sequence(seed, tokens(seed, length), 20, spec, logprobs=1)


def flip(file, offset):
    """A byte of an open file."""
    os.pwrite(file, bytes([os.pread(file, 1, offset)[0] ^ 0x40]), offset)
