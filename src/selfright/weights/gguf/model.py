"""A GGUF model's tensors, under the names and in the order that transformers gives them."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfright.ops.matrices import Floats, Ints, Matrix, Vector
from selfright.weights.files.layout import damaged
from selfright.weights.files.stored import TensorTable, misshapen
from selfright.weights.gguf.config import ROPE_TENSORS, generation_config, model_config
from selfright.weights.gguf.file import GgufTensor, read_gguf
from selfright.weights.hub.resolution import gguf_shards

_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_IN_GEMMA_LAYERS = _IN_LAYERS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYER_TENSOR = re.compile(r"model\.layers\.(\d+)\.(.+)\.(weight|bias)")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


class GgufWeights:
    def __init__(self, path: Path) -> None:
        self.files = tuple(path.with_name(name) for name in gguf_shards(path.name))
        self._tensors: TensorTable[GgufTensor] = TensorTable(path)
        for part in reversed(self.files):  # which ends on the first, the one with the metadata
            file = read_gguf(part)
            for tensor in file.tensors():
                if tensor.name in self._tensors:
                    raise damaged(part, f"it repeats the tensor {tensor.name!r}")
                self._tensors[tensor.name] = tensor
        self.config = model_config(file, self._tensors)
        self.generation_config = generation_config(file)
        self._is_gemma = self.config["model_type"] == "gemma3_text"

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def unused(self) -> list[str]:
        return [name for name in self._tensors.unused() if name not in ROPE_TENSORS]

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool) -> Matrix:
        expert = _EXPERT.search(name)
        count = self.config.get("num_experts", 0)
        shape = (count, outputs, inputs) if expert else (outputs, inputs)
        matrix = self._use(name, shape)
        if expert:
            index = int(expert[1])
            if index >= count:
                raise misshapen(matrix.name, self.files[0], shape, (index + 1, outputs, inputs))
            matrix = matrix.slice(index * outputs, (index + 1) * outputs)
        order = self._rope_order(name, outputs)
        return replace(
            matrix if order is None else matrix.take(order, "rope"), name=name, part=None
        )

    def vector(self, name: str, size: int) -> Vector:
        matrix, order = self._use(name, (size,)), self._rope_order(name, size)

        def read() -> Floats:
            values: Floats = matrix.decode()[0]
            if self._is_gemma and name.endswith("norm.weight"):
                return values - np.float32(1)  # llama.cpp stores them with the one added
            return values if order is None else values[order]

        return Vector(name, size, read)

    def _use(self, name: str, shape: tuple[int, ...]) -> Matrix:
        tensor = self._tensors.use(self._stored_name(name))
        if tensor.shape != shape:
            raise misshapen(tensor.name, tensor.path, tensor.shape, shape)
        return tensor.matrix()

    def _stored_name(self, name: str) -> str:
        if found := _LAYER_TENSOR.fullmatch(_EXPERT.sub("", name)):
            layer, module, kind = found.groups()
            modules = _IN_GEMMA_LAYERS if self._is_gemma else _IN_LAYERS
            return f"blk.{layer}.{modules.get(module, module)}.{kind}"
        module, _, kind = name.rpartition(".")
        return f"{_OUTSIDE_LAYERS.get(module, module)}.{kind}"

    def _rope_order(self, name: str, outputs: int) -> Ints | None:
        """llama.cpp interleaves the two halves of each Llama query and key head. This undoes it."""
        if self.config["model_type"] != "llama" or not re.search(r"\.[qk]_proj\.", name):
            return None
        head_dim = self.config["head_dim"]
        if type(head_dim) is not int or head_dim <= 0 or head_dim % 2 or outputs % head_dim:
            raise damaged(self.files[0], f"{name} cannot be cut into heads of {head_dim}")
        pairs = np.arange(outputs, dtype=np.int32).reshape(-1, head_dim // 2, 2)
        return pairs.transpose(0, 2, 1).ravel()
