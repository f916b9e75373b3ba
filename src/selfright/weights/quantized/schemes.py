"""How a layer is quantised, and which of a checkpoint's layers are quantised in which way."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from selfright.ops.matrices import MXFP4, NVFP4, Affine, Coded, Fp8


@dataclass(frozen=True)
class Quantization:
    # "int8" and "packed" are compressed-tensors' int-quantized and pack-quantized.
    layout: Literal["fp8", "awq", "gptq", "int8", "packed", "mxfp4", "nvfp4"]
    bits: Literal[4, 8] = 8
    group: int | None = None  # inputs that share a scale; None for all of them
    block_outputs: int = 1  # outputs that share a scale
    act_order: bool = False  # a group's inputs are scattered, as an index tensor says
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus one
    symmetric: bool | None = None  # the zero point is the middle level; None if it is not stated

    def format(self, inputs: int, compact: bool) -> Fp8 | Affine | Coded:
        if self.layout in ("mxfp4", "nvfp4"):
            return MXFP4 if self.layout == "mxfp4" else NVFP4
        group = min(self.group or inputs, inputs)
        return Fp8(group) if self.layout == "fp8" else Affine(self.bits, group, compact)


class Modules:
    """Those that a list names, or that lie inside one that it names.

    An entry is a run of a name's parts, a glob, or "re:" and a pattern. A config may list
    thousands, and a model ask about a hundred thousand.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._runs: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(re.compile(entry[3:]))
            elif "*" in entry:
                globs = map(fnmatch.translate, (entry, f"{entry}.*"))
                self._patterns.append(re.compile("|".join(globs)))
            else:
                self._runs.add(entry)
        self._lengths: dict[str, set[int]] = {}  # of the runs that end in each part
        for run in self._runs:
            self._lengths.setdefault(run.rpartition(".")[2], set()).add(run.count(".") + 1)

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        for end, part in enumerate(parts, 1):
            for length in self._lengths.get(part, ()):
                if ".".join(parts[max(end - length, 0) : end]) in self._runs:
                    return True
        return any(pattern.match(module) for pattern in self._patterns)


class Schemes:
    """`usual` is that of the quantised modules that `targets` does not name."""

    def __init__(
        self,
        usual: Quantization | None,
        skipped: Iterable[str],
        targets: Mapping[Quantization, Iterable[str]] | None = None,
    ) -> None:
        self.usual = usual
        self.skipped = Modules(skipped)  # left as floats
        self._targets = {scheme: Modules(named) for scheme, named in (targets or {}).items()}

    def named(self, module: str) -> Quantization | None:
        return next((scheme for scheme, named in self._targets.items() if module in named), None)
