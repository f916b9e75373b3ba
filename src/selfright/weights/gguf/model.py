"""A GGUF model's tensors, under the names and in the order that transformers gives them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from selfright.ops.matrices import NVFP4, Floats, Ints, Matrix, Rows, Vector
from selfright.weights.files.layout import damaged, gguf_shards
from selfright.weights.files.stored import TensorTable, misshapen
from selfright.weights.gguf.config import ROPE_TENSORS, find_layout, generation_config, model_config
from selfright.weights.gguf.file import GgufTensor, read_gguf
from selfright.weights.gguf.layout import GgufLayout
from selfright.weights.gguf.restoring import ShapeError

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


@dataclass(frozen=True)
class _Layer:
    config: Mapping[str, Any]
    prefix: str
    tensors: TensorTable[GgufTensor]
    use: Callable[[str], Matrix]

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> Matrix:
        return self.use(self.prefix + name)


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
        family = file.need("general.architecture", str)
        self._experts = file.get(f"{family}.expert_count", int) or 0
        blocks = file.get(f"{family}.block_count", int) or 0
        self._drafting = range(self.config.get("num_hidden_layers", blocks), blocks)

    def has(self, name: str) -> bool:
        restored = _LAYER.sub("*", name) in self._layout.restored
        return restored or self._stored_name(name) in self._tensors

    def unused(self) -> list[str]:
        spare = (*ROPE_TENSORS, "*.input_scale", *self._layout.spare)

        def is_spare(name: str) -> bool:
            layer = _LAYER.search(name)
            drafts = layer is not None and int(layer[0]) in self._drafting
            return drafts or any(fnmatchcase(name, pattern) for pattern in spare)

        return [name for name in self._tensors.unused() if not is_spare(name)]

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool) -> Matrix:
        """The converter undoes any transposition."""
        matrix = self._find(name, outputs, inputs)
        order = self._rope_order(name, outputs)
        return replace(
            matrix if order is None else matrix.take(order, "rope"), name=name, part=None
        )

    def vector(self, name: str, size: int) -> Vector:
        matrix, order = self._find(name, size), self._rope_order(name, size)
        is_restored = _LAYER.sub("*", name) in self._layout.restored
        shifted = name.endswith(f"{self._layout.offset_norms}.weight") and not is_restored

        def read() -> Floats:
            values: Floats = matrix.decode().ravel()
            if self._layout.norm_offset and shifted:
                return values - np.float32(self._layout.norm_offset)
            return values if order is None else values[order]

        return Vector(name, size, read)

    def _find(self, name: str, *shape: int) -> Matrix:
        """`shape` is a matrix's outputs and inputs, or a vector's size."""
        matrix = self._restored(name) or self._use(self._stored_name(name))
        expert = _EXPERT.search(name)
        found = (matrix.outputs, matrix.inputs) if shape[1:] else (matrix.outputs * matrix.inputs,)
        count = self._experts if expert else 1
        if found != (count * shape[0], *shape[1:]) or (expert and int(expert[1]) >= count):
            stored = self._tensors.get(matrix.name)
            expected = (max(count, int(expert[1]) + 1), *shape) if expert else shape
            path, actual = (stored.path, stored.shape) if stored else (self.files[0], found)
            raise misshapen(matrix.name, path, actual, expected)
        if not expert:
            return matrix
        each = matrix.outputs // count
        return matrix.slice(int(expert[1]) * each, (int(expert[1]) + 1) * each)

    def _restored(self, name: str) -> Matrix | None:
        restore, layer = self._layout.restored.get(_LAYER.sub("*", name)), _LAYER.search(name)
        if restore is None or layer is None:
            return None
        try:
            return restore(_Layer(self.config, f"blk.{layer[0]}.", self._tensors, self._use))
        except (KeyError, TypeError, ZeroDivisionError, ShapeError) as error:
            problem = f"its tensors and settings do not make {name} ({error!r})"
            raise damaged(self.files[0], problem) from None

    def _use(self, name: str) -> Matrix:
        matrix, scale = self._tensors.use(name).matrix(), f"{name.removesuffix('.weight')}.scale"
        if matrix.format != NVFP4 or scale not in self._tensors:
            return matrix
        if _LAYER.sub("*", scale) in self._layout.modules.values():  # the family applies it
            return matrix
        factors = self._tensors.use(scale).matrix()
        if factors.outputs != 1 or matrix.outputs % factors.inputs:
            raise damaged(self.files[0], f"{scale} does not fit {name}")
        return _scaled(matrix, factors)

    def _stored_name(self, name: str) -> str:
        name = _EXPERT.sub("", name)
        pattern, layer, modules = _LAYER.sub("*", name), _LAYER.search(name), self._layout.modules
        module, _, kind = pattern.rpartition(".")
        if kind in ("weight", "bias"):
            stored = f"{modules.get(module, module)}.{kind}"
        else:
            stored = modules.get(pattern, pattern)
        stored = stored.replace("*", layer[0]) if layer else stored
        return f"{stored}.weight" if f"{stored}.weight" in self._tensors else stored

    def _rope_order(self, name: str, outputs: int) -> Ints | None:
        """Puts the two halves of each head one after the other again, if they are interleaved."""
        if not name.rpartition(".")[0].endswith(self._layout.interleaved):
            return None
        head_dim = self.config["head_dim"]
        if type(head_dim) is not int or head_dim <= 0 or head_dim % 2 or outputs % head_dim:
            raise damaged(self.files[0], f"{name} cannot be cut into heads of {head_dim}")
        return separated_halves(outputs, head_dim)


def separated_halves(outputs: int, head_dim: int) -> Ints:
    pairs = np.arange(outputs, dtype=np.int32).reshape(-1, head_dim // 2, 2)
    return pairs.transpose(0, 2, 1).ravel()


def _scaled(matrix: Matrix, factors: Matrix) -> Matrix:
    """NVFP4's second scale is a tensor of its own, with one number for each expert."""

    def read(start: int, stop: int) -> Rows:
        rows = matrix.read(start, stop)
        assert rows.factors is not None
        own = factors.decode()[0, np.arange(start, stop) // (matrix.outputs // factors.inputs)]
        return replace(rows, factors=rows.factors * own[:, None, None])

    return replace(matrix, read=read)
