"""Which files make up a model folder. It imports nothing heavy, since every launch needs it."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from selfright.protocol.errors import CheckpointError

MAX_JSON_BYTES = 100 << 20  # what the safetensors format allows its header

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# sentence-transformers' settings for a model's first module, in the order that it looks for them.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_SAFETENSORS = ("model.safetensors.index.json", "model.safetensors")
_PICKLES = ("pytorch_model.bin.index.json", "pytorch_model.bin")


def parse_json(data: bytes, source: object) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(source, f"it is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise damaged(source, "it does not hold a JSON object")
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise damaged(path, f"it is over the limit of {MAX_JSON_BYTES:,} bytes for JSON")
            return parse_json(file.read(), path)
    except OSError as error:
        raise unreadable(path, error) from None


def end_tokens(
    config: Mapping[str, Any], generation_config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> list[int]:
    """The generation config's, if it has any: fine-tunes leave outdated ones in config.json."""
    ends = stated_end_tokens(generation_config) or stated_end_tokens(config)
    return list(dict.fromkeys([*ends, *stated_end_tokens(overrides)]))


def stated_end_tokens(config: Mapping[str, Any]) -> list[int]:
    """Those of a model's config or generation config, which may give one or a list."""
    text = config.get("text_config")
    entries = (each.get("eos_token_id") for each in (config, text) if isinstance(each, Mapping))
    listed = (entry if isinstance(entry, list) else [entry] for entry in entries)
    return [token for tokens in listed for token in tokens if isinstance(token, int)]


def damaged(source: object, problem: str) -> CheckpointError:
    return CheckpointError(f"{source} is damaged: {problem}. Download or copy it again.")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} is missing. Download or copy the model again.")
    return CheckpointError(f"{path} cannot be read: {error.strerror}. Check the file and its mode.")


def not_an_adapter(source: object) -> CheckpointError:
    return CheckpointError(
        f"{source} is not a PEFT adapter: that has {ADAPTER_CONFIG}, and "
        f"{' or '.join(ADAPTER_WEIGHTS)}. Give the folder that holds them."
    )


def entry_files(names: Collection[str], load_format: str = "auto") -> list[str]:
    """Of a folder's file names: the shard index, or else the weight files themselves."""
    entries = {"safetensors": _SAFETENSORS, "pt": _PICKLES}.get(
        load_format, _SAFETENSORS + _PICKLES
    )
    for entry in entries:
        if entry in names:
            return [entry]
    if load_format == "pt":
        return []
    # Some quantisers name the file after their settings, and write no index.
    return sorted(name for name in names if name.endswith(".safetensors"))


def weight_map(index: Path) -> dict[str, str]:
    """A shard index: for each tensor, the file beside the index that holds it."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(index, "it has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or "/" in shard or not shard.isprintable():
            raise damaged(index, f"{shard!r} is not the name of a file in its folder")
    return shards


def weight_files(folder: Path, load_format: str = "auto") -> list[Path]:
    """The files that should hold a folder's weights. A listed shard may yet be missing."""
    names = entry_files({path.name for path in folder.iterdir()}, load_format)
    if names and names[0].endswith(".json"):
        names = sorted(set(weight_map(folder / names[0]).values()))
    return [folder / name for name in names]
