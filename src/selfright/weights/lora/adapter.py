"""A PEFT LoRA adapter: read from its folder, checked against its base, and cut to each matrix."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from selfright.ops.matrices import Dense, LowRank, Matrix, Rows
from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    not_an_adapter,
    read_json,
)
from selfright.weights.files.stored import DENSE, StoredTensor, fingerprint
from selfright.weights.folder import read_tensors
from selfright.weights.lora.keys import unknown_keys, why_unusable

if TYPE_CHECKING:
    from selfright.weights.checkpoint import Checkpoint

_SAVED_BASE = re.compile(r"(?:base_model\.model\.)?(.+)\.base_layer\.weight")
_HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_OF_EMBEDDINGS = re.compile(
    r"(?:base_model\.model\.)?((?:.+\.)?(?:embed_tokens|wte|word_embeddings))"
    r"\.(?:lora_embedding_([AB])(?:\.\w+)?|base_layer\.weight)"
)
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h)\.(\d{1,9})\.(.+)")
# Names, with a wildcard or two: an adapter's own regular expression could take for ever.
_PLAIN_PATTERN = re.compile(r"[\w.\\^$-]{0,200}(?:\*[\w.\\$-]{0,200}){0,2}")

_COMPARED_ROWS = 1024  # at a time

_Place = tuple[int | None, str]  # a layer's number, and the module in it
_EMBEDDINGS: _Place = (None, "")  # apart from the head's, even if the two are tied


class _Target(NamedTuple):
    module: str
    down: StoredTensor
    up: StoredTensor
    scale: float


class LoraAdapter:
    """Making one checks its files and settings, and reads no tensor.

    Whatever does not fit raises CheckpointError: here, in `update_for`, or in `check_all_used`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], base: Checkpoint | None, max_rank: int
    ) -> None:
        self.folder = Path(folder)
        paths = (self.folder / name for name in ADAPTER_WEIGHTS)
        weights = next((path for path in paths if os.path.isfile(path)), None)
        if weights is None or not os.path.isfile(self.folder / ADAPTER_CONFIG):
            raise not_an_adapter(self.folder)
        self._config = read_json(self.folder / ADAPTER_CONFIG)
        if reason := why_unusable(self._config):
            raise self._refusal(reason)
        self.unknown_keys = unknown_keys(self._config)
        self._saved_bases: dict[_Place, StoredTensor] = {}
        self._targets = self._pair(read_tensors(weights))
        self._asked: set[_Place] = set()
        self.fingerprint = fingerprint([weights], self._config)
        self.rank = max(target.down.shape[0] for target in self._targets.values())
        if self.rank > max_rank:
            raise self._refusal(
                f"its rank is {self.rank}, and --max-lora-rank is {max_rank}", "Raise that limit."
            )
        if base is not None:
            self._check_depth(base.config.get("text_config") or base.config)

    def update_for(self, matrix: Matrix) -> LowRank | None:
        """For a checkpoint's matrix, or for any slice or shard of one."""
        return self._update(_place(matrix.origin.tensor.removesuffix(".weight")), matrix)

    @property
    def changes_embeddings(self) -> bool:
        return _EMBEDDINGS in self._targets

    def embedding_update(self, table: Matrix) -> LowRank:
        """If it changes them. As in PEFT, this does not reach a head that is tied to the table."""
        update = self._update(_EMBEDDINGS, table)
        assert update is not None
        return update

    def _update(self, place: _Place, matrix: Matrix) -> LowRank | None:
        part = matrix.origin
        self._asked.add(place)
        if (target := self._targets.get(place)) is None:
            return None
        shape = (target.up.shape[0], target.down.shape[1])
        if place == _EMBEDDINGS:  # to PEFT, the tokens are a table's inputs
            shape = shape[::-1]
        if shape != part.shape:
            raise self._misfit(
                f"its {target.module} is {list(shape)}, the base's {list(part.shape)}"
            )
        if (saved := self._saved_bases.get(place)) and not _is_copy(saved, matrix):
            raise self._refusal(f"its {saved.name} differs from the base's, and would replace it")
        down = target.down.floats().reshape(target.down.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            up = target.up.floats().reshape(target.up.shape) * np.float32(target.scale)
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise self._refusal(f"its {target.module} holds NaN or infinity", "Train it again.")
        if place == _EMBEDDINGS:
            down, up = up.T, down.T
        return LowRank(down.take(part.inputs, axis=1), up.take(part.outputs, axis=0))

    def check_all_used(self, sharded: bool = False) -> None:
        """After `update_for` has seen every matrix. A shard answers only for its own layers."""
        layers = {layer for layer, _ in self._asked}
        for place, target in self._targets.items():
            if place not in self._asked and (place[0] in layers or not sharded):
                raise self._misfit(
                    f"it changes {target.module}, which the base lacks or cannot adapt"
                )

    def _pair(self, tensors: list[StoredTensor]) -> dict[_Place, _Target]:
        halves: dict[str, dict[str, StoredTensor]] = {}
        places: dict[str, _Place] = {}
        for tensor in tensors:
            table = _OF_EMBEDDINGS.fullmatch(tensor.name)
            if saved := _SAVED_BASE.fullmatch(tensor.name):  # as PEFT does with an output head
                tensor.check_dtype(*DENSE)
                self._saved_bases[_EMBEDDINGS if table else _place(saved[1])] = tensor
                continue
            found = table or _HALF.fullmatch(tensor.name)
            if found is None or _is_in_tower(tensor.name):
                raise self._refusal(
                    f"its tensor {tensor.name!r} is no update to the language model's linear "
                    "layers or token embeddings"
                )
            tensor.check_dtype(*DENSE)
            halves.setdefault(found[1], {})[found[2]] = tensor
            places[found[1]] = _EMBEDDINGS if table else _place(found[1])
        targets = {}
        for module, pair in halves.items():
            shapes = [pair[half].shape for half in "AB" if half in pair]
            if [len(shape) for shape in shapes] != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
                raise self._refusal(f"{module!r} lacks a lora_A and a lora_B of one rank")
            if places[module] in targets:
                raise self._refusal(f"it has two updates for {module!r}")
            rank = shapes[0][0]
            divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
            scale = self._alpha(module) / divisor
            targets[places[module]] = _Target(module, pair["A"], pair["B"], scale)
        for place in self._saved_bases.keys() - targets.keys():
            raise self._refusal(f"its tensor {self._saved_bases[place].name!r} has no update")
        if not targets:
            raise self._refusal("it holds no tensors", "Save it again.")
        return targets

    def _alpha(self, module: str) -> float:
        alpha = self._config.get("lora_alpha", 8)
        try:
            for pattern, value in (self._config.get("alpha_pattern") or {}).items():
                if not _PLAIN_PATTERN.fullmatch(pattern):
                    raise ValueError(f"{pattern!r} is more than a name with wildcards")
                if re.match(rf"(.*\.)?({pattern})$", module[-200:]):
                    return float(value)
            return float(alpha)
        except (AttributeError, TypeError, ValueError, OverflowError, re.error) as error:
            raise self._refusal(f"its lora_alpha or alpha_pattern is unusable ({error})") from None

    def _check_depth(self, base: dict[str, Any]) -> None:
        depth = base.get("num_hidden_layers") or base.get("n_layer")
        deepest = max(layer or 0 for layer, _ in self._targets)
        if isinstance(depth, int) and deepest >= depth:
            raise self._misfit(f"it changes layer {deepest}, and the base has {depth} layers")

    def _misfit(self, reason: str) -> CheckpointError:
        trained_on = self._config.get("base_model_name_or_path")
        named = f", {trained_on!r}" if trained_on else ""
        return self._refusal(reason, f"Serve it on the model that it was trained on{named}.")

    def _refusal(
        self, reason: str, advice: str = "Merge it into its base, and serve the result."
    ) -> CheckpointError:
        return CheckpointError(f"The adapter in {self.folder} cannot be used: {reason}. {advice}")


def _is_copy(saved: StoredTensor, matrix: Matrix) -> bool:
    """But for rounding: the two may be stored at different precisions."""
    part = matrix.origin
    if saved.shape != part.shape:
        return False
    outputs, inputs = part.shape
    whole = Matrix(
        saved.name, outputs, inputs, DENSE[saved.dtype], lambda a, b: Rows(saved.rows(a, b, inputs))
    )
    for start in range(0, matrix.outputs, _COMPARED_ROWS):
        rows = np.asarray(part.outputs[start : start + _COMPARED_ROWS])
        first, last = int(rows.min()), int(rows.max())
        theirs = whole.decode(first, last + 1)[rows - first]
        wanted = theirs.take(part.inputs, axis=1)
        if isinstance(matrix.format, Dense):  # half a step of bfloat16, or float16's least
            allowed = np.abs(wanted) / 256 + 2**-24
        else:  # a step of four bits
            allowed = np.abs(theirs).max(axis=1, keepdims=True) / 7
        error = np.abs(matrix.decode(start, start + len(rows)) - wanted)
        if not (error <= allowed).all():
            return False
    return True


def _is_in_tower(name: str) -> bool:
    return "visual." in name or "vision_" in name


def _place(module: str) -> _Place:
    """PEFT names modules as transformers holds them, and checkpoints nest them in other ways."""
    if _is_in_tower(module):
        return None, module
    if found := _IN_LAYER.search(module):
        return int(found[1]), found[2]
    name = module.rpartition(".")[2]
    # Only linear layers come here, so an embedding table here is a tied output head.
    return None, "lm_head" if name in ("embed_tokens", "wte") else name
