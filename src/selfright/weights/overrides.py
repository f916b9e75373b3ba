"""Applies --hf-overrides, so that an override wins whichever spelling the config itself uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from selfright.protocol.errors import ConfigError

_NESTED = ("text_config", "vision_config")
# What a multimodal config states of the whole model, and not of its language model.
_OUTER = frozenset(
    {
        *("architectures", "model_type", "quantization_config", "compression_config", *_NESTED),
        *("image_token_id", "min_pixels", "max_pixels"),
    }
)
_ROPE_SPELLINGS = ("rope_parameters", "rope_scaling")
_KIND_KEYS = ("rope_type", "type")
_ORIGINAL = "original_max_position_embeddings"
_BESIDE_ROPE = ("rope_theta", "partial_rotary_factor")  # older configs keep these outside it
_OF_ANY_KIND = (*_BESIDE_ROPE, "mrope_section", "mrope_interleaved")
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"

Config = dict[str, Any]


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Nested model configs and ropes are updated. Any other value is replaced whole."""
    overrides = dict(overrides)
    text = overrides.pop("text_config") if isinstance(overrides.get("text_config"), dict) else {}
    if not isinstance(config.get("text_config"), dict):
        return _updated(config, overrides | text)
    inward = {key: value for key, value in overrides.items() if key not in _OUTER}
    # Keys that the outer config repeats take the inner one's value, or they would hide it.
    outward = {key: value for key, value in text.items() if key in config and key not in _OUTER}
    inner = _updated(_updated(config["text_config"], inward), text)
    return _updated(config | {"text_config": inner}, overrides | outward)


def _updated(config: Config, overrides: Config) -> Config:
    merged = config | overrides
    for key in _NESTED:
        if isinstance(config.get(key), dict) and isinstance(overrides.get(key), dict):
            merged[key] = _updated(config[key], overrides[key])
    spelled = [each.get(key) for each in (config, overrides) for key in _ROPE_SPELLINGS]
    touched = overrides.keys() & {*_ROPE_SPELLINGS, *_BESIDE_ROPE, "rope_local_base_freq"}
    if touched and all(isinstance(rope, dict | None) for rope in spelled):
        rope = _merged_rope(config, overrides)
        merged = {key: value for key, value in merged.items() if key not in _ROPE_SPELLINGS}
        older = overrides.get("rope_scaling") and _LOCAL not in rope
        merged["rope_scaling" if older else "rope_parameters"] = rope  # as errors should name it
        if _ORIGINAL in config and _ORIGINAL not in overrides:  # this place is read first
            given: list[Any] = [overrides.get(key) or {} for key in _ROPE_SPELLINGS]
            if any(_ORIGINAL in each.get(_GLOBAL, each) for each in given):
                merged[_ORIGINAL] = rope.get(_GLOBAL, rope)[_ORIGINAL]
    return merged


def _merged_rope(config: Config, overrides: Config) -> Config:
    ropes = _by_layer(config.get("rope_parameters") or {})
    if older := config.get("rope_scaling"):
        ropes[_GLOBAL] = _only(ropes.get(_GLOBAL, {}), _OF_ANY_KIND) | older
    changes = [{_GLOBAL: _only(overrides, _BESIDE_ROPE)}]
    if "rope_local_base_freq" in overrides:
        changes.append({_LOCAL: {"rope_theta": overrides["rope_local_base_freq"]}})
    for key in filter(overrides.__contains__, _ROPE_SPELLINGS):
        changes.append(_by_layer(overrides[key] or {"rope_type": "default"}))
    for change in changes:
        for layers, given in change.items():
            ropes[layers] = _changed(ropes.get(layers, {}), given)
    return ropes if _LOCAL in ropes else ropes[_GLOBAL]


def _by_layer(rope: Config) -> Config:
    """Gemma 3 has one rope for each kind of layer. A rope that names none is the global one."""
    layered = {key: rope[key] for key in (_GLOBAL, _LOCAL) if isinstance(rope.get(key), dict)}
    rest = {key: value for key, value in rope.items() if key not in layered}
    return layered | {_GLOBAL: rest | layered.get(_GLOBAL, {})}


def _changed(rope: Config, given: Config) -> Config:
    if _kind(given) not in (None, _kind(rope)):
        rope = _only(rope, _OF_ANY_KIND)
    rope = rope | given
    if given.get("factor", 1) not in (1, None) and _kind(rope) in (None, "default"):
        raise ConfigError(
            "--hf-overrides gives the rope a factor, which has no effect on an unscaled rope. "
            'Give a kind of scaling too, such as "rope_type": "yarn".'
        )
    return rope


def _kind(rope: Config) -> Any:
    return next((rope[key] for key in _KIND_KEYS if rope.get(key)), None)


def _only(values: Config, keys: tuple[str, ...]) -> Config:
    return {key: values[key] for key in keys if key in values}
