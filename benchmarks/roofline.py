"""This machine's limits, measured by roofline.c, and the speed that they allow a model."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workspace import run, shared_file


@dataclass(frozen=True)
class Roofline:
    """In billions a second: bytes read from memory, and operations of each kind."""

    read: float
    fp32: float
    int8: float
    bf16: float | None = None

    @classmethod
    def measure(cls, threads: int, avx2_only: bool = False) -> Roofline:
        """Takes about three seconds, and needs the machine to itself."""
        target = ["-mavx2", "-mfma"] if avx2_only else ["-march=native"]
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder) / "roofline"
            source = shared_file("roofline.c")
            run(os.environ.get("CC", "cc"), "-O2", "-fopenmp", *target, source, "-o", program)
            lines = run(program, env={"OMP_NUM_THREADS": str(threads)}).splitlines()
        rates = (line.split() for line in lines if "/s" in line)
        return cls(**{name.split("_")[0]: float(rate) for name, rate in rates})

    def operations(self, integer: bool) -> float:
        """The rate of the fastest dot product that this CPU has for the weights' format."""
        return self.int8 if integer else max(self.fp32, self.bf16 or 0)


@dataclass(frozen=True)
class Cost:
    """What a dense transformer must read and compute."""

    weight_bytes: int  # as stored, and read once by every step
    body_weights: int  # multiplied by every token
    head_weights: int  # multiplied by every sampled token
    query_width: int  # summed over the layers
    cache_bytes: int  # of one token
    integer: bool

    def seconds(self, roofline: Roofline, sequences: int, cached: int, tokens: int) -> float:
        """The least time for one step in which each sequence adds `tokens` and samples one."""
        attended = tokens * (cached + (tokens + 1) / 2)
        products = tokens * self.body_weights + self.head_weights + 2 * self.query_width * attended
        computing = 2 * sequences * products / roofline.operations(self.integer)
        reading = (self.weight_bytes + sequences * cached * self.cache_bytes) / roofline.read
        return max(computing, reading) / 1e9
