"""A GGUF model's tensors, under the names and in the order that transformers gives them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfright.ops.matrices import Floats, Ints, Matrix, Vector
from selfright.weights.files.layout import damaged, gguf_shards
from selfright.weights.files.stored import TensorTable, misshapen
from selfright.weights.gguf.config import ROPE_TENSORS, find_layout, generation_config, model_config
from selfright.weights.gguf.file import GgufTensor, read_gguf
from selfright.weights.gguf.layout import GgufLayout

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


class GgufWeights:
    def __init__(self, path: Path, layouts: Iterable[GgufLayout]) -> None:
        self.files = tuple(path.with_name(name) for name in gguf_shards(path.name))
        self._tensors: TensorTable[GgufTensor] = TensorTable(path)
        for part in reversed(self.files):  # which ends on the first, the one with the metadata
            file = read_gguf(part)
            for tensor in file.tensors():
                if tensor.name in self._tensors:
                    raise damaged(part, f"it repeats the tensor {tensor.name!r}")
                self._tensors[tensor.name] = tensor
        self._layout = find_layout(file, layouts)
        self.config = model_config(file, self._tensors, self._layout)
        self.generation_config = generation_config(file)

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
            if self._layout.norm_offset and name.endswith("norm.weight"):
                return values - np.float32(self._layout.norm_offset)
            return values if order is None else values[order]

        return Vector(name, size, read)

    def _use(self, name: str, shape: tuple[int, ...]) -> Matrix:
        tensor = self._tensors.use(self._stored_name(name))
        if tensor.shape != shape:
            raise misshapen(tensor.name, tensor.path, tensor.shape, shape)
        return tensor.matrix()

    def _stored_name(self, name: str) -> str:
        module, _, kind = _EXPERT.sub("", name).rpartition(".")
        layer = _LAYER.search(module)
        stored = self._layout.modules.get(_LAYER.sub("*", module), module)
        return f"{stored.replace('*', layer[0]) if layer else stored}.{kind}"

    def _rope_order(self, name: str, outputs: int) -> Ints | None:
        """Puts the two halves of each head one after the other again, if they are interleaved."""
        if not name.rpartition(".")[0].endswith(self._layout.interleaved):
            return None
        head_dim = self.config["head_dim"]
        if type(head_dim) is not int or head_dim <= 0 or head_dim % 2 or outputs % head_dim:
            raise damaged(self.files[0], f"{name} cannot be cut into heads of {head_dim}")
        pairs = np.arange(outputs, dtype=np.int32).reshape(-1, head_dim // 2, 2)
        return pairs.transpose(0, 2, 1).ravel()
