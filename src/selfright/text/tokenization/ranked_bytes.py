"""Builds a tokenizer from ranked byte strings: Mistral's tekken.json, or tiktoken's file."""

from __future__ import annotations

import json
import re
from base64 import b64decode
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers

from selfright.text.tokenization.sentencepiece import halves
from selfright.text.tokenization.spelling import BYTE_OF

# Those of the first files, which do not list them.
_FIRST_TEKKEN_MARKERS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_MOST_MARKERS = 1 << 16


def from_tekken(data: bytes) -> tokenizers.Tokenizer:
    saved = json.loads(data)
    config = saved["config"]
    listed = sorted(saved.get("special_tokens") or (), key=lambda token: token["rank"])
    if [token["rank"] for token in listed] != list(range(len(listed))):
        raise ValueError("the ranks of its special_tokens have a gap")
    markers = [token["token_str"] for token in listed] or list(_FIRST_TEKKEN_MARKERS)
    count = _limited(config.get("default_num_special_tokens") or len(markers))
    markers += [f"<SPECIAL_{index}>" for index in range(len(markers), count)]
    size = config.get("default_vocab_size")  # the file holds more than the model knows
    ranked = [b64decode(entry["token_bytes"]) for entry in saved["vocab"][: size and size - count]]
    backend = _byte_level(markers, ranked, config["pattern"])
    backend.add_special_tokens(markers)
    return backend


def is_tiktoken(data: bytes) -> bool:
    """Llama 3's goes by the same name as a SentencePiece model."""
    return re.match(rb"[\w+/]+=* 0\r?\n", data) is not None


def from_tiktoken(data: bytes, settings: dict[str, Any], pattern: str) -> tokenizers.Tokenizer:
    """The file does not say how text is cut into words."""
    words = data.split()
    if list(map(int, words[1::2])) != list(range(len(words) // 2)) or len(words) % 2:
        raise ValueError("its ranks have a gap")
    backend = _byte_level([], list(map(b64decode, words[::2])), pattern)
    listed = {int(i): entry for i, entry in settings.get("added_tokens_decoder", {}).items()}
    first = len(words) // 2
    places = range(first, first + _limited(max(listed, default=0) + 1 - first))
    entries = (listed.get(i, {"content": f"<|reserved_token_{i}|>"}) for i in places)
    backend.add_tokens([AddedToken(e["content"], special=e.get("special", True)) for e in entries])
    return backend


def _limited(markers: int) -> int:
    if markers > _MOST_MARKERS:
        raise ValueError(f"it has {markers:,} special tokens, and the limit is {_MOST_MARKERS:,}")
    return markers


def _byte_level(markers: list[str], ranked: list[bytes], pattern: str) -> tokenizers.Tokenizer:
    visible = {byte: character for character, byte in BYTE_OF.items()}
    texts = [token.decode("latin-1").translate(visible) for token in ranked]
    ids = {text: index for index, text in enumerate(texts, len(markers))}
    merges = sorted(halves(ids, ids), key=lambda m: (ids[m[0] + m[1]], ids[m[0]], ids[m[1]]))
    ids |= {marker: index for index, marker in enumerate(markers)}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend
