"""Reads a config's quantization_config: the many spellings become one checked description."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal

from selfright.ops.matrices import Affine, Fp8
from selfright.protocol.errors import CheckpointError

METHODS = ("fp8", "awq", "gptq", "compressed-tensors")


@dataclass(frozen=True)
class Quantization:
    # "int8" and "packed" are compressed-tensors' int-quantized and pack-quantized.
    layout: Literal["fp8", "awq", "gptq", "int8", "packed"]
    bits: Literal[4, 8] = 8
    group: int | None = None  # inputs that share a scale; None for all of them
    block_outputs: int = 1  # outputs that share a scale
    act_order: bool = False  # a group's inputs are scattered, as an index tensor says
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus one
    skipped: tuple[str, ...] = ()  # modules left as floats: parts of names, or "re:" patterns
    symmetric: bool | None = None  # the zero point is the middle level; None if it is not stated

    def format(self, inputs: int, compact: bool) -> Fp8 | Affine:
        group = min(self.group or inputs, inputs)
        return Fp8(group) if self.layout == "fp8" else Affine(self.bits, group, compact)

    def skips(self, module: str) -> bool:
        return any(
            re.match(entry[3:], module)
            if entry.startswith("re:")
            else f".{entry}." in f".{module}."
            for entry in self.skipped
        )


def quantization_options(config: dict[str, Any]) -> Any:
    return (
        config.get("quantization_config")
        or config.get("compression_config")
        or (config.get("text_config") or {}).get("quantization_config")
    )


def parse_quantization(config: dict[str, Any]) -> Quantization | None:
    """None if the weights are floats."""
    try:
        options = quantization_options(config)
        return _parse(options) if options else None
    except (AttributeError, KeyError, TypeError, IndexError) as error:
        raise CheckpointError(
            f"quantization_config is malformed ({type(error).__name__}: {error}). "
            "Compare it with the model's published config.json."
        ) from None


def _parse(options: dict[str, Any]) -> Quantization | None:
    method = str(options.get("quant_method")).lower().replace("_", "-")
    if method == "bitsandbytes" or options.get("load_in_4bit") or options.get("load_in_8bit"):
        raise CheckpointError(
            f"quantization_config has quant_method 'bitsandbytes', and Selfright reads only "
            f"{', '.join(METHODS)}. Use an unquantised checkpoint. If QLoRA was merged into "
            "floats and left this behind, pass --hf-overrides '{\"quantization_config\": null}'."
        )
    _require("quant_method", method, METHODS)
    names = ("modules_to_not_convert", "ignored_layers", "ignore")
    skipped = tuple(str(entry) for name in names for entry in options.get(name) or ())
    if method == "compressed-tensors":
        return _parse_compressed(options, skipped)
    if method == "fp8":
        _require("fmt", options.get("fmt", "e4m3"), ("e4m3",))
        outputs, inputs = _block(options.get("weight_block_size"))
        return Quantization("fp8", 8, inputs, outputs, skipped=skipped)

    group = _group(options.get("group_size", options.get("q_group_size", 128)))
    bits = options.get("bits", options.get("w_bit", 4))
    if method == "awq":
        _require("bits", bits, (4,))
        version = options.get("version") or options.get("format") or "gemm"
        _require("version", str(version).lower(), ("gemm",))
        return Quantization("awq", 4, group, skipped=skipped)
    _require("bits", bits, (4, 8))
    version = options.get("checkpoint_format") or options.get("format") or "gptq"
    _require("checkpoint_format", version, ("gptq", "gptq_v2"))
    _require("dynamic", any(rule[:2] != "-:" for rule in options.get("dynamic") or ()), (False,))
    _require("is_marlin_format", bool(options.get("is_marlin_format")), (False,))
    act_order = group is not None and bool(options.get("desc_act", True))
    symmetric = None if options.get("sym") is None else bool(options["sym"])
    return Quantization("gptq", bits, group, 1, act_order, version == "gptq", skipped, symmetric)


def _parse_compressed(options: dict[str, Any], skipped: tuple[str, ...]) -> Quantization | None:
    sparsity = (options.get("sparsity_config") or {}).get("format", "dense")
    _require("sparsity_config.format", sparsity, ("dense",))
    _require("transform_config", bool(options.get("transform_config")), (False,))
    found = []
    for scheme in (options.get("config_groups") or {}).values():
        weights = scheme.get("weights")
        if weights is None:  # it quantises only activations, or the cache
            continue
        stored_as = scheme.get("format") or options.get("format")
        formats = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
        _require("format", stored_as, formats)
        bits = weights.get("num_bits", 8)
        packed = stored_as == "pack-quantized"
        _require("num_bits", bits, (4, 8) if packed else (8,))
        if weights.get("type") == "float":
            outputs, inputs = _block(weights.get("block_structure"))
            group = inputs or _group(weights.get("group_size"))
            found.append(Quantization("fp8", 8, group, outputs, skipped=skipped))
        else:
            layout: Literal["packed", "int8"] = "packed" if packed else "int8"
            group = _group(weights.get("group_size"))
            act_order = weights.get("actorder") in (True, "group", "dynamic")
            symmetric = bool(weights.get("symmetric", True))
            found.append(Quantization(layout, bits, group, 1, act_order, False, skipped, symmetric))
    if not found:
        return None
    if len(set(found)) > 1:
        raise CheckpointError(
            f"quantization_config has {len(set(found))} different weight schemes in config_groups, "
            "and Selfright reads checkpoints with one. Use another checkpoint of this model."
        )
    return found[0]


def _require(field: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        raise CheckpointError(
            f"quantization_config has {field} {value!r}, and Selfright reads only "
            f"{', '.join(map(str, known))}. Use an unquantised checkpoint, with "
            "--quantization int8 or int4 if memory is short."
        )


def _group(size: object) -> int | None:
    if size is None or size == -1:
        return None
    if type(size) is not int or size <= 0 or size % 16:
        raise CheckpointError(
            f"quantization_config has a group or block size of {size!r}, and Selfright reads only "
            "multiples of 16, or -1. Use another checkpoint of this model."
        )
    return size


def _block(size: Any) -> tuple[int, int | None]:
    if not size:
        return 1, None
    outputs = 1 if size[0] == 1 else _group(size[0]) or 1
    return outputs, _group(size[1])
