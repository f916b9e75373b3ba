"""How much memory a model wants, for a server that shares its memory among several.

`python -m selfright.worker.start.sizing [LONGEST_CONTEXT]` reads a config as JSON, and prints a
Sizing. If the model cannot run, it prints a Fault and exits with status 1. It loads no weight.
"""

from __future__ import annotations

import sys

import msgspec
from msgspec.structs import replace

from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.protocol.messages import Fault
from selfright.protocol.sizing import Sizing
from selfright.worker.start.plan import make_plan

_LEAST_STATES = 8  # with fewer, a recurrent model could hardly run requests side by side


def measure(config: EngineConfig, longest_context: int | None = None) -> Sizing:
    plan = make_plan(config)
    if longest_context and longest_context < plan.context:
        plan = make_plan(replace(config, max_model_len=longest_context))
    if (settled := plan.settled) is None:
        raise ConfigError(plan.refusal)
    needs, context, model = plan.needs, settled.max_model_len, plan.target.model
    # A size in bytes was rounded down to whole pages and states, and must still be allowed.
    tokens = (settled.pages + 1) * needs.page_size
    most = min(needs.fixed_bytes + needs.cache_bytes(tokens, settled.states + 1), plan.memory.value)
    least = needs.fixed_bytes + needs.cache_bytes(context, min(settled.states, _LEAST_STATES))
    is_named = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    hears = plan.target.sound_geometry or (
        (limits := plan.target.encoder_limits) and limits.samples
    )
    return Sizing(
        least_bytes=most if is_named else min(least, most),
        most_bytes=most,
        context=context,
        purpose="pool" if model.pooler else "transcribe" if hears else "generate",
        takes_images=bool(plan.target.image_geometry),
    )


def main() -> int:
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=EngineConfig)
    answer, sys.stdout = sys.stdout.buffer, sys.stderr  # another package's family may print
    try:
        answer.write(msgspec.json.encode(measure(config, *map(int, sys.argv[1:]))))
    except Exception as error:
        answer.write(msgspec.json.encode(Fault.of(error)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
