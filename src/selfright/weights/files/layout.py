"""Which files make up a model folder. It imports nothing heavy, since every launch needs it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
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
_WHOLE = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}  # by --load-format
_NO_MODEL = re.compile(r"adapter_model|optimizer|value_head|\.")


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


def weight_map(index: Path) -> dict[str, str]:
    """A shard index: for each tensor, the file beside the index that holds it."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(index, "it has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or "/" in shard or not shard.isprintable():
            raise damaged(index, f"{shard!r} is not the name of a file in its folder")
    return shards


def weight_names(
    names: Collection[str], load_format: str, index_at: Callable[[str], Path]
) -> list[str]:
    """Of a folder's file names, those that should hold its weights. A shard may yet be missing.

    A whole file comes before an index, as in transformers: saving again leaves the old index.
    """
    wholes = [_WHOLE[load_format]] if load_format in _WHOLE else list(_WHOLE.values())
    gone: list[str] = []
    for whole in wholes:
        if whole in names:
            return [whole]
        if (index := f"{whole}.index.json") in names:
            shards = sorted(set(weight_map(index_at(index)).values()))
            if any(shard in names for shard in shards):
                return shards
            gone = gone or shards
        if shards := _numbered_shards(names, whole):
            return shards
    if gone or load_format == "pt":
        return gone
    # Some quantisers name the file after their settings, and write no index.
    return sorted(
        name for name in names if name.endswith(".safetensors") and not _NO_MODEL.match(name)
    )


def weight_files(folder: Path, load_format: str = "auto") -> list[Path]:
    names = {path.name for path in folder.iterdir()}
    return [folder / name for name in weight_names(names, load_format, folder.joinpath)]


def _numbered_shards(names: Collection[str], whole: str) -> list[str]:
    """With no index to go by. Each name says how many there are."""
    stem, _, suffix = whole.partition(".")
    matches = (re.fullmatch(rf"{stem}-\d{{5}}-of-(\d{{5}})\.{suffix}", name) for name in names)
    counts = sorted({int(match[1]) for match in matches if match})
    if len(counts) > 1:
        raise CheckpointError(
            f"The model has shards from several saves ({counts[0]} and {counts[1]} files each), "
            f"and no {whole}.index.json that names one of them. Remove the older shards."
        )
    return [f"{stem}-{i + 1:05}-of-{count:05}.{suffix}" for count in counts for i in range(count)]


def gguf_shards(name: str) -> list[str]:
    """All parts of a file that llama.cpp has split, or else just the file."""
    split = re.fullmatch(r"(.*)-\d{5}-of-(00\d{3})\.gguf", name)
    if split is None or not int(split[2]):
        return [name]
    return [f"{split[1]}-{part:05}-of-{split[2]}.gguf" for part in range(1, int(split[2]) + 1)]


def training_hint(folder: Path) -> str | None:
    """What to do with a folder that a trainer wrote, and that is not itself a model."""
    if saves := [file.parent for file in folder.glob("*/config.json")]:
        last = max(saves, key=lambda save: (len(save.name), save.name))
        if re.match(r"checkpoint|final|epoch|step|global_step|huggingface|merged", last.name):
            return f"Give one of the saves inside it, such as {last}."
    if any(folder.glob("global_step*/*_states.pt")):
        return "It holds DeepSpeed's partitions: join them with its zero_to_fp32.py."
    if any(folder.glob("*.distcp")) or any(folder.glob("*/*.distcp")):
        return "It holds FSDP's partitions: join them with accelerate merge-weights."
    if any(folder.glob("model_world_size_*_rank_*.pt")):
        return "It holds verl's partitions: join them with verl.model_merger."
    if (folder / "params.json").exists():
        return "It is in Meta's or Mistral's own format: use the model's transformers checkpoint."
    return None
