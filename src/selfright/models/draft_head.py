"""A checkpoint's own layer for multi-token prediction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from selfright.models.blocks import Layer, Norm, run_layers
from selfright.models.source import Scope, Source
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Linear, Matrix

HIDDEN = "hidden"  # names the head's input, and that output of the model and of the head


class HeadNames(NamedTuple):
    """Of a head's parts. The defaults are DeepSeek's."""

    token_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    joint: str = "eh_proj"
    layer: str = ""
    final_norm: str = "shared_head.norm"


@dataclass(frozen=True)
class DraftHead:
    """From the hidden state that chose a token, and that token, it predicts the one after."""

    embedding: Matrix  # the model's own, as is `head`
    head: Matrix
    token_norm: Norm
    hidden_norm: Norm
    joint: Matrix  # it reads the token's embedding, and then the hidden state
    layer: Layer
    final_norm: Norm
    depth: int  # the model's layers

    def forward(self, ops: Ops) -> dict[str, Tensor]:
        width = self.joint.outputs
        of_token, of_hidden = (Linear(self.joint.columns(at, at + width)) for at in (0, width))
        x = ops.linear(self.token_norm(ops, ops.embed(self.embedding)), of_token)
        x = ops.linear(self.hidden_norm(ops, ops.input(HIDDEN, width)), of_hidden, residual=x)
        x = self.final_norm(ops, run_layers(ops, x, [self.layer], select_outputs=True))
        return {"logits": ops.linear(x, Linear(self.head)), HIDDEN: x}


def should_draft(source: Source, joint: Scope) -> bool:
    """Whether the options ask for the head, and the checkpoint has kept this tensor of it."""
    config = source.config
    asked = config.speculative is not None and config.speculative.method == "mtp"
    # An adapter names its layers by their numbers, which the head's repeat.
    return asked and not config.enable_lora and (joint.exists() or config.load_format == "dummy")
