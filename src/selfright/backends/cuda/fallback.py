"""An operation that has no kernel here runs as the reference has it, on the host."""

from __future__ import annotations

import inspect
import logging
from collections import Counter
from typing import Any

from selfright.backends.cuda.operations import CudaOps
from selfright.backends.torch.operations import Reference, Wide
from selfright.backends.torch.replay import Replay, Value
from selfright.ops.recording import Call

_log = logging.getLogger(__name__)


def calls_without_kernel(replay: Replay) -> list[Call]:
    """A method of `CudaOps` serves a call only if it takes all of its arguments."""
    lacking = {
        call: what
        for call, arguments in replay.arguments.items()
        if (what := _lacking(call.name, arguments))
    }
    for what, count in Counter(lacking.values()).items():
        _log.warning(
            "There is no CUDA kernel for %s, so %d of each step's calls run on the CPU, in plain "
            "PyTorch, and steps run without CUDA graphs. The native back end (--device cpu) may be "
            "faster.",
            what,
            count,
        )
    return list(lacking)


def run_on_host(reference: Reference, call: Call, arguments: dict[str, Any], device: str) -> Any:
    for name, value in arguments.items():
        if isinstance(value, Value):
            arguments[name] = Wide(value.data.cpu())
            arguments[name].rows = value.rows
    result = getattr(reference, call.name)(**arguments)
    results = result if isinstance(result, list) else [result]
    return [Value(each.data.float().contiguous().to(device)) for each in results]


def _lacking(name: str, arguments: dict[str, Any]) -> str | None:
    if not hasattr(CudaOps, name):
        return name
    unknown = arguments.keys() - inspect.signature(getattr(CudaOps, name)).parameters.keys()
    return f"{name} with {' and '.join(sorted(unknown))}" if unknown else None
