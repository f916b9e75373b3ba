"""A model's config and tensors, under Hugging Face's names, whatever files they came in."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from selfright.ops.matrices import Linear, Matrix, Vector
from selfright.protocol.errors import CheckpointError
from selfright.weights.dummy import DummyWeights
from selfright.weights.files.contents import modification_times
from selfright.weights.files.layout import end_tokens, read_json, training_hint
from selfright.weights.files.stored import fingerprint
from selfright.weights.folder import FolderWeights
from selfright.weights.overrides import overridden

if TYPE_CHECKING:
    from selfright.weights.gguf.layout import GgufLayout
    from selfright.weights.gguf.model import GgufWeights
    from selfright.weights.gguf.projector import WithProjector

# ModelOpt keeps its settings in a file of their own, as the first GPTQ and AWQ checkpoints did.
_QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class Weights(Protocol):
    """One way of storing tensors. Making one checks its files, and reads no tensor."""

    @property
    def files(self) -> tuple[Path, ...]: ...

    def has(self, name: str) -> bool: ...

    def unused(self) -> list[str]: ...

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool) -> Matrix: ...

    def vector(self, name: str, size: int) -> Vector: ...


class Checkpoint:
    """`path` is a folder, a GGUF file or, for random weights, a config file alone.

    A folder's weight files are first looked at when a tensor is asked for, or by `check_files`.
    A GGUF file needs the families' layouts, which `models.registry.read_checkpoint` gives.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        load_format: str = "auto",
        hf_overrides: Mapping[str, Any] | None = None,
        gguf_layouts: Iterable[GgufLayout] = (),
    ) -> None:
        self.path = Path(path)
        self.load_format = load_format
        self._gguf: GgufWeights | WithProjector | None = None
        self._matrices: dict[tuple[str, int, int, bool], Matrix] = {}
        self.generation_config: dict[str, Any] = {}
        projector = (hf_overrides or {}).get("mmproj")
        if self.path.is_dir():
            config = self._read_folder()
        elif self.path.suffix == ".json":
            config = read_json(self.path)
        else:
            from selfright.weights.gguf.model import GgufWeights

            self._gguf = GgufWeights(self.path, gguf_layouts)
            if projector:
                from selfright.weights.gguf.projector import WithProjector

                self._gguf = WithProjector(self._gguf, Path(projector))
            config, self.generation_config = self._gguf.config, self._gguf.generation_config
        if projector and not self._gguf:
            raise CheckpointError(f"--mmproj goes with a GGUF file, and {self.path} is none.")
        fitting = ("gguf",) if self._gguf else ("safetensors", "pt")
        if load_format not in ("auto", "dummy", *fitting):
            raise CheckpointError(
                f"--load-format {load_format} does not fit {self.path}. Use --load-format auto."
            )
        self.stored_config, self.overrides = config, dict(hf_overrides or {})
        self.config = overridden(config, self.overrides)

    @property
    def end_tokens(self) -> list[int]:
        return end_tokens(self.config, self.generation_config, self.overrides)

    @property
    def files(self) -> tuple[Path, ...]:
        return self._weights.files

    def check_files(self) -> None:
        """Raises CheckpointError, naming the file, if one is missing, truncated or damaged."""
        _ = self._weights

    @cached_property
    def fingerprint(self) -> str | None:
        """Changes whenever the weights' files or the config do. Random weights have none."""
        return fingerprint(self._weights.files, self.config) if self._weights.files else None

    @cached_property
    def weight_files(self) -> dict[str, int]:
        """Each one's path and modification time."""
        return modification_times(self._weights.files)

    @property
    def local_fingerprint(self) -> str | None:
        """For a cache that all of a host's models share.

        Nix and image builders give every file one time, in whole seconds, and two fine-tunes may
        differ in no byte that the fingerprint samples. When each file was made tells them apart.
        """
        stats = [file.stat() for file in self._weights.files] if self.fingerprint else []
        made = "".join(f"-{stat.st_ctime_ns}" for stat in stats if not stat.st_mtime_ns % 10**9)
        return self.fingerprint and self.fingerprint + made

    def has(self, name: str) -> bool:
        """Whether the tensor is stored, plain or quantised. Random weights store nothing."""
        return self._weights.has(name)

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        """The same handle each time. `transposed` says that it is stored as [inputs, outputs].

        More dimensions are flattened: [experts, a, b] serves as [experts * a, b], or transposed as
        [experts * b, a], and a convolution's [a, b, c, d] as [a, b * c * d].
        """
        key = (name, outputs, inputs, transposed)
        if key not in self._matrices:
            self._matrices[key] = self._weights.matrix(*key)
        return self._matrices[key]

    def vector(self, name: str, size: int) -> Vector:
        return self._weights.vector(name, size)

    def linear(
        self, prefix: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False
    ) -> Linear:
        matrix = self.matrix(f"{prefix}.weight", outputs, inputs, transposed)
        return Linear(matrix, self.vector(f"{prefix}.bias", outputs) if bias else None)

    def check_all_used(self, ignore: Iterable[str] = ()) -> None:
        """Names the tensors that nobody asked for, but for those that match a glob pattern."""
        patterns = list(ignore)
        extra = [
            name
            for name in self._weights.unused()
            if not any(fnmatchcase(name, pattern) for pattern in patterns)
        ]
        if extra:
            shown = ", ".join(map(repr, extra[:5])) + (", ..." if len(extra) > 5 else "")
            raise CheckpointError(
                f"{self.path} holds {len(extra)} tensor(s) that the model has no use for: {shown}. "
                "Check that the config and --hf-overrides fit these weights."
            )

    @cached_property
    def _weights(self) -> Weights:
        if self.load_format == "dummy":
            return DummyWeights(self.config)
        if self._gguf:
            return self._gguf
        if not self.path.is_dir():
            raise CheckpointError(
                f"{self.path} is only a config. Give the model's folder, or --load-format dummy."
            )
        return FolderWeights(self.path, self.load_format, self.config)

    def _read_folder(self) -> dict[str, Any]:
        if not (self.path / "config.json").exists():
            hint = training_hint(self.path) or "Give the folder that holds it, or a GGUF file."
            raise CheckpointError(f"{self.path} has no config.json. {hint}")
        config = read_json(self.path / "config.json")
        if isinstance(config.get("thinker_config"), dict):  # as Qwen first published its ASR models
            config = config.pop("thinker_config") | config
        if (self.path / "generation_config.json").exists():
            self.generation_config = read_json(self.path / "generation_config.json")
        for name, method in _QUANTIZATION_FILES.items():
            if "quantization_config" not in config and (self.path / name).exists():
                options = read_json(self.path / name)
                config["quantization_config"] = {"quant_method": method} | options
        return config
