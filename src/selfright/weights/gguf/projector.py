"""A GGUF model together with its "mmproj" file, which holds its vision tower."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfright.ops.matrices import Dense, Floats, Matrix, Rows, Vector
from selfright.protocol.errors import CheckpointError
from selfright.weights.files.stored import TensorTable, misshapen
from selfright.weights.gguf.file import GgufFile, GgufTensor, Strings, read_gguf
from selfright.weights.gguf.model import GgufWeights, separated_halves
from selfright.weights.gguf.projector_kinds import KINDS, Config, deepstack_modules

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_SIZES = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}


class WithProjector:
    def __init__(self, model: GgufWeights, path: Path) -> None:
        vocabulary = read_gguf(model.files[0]).get("tokenizer.ggml.tokens", Strings)
        file = read_gguf(path)
        name = file.get("clip.projector_type", str) or file.get("clip.vision.projector_type", str)
        if name is None or name not in KINDS:
            found = f"has a projector of type {name!r}" if name else "holds no projector"
            raise CheckpointError(
                f"{path} {found}, and --mmproj takes {', '.join(KINDS)}. "
                "Use the model's safetensors checkpoint."
            )
        self._model, self._kind = model, KINDS[name]
        self.files = (*model.files, path)
        self.generation_config = model.generation_config
        self._tensors: TensorTable[GgufTensor] = TensorTable(path)
        self._tensors.update({tensor.name: tensor for tensor in file.tensors()})
        self.config = model.config | self._settings(file)
        spellings = vocabulary.all() if vocabulary else []
        for key, spelling in self._kind.tokens.items():
            if spelling not in spellings:
                raise self._mismatch(f"its vocabulary has no {spelling}")
            self.config[key] = spellings.index(spelling)
        if file.get("clip.vision.projection_dim", int) != self.config["hidden_size"]:
            raise self._mismatch(f"its embeddings are {self.config['hidden_size']} wide")
        self._kind.complete(file, self.config)
        self._modules = {**self._kind.modules, **deepstack_modules(self.config)}

    def has(self, name: str) -> bool:
        stored = self._stored_name(name)
        return self._model.has(name) if stored is None else stored in self._tensors

    def unused(self) -> list[str]:
        """Its file may hold a tower for sound too, and tokens that the model has already."""
        spare = ("a.", "mm.a.", "v.token_embd.")
        own = [name for name in self._tensors.unused() if not name.startswith(spare)]
        return self._model.unused() + own

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool) -> Matrix:
        stored = self._stored_name(name)
        if stored is None:
            return self._model.matrix(name, outputs, inputs, transposed)
        if transposed:
            columns = self._use(stored, inputs, outputs)
            return _computed(name, outputs, inputs, lambda: columns.decode().T)
        if f"{stored}.1" in self._tensors:  # a convolution over two frames, as one for each
            frames = [self._use(each, outputs, inputs // 2) for each in (stored, f"{stored}.1")]
            return _computed(
                name,
                outputs,
                inputs,
                lambda: np.stack([each.decode().reshape(outputs, 3, -1) for each in frames], 2),
            )
        matrix = self._use(stored, outputs, inputs)
        if name.removesuffix(".weight").endswith(self._kind.interleaved):
            head_dim = outputs // self.config["vision_config"]["num_attention_heads"]
            matrix = matrix.take(separated_halves(outputs, head_dim), "rope")
        if self._kind.channels_last and stored == "v.patch_embd.weight":
            order = np.arange(inputs, dtype=np.int32).reshape(-1, 3).T.ravel()
            matrix = replace(matrix, input_order=lambda: order)
        return replace(matrix, name=name, part=None)

    def vector(self, name: str, size: int) -> Vector:
        stored = self._stored_name(name)
        if stored is None:
            return self._model.vector(name, size)
        matrix = self._use(stored, 1, size)
        offset = np.float32(self._kind.offsets.get(name.removesuffix(".weight"), 0))
        return Vector(name, size, lambda: matrix.decode()[0] - offset)

    def _settings(self, file: GgufFile) -> Config:
        tower: Config = {key: file.need(f"clip.vision.{own}", int) for own, key in _SIZES.items()}
        if min(tower.values()) < 1:
            raise self._mismatch("one of the projector's sizes is zero")
        tower["layer_norm_eps"] = file.get("clip.vision.attention.layer_norm_epsilon", float)
        # Early converters swapped the names of an MLP's two matrices.
        up = self._tensors.use("v.blk.0.ffn_up.weight")
        self._is_swapped = up.shape[-1] != tower["hidden_size"]
        tower["intermediate_size"] = up.shape[-1] if self._is_swapped else up.shape[0]
        keys = ("image_mean", "image_std")
        processor = {key: file.need(f"clip.vision.{key}", np.ndarray).tolist() for key in keys}
        named = {"architectures": [self._kind.architecture]} if self._kind.architecture else {}
        return {"vision_config": tower, "image_processor": processor, **named}

    def _stored_name(self, name: str) -> str | None:
        """None if it is not the tower's."""
        if name in self._modules:
            return self._modules[name]
        module, _, kind = name.rpartition(".")
        layer = _LAYER.search(module)
        stored = self._modules.get(module) or self._modules.get(_LAYER.sub("*", module))
        if stored is None:
            return None
        if self._is_swapped:
            stored = re.sub(
                "up$|down$", lambda found: "up" if found[0] == "down" else "down", stored
            )
        return f"{stored.replace('*', layer[0]) if layer else stored}.{kind}"

    def _use(self, stored: str, outputs: int, inputs: int) -> Matrix:
        """A convolution's last dimensions are its inputs together."""
        tensor = self._tensors.use(stored)
        leading = (math.prod(tensor.shape[:cut]) for cut in range(len(tensor.shape)))
        if math.prod(tensor.shape) != outputs * inputs or outputs not in leading:
            raise misshapen(stored, tensor.path, tensor.shape, (outputs, inputs))
        return replace(tensor, shape=(outputs, inputs)).matrix()

    def _mismatch(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"{self.files[-1]} is not the projector of {self.files[0]}: {why}. "
            "Use the mmproj file that was published beside the model."
        )


def _computed(name: str, outputs: int, inputs: int, whole: Callable[[], Floats]) -> Matrix:
    """For a small matrix that is stored in another order."""

    def read(start: int, stop: int) -> Rows:
        return Rows(np.ascontiguousarray(whole().reshape(outputs, inputs)[start:stop]))

    return Matrix(name, outputs, inputs, Dense("float32"), read)
