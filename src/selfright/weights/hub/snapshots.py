"""Whether a cached snapshot is whole. Other programs share the cache, and fetch only what they use.

The repository's file list settles it. A copy is kept beside the snapshot, so it is asked for once.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import TRANSFORMER_CONFIGS, read_json

_LISTING_VERSION = 1
_TOKENIZERS = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model"),
    *("sentencepiece.bpe.model", "tekken.json", "tiktoken.model"),
)
_ONLY_IF_ALONE = ("sentencepiece.bpe.model", "tekken.json")  # large, and tokenizer.json comes first
_BESIDE_TOKENIZERS = (
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json"),
)
# config.json comes last: `_was_fetched_whole` relies on it.
_SMALL_FILES = (
    *_TOKENIZERS,
    *_BESIDE_TOKENIZERS,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    *TRANSFORMER_CONFIGS,
    "config_sentence_transformers.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "config.json",
)
# Named chat templates, and the modules of a sentence-transformers model.
_IN_SUBFOLDERS = re.compile(
    r"additional_chat_templates/\w+\.jinja"
    r"|\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)"
)
_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def small_files(listed: list[str]) -> list[str]:
    """All that a model needs of a repository but its weights, in the order to fetch it."""
    nested = [
        name
        for name in filter(_IN_SUBFOLDERS.fullmatch, listed)
        if not name.endswith(".bin") or f"{Path(name).parent}/model.safetensors" not in listed
    ]
    unread = _ONLY_IF_ALONE if "tokenizer.json" in listed else ()
    return [*nested, *(name for name in _SMALL_FILES if name in listed and name not in unread)]


def absent(snapshot: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if not (snapshot / name).exists()]


def lacking_files(snapshot: Path, listed: list[str], with_tokenizer: bool) -> list[str]:
    """The absent files that would be read. `with_tokenizer` counts one that is wholly absent."""
    unread: tuple[str, ...] = ()
    if (snapshot / "tokenizer.json").exists():
        unread = (*_TOKENIZERS, "merges.txt")
    elif not (with_tokenizer or _has_tokenizer(snapshot)):  # the user names another, or is told to
        unread = (*_TOKENIZERS, *_BESIDE_TOKENIZERS)
    return [name for name in absent(snapshot, small_files(listed)) if name not in unread]


def read_listing(file: Path) -> list[str] | None:
    with suppress(CheckpointError):
        saved = read_json(file)
        if saved.get("version") == _LISTING_VERSION and isinstance(saved.get("files"), list):
            return list(map(str, saved["files"]))
    return None


def clients_listing(snapshot: Path) -> list[str] | None:
    """The list that Hugging Face's client keeps when it is asked for a whole repository."""
    with suppress(CheckpointError):
        saved = read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json")
        if saved.get("format_version") == 1 and isinstance(saved.get("files"), dict):
            return list(saved["files"])
    return None


def save_listing(file: Path, listed: list[str]) -> None:
    """A copy that is missing or cut short costs only another request."""
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"version": _LISTING_VERSION, "files": sorted(listed)}))


def doubtful_file(snapshot: Path, pools: bool) -> str | None:
    """With no file list to go by: a file that would change results, and may have been left out."""
    # Hugging Face's client notes there each file that it asked for in vain.
    refused = snapshot.parents[1] / ".no_exist" / snapshot.name
    unknown = absent(refused, absent(snapshot, _deciding_files(snapshot, pools)))
    return unknown[0] if unknown and not _was_fetched_whole(snapshot, refused) else None


def _deciding_files(snapshot: Path, pools: bool) -> list[str]:
    names = read_json(snapshot / "config.json").get("architectures")
    generates = isinstance(names, list) and any(str(name).endswith(_GENERATES) for name in names)
    if (snapshot / "modules.json").exists():
        files = ["config_sentence_transformers.json", TRANSFORMER_CONFIGS[0]]
    else:
        files = ["generation_config.json" if generates and not pools else "modules.json"]
    return [*files, "tokenizer_config.json"] if _has_tokenizer(snapshot) else files


def _has_tokenizer(snapshot: Path) -> bool:
    return len(absent(snapshot, _TOKENIZERS)) < len(_TOKENIZERS)


def _was_fetched_whole(snapshot: Path, refused: Path) -> bool:
    """Selfright asks only for listed files, and for config.json last. transformers does neither."""
    if not _has_tokenizer(snapshot):
        return False
    if (snapshot / ".gitattributes").exists():  # only a download of everything brings it
        return True
    arrived = {file.name: file.lstat().st_mtime_ns for file in snapshot.iterdir()}
    last = arrived["config.json"]
    return all(arrived.get(name, 0) <= last for name in _SMALL_FILES) and all(
        file.stat().st_mtime_ns > last for file in refused.glob("*")
    )
