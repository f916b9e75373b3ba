"""Reads a config's quantization_config: the many spellings become one checked description."""

from __future__ import annotations

import re
from typing import Any, Literal

from selfright.protocol.errors import CheckpointError
from selfright.weights.quantized.schemes import Quantization, Schemes

METHODS = ("fp8", "awq", "gptq", "compressed-tensors", "mxfp4", "modelopt")

_FOUR_BIT_FLOATS = {"mxfp4": Quantization("mxfp4", 4, 32), "nvfp4": Quantization("nvfp4", 4, 16)}
# By ModelOpt's quant_algo. Those of one scheme differ only in what they do to activations.
_MODELOPT = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Quantization("fp8")),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _FOUR_BIT_FLOATS["nvfp4"]),
}


def quantization_options(config: dict[str, Any]) -> Any:
    return (
        config.get("quantization_config")
        or config.get("compression_config")
        or (config.get("text_config") or {}).get("quantization_config")
    )


def parse_quantization(config: dict[str, Any]) -> Schemes | None:
    """None if the weights are floats."""
    try:
        options = quantization_options(config)
        return _parse(options) if options else None
    except (AttributeError, KeyError, TypeError, IndexError, re.error) as error:
        raise CheckpointError(
            f"quantization_config is malformed ({type(error).__name__}: {error}). "
            "Compare it with the model's published config.json."
        ) from None


def _parse(options: dict[str, Any]) -> Schemes | None:
    method = str(options.get("quant_method")).lower().replace("_", "-")
    if method.startswith("modelopt") or (method == "none" and "quant_algo" in options):
        method, options = "modelopt", options.get("quantization") or options
    if method == "bitsandbytes" or options.get("load_in_4bit") or options.get("load_in_8bit"):
        raise CheckpointError(
            f"quantization_config has quant_method 'bitsandbytes', and Selfright reads only "
            f"{', '.join(METHODS)}. Use an unquantised checkpoint. If QLoRA was merged into "
            "floats and left this behind, pass --hf-overrides '{\"quantization_config\": null}'."
        )
    _require("quant_method", method, METHODS)
    names = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
    skipped = [str(entry) for name in names for entry in options.get(name) or ()]
    if method == "compressed-tensors":
        return _parse_compressed(options, skipped)
    if method == "modelopt":
        return _parse_modelopt(options, skipped)
    return Schemes(_only_scheme(method, options), skipped)


def _only_scheme(method: str, options: dict[str, Any]) -> Quantization:
    if method == "mxfp4":
        return _FOUR_BIT_FLOATS[method]
    if method == "fp8":
        _require("fmt", options.get("fmt", "e4m3"), ("e4m3", "float8_e4m3fn"))
        _require("expert_dtype", options.get("expert_dtype") or "fp8", ("fp8",))
        outputs, inputs = _block(options.get("weight_block_size"))
        return Quantization("fp8", 8, inputs, outputs)

    group = _group(options.get("group_size", options.get("q_group_size", 128)))
    bits = options.get("bits", options.get("w_bit", 4))
    if method == "awq":
        _require("bits", bits, (4,))
        version = options.get("version") or options.get("format") or "gemm"
        _require("version", str(version).lower(), ("gemm",))
        return Quantization("awq", 4, group)
    _require("bits", bits, (4, 8))
    version = options.get("checkpoint_format") or options.get("format") or "gptq"
    _require("checkpoint_format", version, ("gptq", "gptq_v2"))
    _require("dynamic", any(rule[:2] != "-:" for rule in options.get("dynamic") or ()), (False,))
    _require("is_marlin_format", bool(options.get("is_marlin_format")), (False,))
    act_order = group is not None and bool(options.get("desc_act", True))
    symmetric = None if options.get("sym") is None else bool(options["sym"])
    return Quantization("gptq", bits, group, 1, act_order, version == "gptq", symmetric)


def _parse_modelopt(options: dict[str, Any], skipped: list[str]) -> Schemes | None:
    def scheme_of(layer: dict[str, Any]) -> Quantization:
        algorithm = str(layer["quant_algo"]).upper()
        _require("quant_algo", algorithm, tuple(_MODELOPT))
        scheme = _MODELOPT[algorithm]
        if scheme.group:
            _require("group_size", layer.get("group_size") or scheme.group, (scheme.group,))
        return scheme

    if options["quant_algo"] is None:  # it quantises only the cache
        return None
    if options["quant_algo"] != "MIXED_PRECISION":
        return Schemes(scheme_of(options), skipped)
    targets: dict[Quantization, list[str]] = {}
    for module, layer in options["quantized_layers"].items():
        targets.setdefault(scheme_of(layer), []).append(module)
    return Schemes(None, skipped, targets)


def _parse_compressed(options: dict[str, Any], skipped: list[str]) -> Schemes | None:
    sparsity = (options.get("sparsity_config") or {}).get("format", "dense")
    _require("sparsity_config.format", sparsity, ("dense",))
    _require("transform_config", bool(options.get("transform_config")), (False,))
    targets: dict[Quantization, list[str]] = {}
    for group in (options.get("config_groups") or {}).values():
        if group.get("weights") is not None:  # or it quantises only activations, or the cache
            scheme = _compressed(group["weights"], group.get("format") or options.get("format"))
            targets.setdefault(scheme, []).extend(group.get("targets") or ())
    if not targets:
        return None
    if len(targets) == 1:
        return Schemes(next(iter(targets)), skipped)
    usual = [scheme for scheme, named in targets.items() if "Linear" in named]
    if len(usual) > 1:
        raise CheckpointError(
            f"quantization_config has {len(usual)} different weight schemes whose target is "
            "Linear, and only one can hold. Compare it with the model's published config.json."
        )
    return Schemes(usual[0] if usual else None, skipped, targets)


def _compressed(weights: dict[str, Any], stored_as: Any) -> Quantization:
    kinds = ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack")
    _require("format", stored_as, tuple(f"{kind}-quantized" for kind in kinds))
    bits, symmetric = weights.get("num_bits", 8), bool(weights.get("symmetric", True))
    if scheme := _FOUR_BIT_FLOATS.get(stored_as.partition("-")[0]):
        _require("num_bits", bits, (4,))
        _require("group_size", weights.get("group_size"), (scheme.group,))
        _require("symmetric", symmetric, (True,))
        return scheme
    packed = stored_as == "pack-quantized"
    _require("num_bits", bits, (4, 8) if packed else (8,))
    if weights.get("type") == "float":
        outputs, inputs = _block(weights.get("block_structure"))
        return Quantization("fp8", 8, inputs or _group(weights.get("group_size")), outputs)
    layout: Literal["packed", "int8"] = "packed" if packed else "int8"
    act_order = weights.get("actorder") in (True, "group", "dynamic")
    group = _group(weights.get("group_size"))
    return Quantization(layout, bits, group, 1, act_order, False, symmetric)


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
