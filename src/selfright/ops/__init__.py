"""The operations that a model family is written against.

A forward pass is a function of `Ops`. The CPU back end calls it once and records it; the PyTorch
back end calls it at every step. So it may not depend on data, nor on the number of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from selfright.ops.matrices import Floats, Ints, Linear, Matrix, Vector

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]


class Tensor(Protocol):
    """An immutable [rows, width] float32 value. Heads lie side by side in a row."""

    @property
    def width(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Rope:
    """angle[i] = position[axes[i]] * frequencies[i]; cosine and sine are multiplied by `scale`."""

    frequencies: Floats
    scale: float = 1.0
    axes: Ints | None = None  # each 0, 1 or 2; None means all 0


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a token sees itself and the window - 1 before it


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """Value head h reads key head h // (value_heads // key_heads)."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    a_log: Vector  # [value_heads]
    dt_bias: Vector  # [value_heads]


@dataclass(frozen=True, eq=False)
class Router:
    """Experts are chosen by score + bias, lowest index first on a tie, and weighted by score.

    With several groups, only the `top_groups` whose two best sum highest are eligible.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen weights sum to 1, before `scale`
    scale: float = 1.0
    bias: Vector | None = None
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, eq=False)
class Expert:
    gate: Matrix
    up: Matrix
    down: Matrix


class Ops(Protocol):
    def embed(self, table: Matrix, scale: float = 1.0, first: int | None = None) -> Tensor:
        """table[token] * scale, except for the rows whose embeddings the batch supplies.

        With `first`, the table is a shard that starts at that token. Other tokens give zeros, and
        so do supplied rows unless `first` is 0: the shards' results add up to the whole.
        """

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        """table[position in the sequence + offset]."""

    def input(self, index: int, width: int) -> Tensor:
        """The batch's inputs[index]."""

    def select_outputs(self, x: Tensor) -> Tensor:
        """Only the rows that the batch wants results for. No attention may follow."""

    def merge_rows(self, x: Tensor, factor: int) -> Tensor:
        """[rows, width] to [rows / factor, width * factor]. No attention may follow."""

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Consecutive column ranges, at no cost."""

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """activation(x @ matrix.T + bias) + residual."""

    def linears(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
        """Several projections of one input, in one pass."""

    def head_linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Head h of the result is head h of x @ matrices[h].T."""

    def gated_linear(self, x: Tensor, gate: Linear, up: Linear, activation: Activation) -> Tensor:
        """activation(gate(x)) * up(x)."""

    def rms_norm(self, x: Tensor, weight: Vector, eps: float) -> Tensor:
        """Each run of weight.size columns is normalised alone, so heads can be."""

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, eps: float) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """x * activation(gate). A gate of width 1 applies to the whole row."""

    def rope_angles(self, rope: Rope) -> Tensor:
        """Each row's cosines, then its sines: computed once, and shared by the layers."""

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> Tensor:
        """Turns the first angles.width columns of each head, leaving them in their places.

        Column i pairs with i + angles.width / 2, or 2i with 2i + 1 if interleaved.
        """

    def paged_attention(self, q: Tensor, k: Tensor, v: Tensor, spec: Attention) -> Tensor:
        """Causal attention. Each call declares a layer of paged cache, and writes k and v to it."""

    def latent_attention(
        self, q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, scale: float
    ) -> Tensor:
        """Causal attention of all heads over one cached row [latent, k_rope] per token.

        Head h's query is its parts of q_latent and q_rope; its values are the latents.
        """

    def dense_attention(self, q: Tensor, k: Tensor, v: Tensor, spec: Attention) -> Tensor:
        """Each row sees every row of its own sequence. Nothing is cached."""

    def causal_conv(self, x: Tensor, weight: Vector) -> Tensor:
        """silu of a depthwise convolution over time; weight is [width, taps], oldest tap first.

        Declares a layer of state: the last taps - 1 rows.
        """

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, spec: DeltaRule
    ) -> Tensor:
        """Gated DeltaNet, token by token. Declares a layer of state: S [key_dim, value_dim] a head.

        q and k are scaled by rsqrt(sum of squares + 1e-6), and q by key_dim ** -0.5 too. Then
            S *= exp(-exp(a_log) * softplus(a + dt_bias))
            S += outer(k, (v - k @ S) * sigmoid(b))
        and the result is q @ S.
        """

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        router: Router,
        experts: Sequence[Expert | None],
        activation: Activation,
    ) -> Tensor:
        """Routes each row by its logits, and adds up its experts' gated MLPs, best first.

        An expert that is None lives on another rank, and adds nothing here.
        """

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of x over this stage's ranks, in rank order."""

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """The x of each of this stage's ranks, side by side. `widths` has each one's width."""

    def send(self, x: Tensor) -> Tensor:
        """Hands x, a row for each token, to the next pipeline stage. Returns x."""

    def receive(self, width: int) -> Tensor:
        """What the stage before sent."""


Forward = Callable[[Ops], Tensor]
