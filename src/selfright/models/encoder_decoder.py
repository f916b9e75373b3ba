"""What Whisper, BART and T5 share: a decoder whose layers also attend to an encoder's output.

The encoder's pass ends by writing the keys and values that each decoder layer will read. They have
the shape of that layer's own, so they lie in the same layer of cache, in pages of their own.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from selfright.models.blocks import Layer, Norm, SelfAttention, run_layers
from selfright.models.interface import Outputs
from selfright.models.source import Source
from selfright.models.transformer import Transformer
from selfright.ops import Attention, Ops, Tensor
from selfright.ops.matrices import Floats, Linear
from selfright.protocol.config import EngineConfig
from selfright.protocol.encoder_decoder import EncoderInput, EncoderLimits
from selfright.protocol.errors import ConfigError


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    spec: Attention
    qkv: Sequence[Linear]
    output: Linear
    cache_name: str
    norms_last: bool = False  # it normalises the sum, as a PostNormLayer does

    @classmethod
    def like(cls, block: SelfAttention, norm: Norm, norms_last: bool = False) -> CrossAttention:
        """Checkpoints store it as they do self-attention."""
        name = block.output.matrix.name
        return cls(norm, block.spec, block.qkv, block.output, name, norms_last)

    def write(self, ops: Ops, encoded: Tensor) -> Tensor:
        k, v = ops.linears(encoded, self.qkv[1:])
        return ops.write_cache(k, v, self.spec, self.cache_name)

    def __call__(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its result, and its queries. It follows its layer's self-attention."""
        ops.name_last_cache(self.cache_name)
        q = ops.linear(x if self.norms_last else self.norm(ops, x), self.qkv[0])
        x = ops.linear(ops.cross_attention(q, self.spec, self.cache_name), self.output, residual=x)
        return self.norm(ops, x) if self.norms_last else x, q


class EncoderDecoder(Transformer):
    """`layers`, `embed` and `finish` are the decoder's."""

    has_encoder = True

    limits: EncoderLimits
    encoder_layers: Sequence[Layer]
    cross: Sequence[CrossAttention]  # one for each of `layers`
    # The layers and heads of cross-attention that follow the input from start to end.
    alignment_heads: Sequence[tuple[int, int]] = ()

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        _check_options(source.config)
        self.settings.only("is_encoder_decoder", True)

    @abstractmethod
    def embed_for_encoder(self, ops: Ops) -> Tensor:
        """The first encoder layer's input."""

    def finish_encoder(self, ops: Ops, x: Tensor) -> Tensor:
        return x

    def encoder_inputs(self, given: EncoderInput) -> dict[str, Floats]:
        """What `ops.input` gives the encoder under each name: a row for each of its own."""
        return {}

    def encode(self, ops: Ops) -> Tensor:
        """The encoder's pass, over whole inputs. What matters of it is left in the cache."""
        x = run_layers(ops, self.embed_for_encoder(ops), self.encoder_layers, select_outputs=False)
        x = self.finish_encoder(ops, x)
        return [block.write(ops, x) for block in self.cross][-1]

    def forward(self, ops: Ops) -> Outputs:
        """The logits, and then each alignment head's queries."""
        x, queries = self.embed(ops), {}
        for index, (layer, block) in enumerate(zip(self.layers, self.cross, strict=True)):
            x, q = block(ops, layer.mix(ops, x, {}))
            for head in (head for at, head in self.alignment_heads if at == index):
                heads = ops.split(q, [block.spec.head_dim] * block.spec.heads)
                queries[head_name(index, head)] = ops.select_outputs(heads[head])
            x = layer.feed_forward(ops, ops.select_outputs(x) if layer is self.layers[-1] else x)
        return {"logits": self.logits(ops, self.finish(ops, x)), **queries}

    def score_alignment(self, ops: Ops) -> Outputs:
        """From those queries to their scores against the encoder's output, under the same names."""
        scores = {}
        for index, head in self.alignment_heads:
            block, name = self.cross[index], head_name(index, head)
            q = ops.input(name, block.spec.head_dim)
            length = self.limits.length
            scores[name] = ops.cross_scores(q, block.spec, block.cache_name, head, length)
        return scores


def head_name(layer: int, head: int) -> str:
    return f"layer {layer} head {head}"


def _check_options(config: EngineConfig) -> None:
    draft = config.speculative and config.speculative.method == "draft_model"
    refused = {
        "on a GPU. Pass --device cpu": config.backend == "cuda",
        "over several ranks. Use --data-parallel-size": (
            config.tensor_parallel_size * config.pipeline_parallel_size > 1
        ),
        "with adapters. Merge the adapter, and drop --enable-lora": config.enable_lora,
        "with a draft model. Drop --speculative-config": draft,
    }
    for case in (case for case, is_asked in refused.items() if is_asked):
        raise ConfigError(f"An encoder-decoder model cannot run {case}.")
