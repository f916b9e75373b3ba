"""The weights that recorded programs use: their native form, their size, and loading them."""

from __future__ import annotations

import functools
import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import numpy as np

from selfright.backends.cpu import native
from selfright.backends.cpu.disk_cache import DiskCache, why_not_mapped
from selfright.backends.cpu.kept_weights import KeptWeights
from selfright.backends.interface import BackendOptions
from selfright.ops.matrices import Affine, Coded, Dense, Format, Fp8, Matrix, Vector
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.system.host import format_bytes

_Format = native.module.Format
_CHUNK_WEIGHTS = 1 << 18  # read at a time: few enough to be still in cache when they are packed
_MOST_LOADERS = 8
_LEAST_WRITE_SECONDS, _MOST_WRITE_SECONDS = 5.0, 45.0  # a worker that is silent for 60 s is hung

# Where products of 16-bit integers beat those of floats. AMX multiplies bfloat16 faster still.
_PAIR_ISAS = ("avx2", "avxvnni", "avx512vnni", "avx512bf16")
TWELVE_BIT_ISAS = {Dense("bfloat16"): _PAIR_ISAS, Dense("float16"): (*_PAIR_ISAS, "amx")}
_ROTATION = 64  # inputs are padded to a multiple of this
_MOST_PADDING = 1 / 3  # with more, 12 bits would take more room than 16


