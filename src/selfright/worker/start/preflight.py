"""Whether a model is supported and fits, judged before its weights are downloaded.

`python -m selfright.worker.start.preflight [WEIGHT_BYTES]` reads a config as JSON, and prints a
refusal as a Fault. Without the size, it checks only support.
"""

from __future__ import annotations

import sys

import msgspec
from msgspec.structs import replace

from selfright.models.registry import build_model, default_context, read_checkpoint
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.protocol.messages import Fault
from selfright.worker.start.plan import make_plan


def check_support(config: EngineConfig) -> None:
    """`config.model` is a folder that lacks its weights, or a GGUF file with holes for them."""
    config = _without_weights(config)
    checkpoint = read_checkpoint(config.model, config.load_format, config.hf_overrides)
    build_model(checkpoint, config, config.max_model_len or default_context(checkpoint, config))


def check_fit(config: EngineConfig, weight_bytes: int) -> None:
    """`weight_bytes` is the size of the files, or 0 if the hub does not say."""
    config = _without_weights(config)
    plan = make_plan(config)
    # Many a config says float32 of weights that were saved at half that width.
    says_wide = "float32" in map(plan.checkpoint.config.get, ("dtype", "torch_dtype"))
    if plan.refusal and says_wide and weight_bytes < 0.75 * plan.needs.weight_bytes:
        plan = make_plan(replace(config, hf_overrides={**config.hf_overrides, "dtype": "bfloat16"}))
    if plan.refusal:
        raise ConfigError(plan.refusal)


def _without_weights(config: EngineConfig) -> EngineConfig:
    return config if config.model.endswith(".gguf") else replace(config, load_format="dummy")


def main() -> None:
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=EngineConfig)
    answer, sys.stdout = sys.stdout.buffer, sys.stderr  # another package's family may print
    try:
        if sys.argv[1:]:
            check_fit(config, int(sys.argv[1]))
        else:
            check_support(config)
    except (CheckpointError, ConfigError) as error:
        answer.write(msgspec.json.encode(Fault.of(error)))


if __name__ == "__main__":
    main()
