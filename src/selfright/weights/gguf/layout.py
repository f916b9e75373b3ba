"""What a family says about its GGUF files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from selfright.ops.matrices import Matrix


class StoredLayer(Protocol):
    """One layer's tensors, by their names in the file after "blk.N."."""

    @property
    def config(self) -> Mapping[str, Any]: ...

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> Matrix:
        """With all but the last dimension flattened into the outputs."""


Restorer = Callable[[StoredLayer], Matrix]


@dataclass(frozen=True)
class GgufLayout:
    """How llama.cpp's converter renames and changes a family's checkpoints, for us to undo."""

    architecture: str  # the file's general.architecture
    model_type: str
    # transformers' modules, or tensors that are no module's weight or bias, and their names in the
    # file. "*" is a layer's number. All of a layer's experts are one tensor there, so an expert's
    # number is left out.
    modules: Mapping[str, str]
    # The family's own metadata, after "ARCHITECTURE.", and their keys in config.json. A key that
    # starts with "_" is only for `implied`, as is "_tensors", which has the file's by name.
    settings: Mapping[str, str] = field(default_factory=dict)
    # From the config so far, the keys that no file holds because llama.cpp knows them.
    implied: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda config: {}
    # Modules in which the two halves of each head are interleaved.
    interleaved: tuple[str, ...] = ()
    norm_offset: float = 0.0  # added to the weights of each module whose name ends with the next
    offset_norms: str = "norm"
    # Tensors that the converter changes in any other way, and what makes each again.
    restored: Mapping[str, Restorer] = field(default_factory=dict)
    other_architectures: tuple[str, ...] = ()
    spare: tuple[str, ...] = ()  # globs of the file's tensors that the model may leave unused
