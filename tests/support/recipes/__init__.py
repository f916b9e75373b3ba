"""What a random checkpoint is made from. Each module here gives a dict, `RECIPES`, of its own.

Windows and original lengths are short on purpose.
"""

from dataclasses import dataclass, field

WINDOW = 24
ORIGINAL_LENGTH = 64
IMAGE_TOKEN = 5


@dataclass(frozen=True)
class Recipe:
    """Plain data. A checkpoint is built again when its recipe's repr changes."""

    architecture: str
    settings: dict
    # Those of the outer config, for a model that nests `settings` in its text_config.
    outer: dict = field(default_factory=dict)
    dtype: str = "bfloat16"
    # False saves tensors and config as transformers holds them, not as the family is published.
    published_layout: bool = True
    # A config in the public data's configs/current, which `settings` and `outer` then shrink.
    published: str | None = None
    # {pattern of names: (mean, deviation)}, for tensors that the builder's own rules do not suit.
    weights: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # {name: contents} of other JSON files
    # It stands for its family in the same-bits, recovery and speculation tests.
    family: bool = field(default=False, repr=False)
    wide: bool = field(default=False, repr=False)  # only `make test-wide` compares it
    # {path in config.json: value}: each alone must spoil the comparison with transformers.
    wrong: dict = field(default_factory=dict, repr=False)


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **more}}


def stretched(kind, **more):
    return rope(kind, factor=4.0, original_max_position_embeddings=ORIGINAL_LENGTH, **more)


SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SMALL, "num_key_value_heads": 2, "intermediate_size": 256, **rope("default")}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 3}