class WeightStore:
    def __init__(self, device: Any, isa: str, options: BackendOptions) -> None:
        self._device = device
        self._isa = isa
        self._options = options
        self.exact = options.exact or options.exact_weights  # no matrix becomes 12-bit integers
        self.float_inputs = False  # nor is any multiplied by bfloat16 activations
        self._matrices: dict[Matrix, Any] = {}
        self._vectors: dict[Vector, Any] = {}
        # Dense weights that are only laid out anew load as fast from the checkpoint as from a
        # cache. These are the others.
        self._converted: set[Matrix] = set()
        # With `map_experts`, the system reads their pages as they are used, and may drop them.
        self._experts: set[Matrix] = set()
        self.expert_bytes = 0
        self.file: int | None = None  # in which the matrices are to outlast this process
        self.on_damage: Callable[[], None] = lambda: None  # to those that it finds there

    def matrix(self, matrix: Matrix) -> Any:
        if matrix not in self._matrices:
            self._matrices[matrix] = self._empty(matrix)
        return self._matrices[matrix]

    def add_experts(self, matrices: Iterable[Matrix]) -> None:
        new = {*matrices} - self._experts
        self._experts |= new
        self.expert_bytes += self._bytes_of(new)

    def _empty(self, matrix: Matrix) -> Any:
        try:
            source, layout = _source_layout(matrix.format, matrix.inputs)
            in_memory = self._format_in_memory(matrix, source)
            empty = native.module.Matrix(
                matrix.name, matrix.outputs, matrix.inputs, layout, in_memory
            )
        except ValueError as error:
            raise CheckpointError(f"{matrix.name} cannot be used: {error}") from None
        empty.float_inputs = self.float_inputs
        if in_memory != source or not isinstance(matrix.format, Dense):
            self._converted.add(matrix)
        return empty

    def vector(self, vector: Vector) -> Any:
        if vector not in self._vectors:
            self._vectors[vector] = native.module.Vector(vector.size)
        return self._vectors[vector]

    def expected_bytes(self) -> int:
        """In memory."""
        matrices: int = sum(stored.expected_bytes for stored in self._matrices.values())
        mapped = self.expert_bytes if self._options.map_experts else 0
        return matrices - mapped + sum(4 * vector.size for vector in self._vectors)

    def _bytes_of(self, matrices: Iterable[Matrix]) -> int:
        return sum(self._matrices[matrix].expected_bytes for matrix in matrices)

    def load(self, on_progress: Callable[[int, int], None] | None) -> None:
        total = self.expected_bytes() + (self.expert_bytes if self._options.map_experts else 0)
        done = 0
        for vector, stored in self._vectors.items():
            stored.fill(vector.read())
            done += 4 * vector.size
            self._advance()

        options = self._options
        variant = (
            f"{native.build_identity()} {self._isa} {options.quantization} {options.pack_weights} "
            f"{options.exact} {self.exact} {len(self._matrices)}"
        )
        keys = {matrix: f"{index} {matrix.name}" for index, matrix in enumerate(self._matrices)}
        threads = min(options.threads, _MOST_LOADERS)
        disk = None
        if options.map_experts and self._experts:
            on_disk = {matrix: key for matrix, key in keys.items() if matrix in self._experts}
            keys = {matrix: key for matrix, key in keys.items() if matrix not in on_disk}
            report = on_progress or (lambda done, total: None)
            self._map(on_disk, f"{variant} experts", threads, lambda size: report(size, total))
            done += self.expert_bytes
        else:
            disk = DiskCache.open(
                options.fingerprint, variant, options.model_path, options.quantization
            )
        kept = None
        if self.file is not None:
            kept = KeptWeights(self.file, f"{variant} {[*keys.values()]}", len(keys))
            if found := kept.adopt(threads, self._advance, self.on_damage):
                for matrix, data in zip(keys, found, strict=True):
                    self._matrices[matrix].map(data)
                    _set_order(self._matrices[matrix], matrix)
                return
            kept = kept if kept.begin() else None
        arenas: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(threads):
            arenas.put(kept.arena() if kept else native.module.Arena())

        def load_one(number: int, matrix: Matrix) -> int:
            arena = arenas.get_nowait()
            try:
                self._load_matrix(matrix, arena, disk, keys[matrix])
                if kept:
                    kept.note(number, arena, self._matrices[matrix].data())
            finally:
                arenas.put(arena)
            return int(self._matrices[matrix].expected_bytes)

        started = time.monotonic()
        pool = ThreadPoolExecutor(threads, "load")
        try:
            for future in as_completed([pool.submit(load_one, *each) for each in enumerate(keys)]):
                done += future.result()
                if on_progress:
                    on_progress(done, total)
        finally:
            pool.shutdown(cancel_futures=True)
        if kept:
            kept.finish()
        if on_progress and not keys:
            on_progress(done, total)
        if disk:
            converted = {
                key: [self._matrices[matrix].data()]
                for matrix, key in keys.items()
                if matrix in self._converted
            }
            seconds = time.monotonic() - started
            # A short script would end the worker before the file was whole. Writing usually takes
            # a fraction of the time that converting did; on a slow disk it goes on while we serve.
            if writer := disk.keep(converted, seconds):
                writer.join(min(_LEAST_WRITE_SECONDS + seconds, _MOST_WRITE_SECONDS))

    def _map(
        self, keys: Mapping[Matrix, str], variant: str, threads: int, report: Callable[[int], None]
    ) -> None:
        options, size = self._options, self.expert_bytes
        fingerprint = options.fingerprint or f"random {uuid.uuid4()}"
        disk = DiskCache.open(fingerprint, variant, options.model_path, options.quantization, True)
        try:
            if disk is None:
                raise OSError(why_not_mapped(size))
            if not self._map_all(keys, disk):
                disk.write_and_map(self._one_by_one(keys, threads, report), size)
                if not options.fingerprint:
                    disk.remove()
                if not self._map_all(keys, disk):
                    raise OSError("what was written reads back differently")
        except OSError as error:
            raise ConfigError(
                f"The experts do not fit in memory, and their {format_bytes(size)} cannot be kept "
                f"on disk: {error}. Set SELFRIGHT_CACHE_DIR to a folder with room for them."
            ) from None

    def _map_all(self, keys: Mapping[Matrix, str], disk: DiskCache) -> bool:
        for matrix, key in keys.items():
            if (data := disk.map(key)) is None:
                return False
            self._matrices[matrix].map(np.frombuffer(data, np.uint8))
            _set_order(self._matrices[matrix], matrix)
            self._advance()
        return True

    def _one_by_one(
        self, keys: Mapping[Matrix, str], threads: int, report: Callable[[int], None]
    ) -> Iterator[tuple[str, Any]]:
        """Each one's bytes. Only a few are in memory at a time."""

        def converted(matrix: Matrix) -> tuple[str, Any]:
            stored = self._empty(matrix)
            self._convert(matrix, stored, native.module.Arena())
            return keys[matrix], stored.data()

        matrices, done, few = list(keys), 0, 4 * threads
        with ThreadPoolExecutor(threads, "load") as pool:
            for first in range(0, len(matrices), few):
                yield from pool.map(converted, matrices[first : first + few])
                done += self._bytes_of(matrices[first : first + few])
                report(done)

    def _load_matrix(self, matrix: Matrix, arena: Any, disk: DiskCache | None, key: str) -> None:
        stored = self._matrices[matrix]
        _set_order(stored, matrix)

        def allocate(sizes: Sequence[int]) -> list[Any]:
            return [stored.reserve(arena, sum(sizes))]

        if disk and matrix in self._converted and disk.read(key, allocate):
            stored.adopt()
            self._advance()
        else:
            self._convert(matrix, stored, arena)

    def _convert(self, matrix: Matrix, stored: Any, arena: Any) -> None:
        panel = native.module.PANEL
        chunk = panel * max(1, _CHUNK_WEIGHTS // (panel * matrix.inputs))
        for start in range(0, matrix.outputs, chunk):
            rows = matrix.read(start, min(start + chunk, matrix.outputs))
            factors = () if rows.factors is None else (rows.factors.reshape(len(rows.values), -1),)
            try:
                stored.append(self._device, arena, rows.values, rows.scales, rows.offsets, *factors)
            except ValueError as error:
                raise CheckpointError(str(error)) from None
            self._advance()

    def _advance(self) -> None:
        if self._options.progress:
            self._options.progress.advance()

    def _format_in_memory(self, matrix: Matrix, source: Any) -> Any:
        if self._options.quantization and matrix.min_bits:
            bits = max(matrix.min_bits, 4 if self._options.quantization == "int4" else 8)
            # Integers that are already this narrow could only lose by being quantised again.
            if not (isinstance(matrix.format, Affine | Coded) and matrix.format.bits <= bits):
                return _Format.rotated4 if bits == 4 else _Format.rotated8
        if self._takes_twelve_bits(matrix):
            return _Format.rotated12
        if source == _Format.bfloat16 and self._options.pack_weights:
            return _Format.packed_bfloat16
        return source

    def _takes_twelve_bits(self, matrix: Matrix) -> bool:
        return (
            not self.exact
            and matrix.min_bits is not None
            and isinstance(matrix.format, Dense)
            and self._isa in TWELVE_BIT_ISAS.get(matrix.format, ())
            and -matrix.inputs % _ROTATION <= _MOST_PADDING * matrix.inputs
        )


def _set_order(stored: Any, matrix: Matrix) -> None:
    if matrix.input_order:
        stored.set_order(matrix.input_order().tolist())


@functools.lru_cache(maxsize=256)  # a model's thousands of experts share a few
def _source_layout(format: Format, inputs: int) -> tuple[Any, Any]:
    """The checkpoint's format, and its layout."""
    layout = native.module.Layout
    if isinstance(format, Coded):
        scale = native.module.ScaleType[format.scale]
        coding = (format.levels, format.group, scale, format.span, format.half_factors)
        return _Format.coded, layout(inputs, *coding)
    if isinstance(format, Dense):
        source, group, compact = _Format[format.dtype], inputs, False
    elif isinstance(format, Fp8):
        source, group, compact = _Format.fp8, format.group, False
    else:
        source, group, compact = _Format[f"affine{format.bits}"], format.group, format.compact
    return source, layout(source, inputs, group, compact)
