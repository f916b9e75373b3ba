"""Rebuilds the tokenizer, special tokens and chat templates that a GGUF file embeds."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import damaged, gguf_shards
from selfright.weights.gguf.config import CONTROL_TOKEN, USER_DEFINED_TOKEN
from selfright.weights.gguf.file import GgufFile, Strings, read_gguf

_NORMAL, _UNKNOWN = 1, 2  # in tokenizer.ggml.token_type
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "\u2581"  # SentencePiece's
_LONGEST_PIECE = 256  # characters; it bounds the work of finding a piece's merges
_Merges = list[tuple[str, ...]]


@dataclass(frozen=True)
class _Splitting:
    """How a family cuts text into words. A file only names it; each tokenizer.json spells it."""

    patterns: tuple[str, ...]
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a word in the vocabulary is taken without merging
    adds_start: bool = False  # unless the file says otherwise


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def gpt4_style(letters: str, digits: int) -> tuple[str]:
    words = rf"{_CONTRACTION}|{_LEAD}[{letters}]+"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(ending: str, digits: int, after_signs: str = r"\r\n/", letters: str = "") -> str:
    """A capital starts a new word. `letters` narrows the classes of letters."""
    upper, lower = (f"[{kind}{letters}]" for kind in (_UPPER, _LOWER))
    words = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


TEKKEN = _by_case("", 1)
_GPT4 = gpt4_style(r"\p{L}", 3)
_GPT4O = (_by_case(f"{_CONTRACTION}?", 3),)
KIMI = (r"\p{Han}+|" + _by_case(f"{_CONTRACTION}?", 3, r"\r\n", r"&&[^\p{Han}]"),)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm refact starcoder": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": _Splitting(_GPT4, whole_words=True, adds_start=True),
        "dbrx smaug-bpe": _Splitting(_GPT4),  # of Phi-4, Granite 4, Olmo 3 and SmolLM3
        "glm4 glm5": _Splitting(_GPT4, whole_words=True),
        "qwen2 deepseek-r1-qwen": _Splitting(gpt4_style(r"\p{L}", 1), composes=True),
        "qwen35": _Splitting(gpt4_style(r"\p{L}\p{M}", 1), composes=True),
        "tekken pixtral": _Splitting((TEKKEN,), whole_words=True, adds_start=True),
        "gpt-4o llama4": _Splitting(_GPT4O, whole_words=True),
        "minimax-m2": _Splitting(_GPT4O, composes=True),
        "kimi-k2": _Splitting(KIMI, whole_words=True),
        "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
        "deepseek-v3": _Splitting(_DEEPSEEK3),
    }.items()
    for name in names.split()
}


def load_tokenizer(path: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the settings that its tokenizer_config.json would hold."""
    file = read_gguf(path.with_name(gguf_shards(path.name)[0]))
    tokens = file.need("tokenizer.ggml.tokens", Strings).all()
    kinds = _per_token(file, "token_type", len(tokens))
    # Rows that only pad the embedding table get made-up names. They must never be sampled.
    while tokens and re.fullmatch(r"\[PAD\d+\]", tokens[-1]):
        tokens.pop()
    special = {
        name: index
        for name, key in _SPECIAL_KEYS.items()
        if (index := file.get(f"tokenizer.ggml.{key}_token_id", int)) is not None
        and 0 <= index < len(tokens)
    }
    try:
        tokenizer, adds_start = _build(file, tokens, kinds)
        _add_whole_tokens(tokenizer, file, tokens, kinds)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more exact
        raise damaged(file.path, f"its tokenizer cannot be built ({error})") from None

    adds = {"bos": _flag(file, "add_bos_token", adds_start), "eos": _flag(file, "add_eos_token")}
    if added := [(name, special[name]) for name in adds if adds[name] and name in special]:
        tokenizer.post_processor = _surround(dict(added), tokens)
    settings: dict[str, Any] = {f"{name}_token": tokens[i] for name, i in special.items()}
    return tokenizer, settings | {"chat_template": _templates(file)}


def _build(file: GgufFile, tokens: list[str], kinds: list[int]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether its kind starts every text with a token."""
    model = file.need("tokenizer.ggml.model", str)
    if model == "llama":
        return _sentencepiece(file, tokens, kinds, _scored_merges(file, tokens, kinds)), True
    if model == "gemma4":
        return _sentencepiece(file, tokens, kinds, _listed_merges(file)), True
    name = file.get("tokenizer.ggml.pre", str)
    if model != "gpt2" or name not in _SPLITTINGS:
        raise CheckpointError(
            f"{file.path} has a tokenizer of model {model!r} and pre-tokenizer {name!r}. Selfright "
            f"rebuilds llama, gemma4, and gpt2 with {', '.join(_SPLITTINGS)}. Name the original "
            "model with --tokenizer."
        )
    return _byte_level(file, tokens, _SPLITTINGS[name]), _SPLITTINGS[name].adds_start


def _listed_merges(file: GgufFile) -> _Merges:
    return [tuple(pair.split(" ")) for pair in file.need("tokenizer.ggml.merges", Strings).all()]


def _byte_level(file: GgufFile, tokens: list[str], splitting: _Splitting) -> Tokenizer:
    merges = _listed_merges(file)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if _flag(file, "normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _scored_merges(file: GgufFile, tokens: list[str], kinds: list[int]) -> _Merges:
    """SentencePiece joins whichever two neighbours make the best-scoring piece."""
    scores = _per_token(file, "scores", len(tokens))
    vocabulary = set(tokens)
    ranked = [
        (-score, -len(piece), -cut, piece[:cut], piece[cut:])
        for piece, score, kind in zip(tokens, scores, kinds, strict=False)
        if kind == _NORMAL and len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    return [merge[3:] for merge in sorted(ranked)]


def _sentencepiece(
    file: GgufFile, tokens: list[str], kinds: list[int], merges: _Merges
) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    unknown = tokens[kinds.index(_UNKNOWN)] if _UNKNOWN in kinds[: len(tokens)] else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    encoding = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _flag(file, "add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _add_whole_tokens(
    tokenizer: Tokenizer, file: GgufFile, tokens: list[str], kinds: list[int]
) -> None:
    # Phi-3's role markers swallow the whitespace after them, which its file does not record.
    is_phi3 = file.get("general.architecture", str) == "phi3" and "<s>" in tokens[:3]
    # The converter makes Gemma 4's markers plain, so that llama.cpp prints them.
    is_gemma4 = file.get("tokenizer.ggml.model", str) == "gemma4"
    whole = [
        AddedToken(
            token,
            special=kind != USER_DEFINED_TOKEN or (is_gemma4 and "|" in token),
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, kinds, strict=False)
        if kind in (_UNKNOWN, CONTROL_TOKEN, USER_DEFINED_TOKEN)
    ]
    tokenizer.add_tokens(whole)


def _surround(added: dict[str, int], tokens: list[str]) -> Any:
    def template(text: str) -> list[str]:
        return [piece for piece in ("bos", text, "eos") if piece == text or piece in added]

    return processors.TemplateProcessing(
        single=template("$A"),
        pair=template("$A") + template("$B"),
        special_tokens=[{"id": n, "ids": [i], "tokens": [tokens[i]]} for n, i in added.items()],
    )


def _templates(file: GgufFile) -> str | list[dict[str, str]] | None:
    key = "tokenizer.chat_template"
    default = file.get(key, str)
    names = [other.removeprefix(f"{key}.") for other in file.metadata if f"{key}." in other]
    if not names:
        return default
    templates = {"default": default} | {name: file.get(f"{key}.{name}", str) for name in names}
    return [{"name": name, "template": source} for name, source in templates.items() if source]


def _per_token(file: GgufFile, key: str, count: int) -> list[Any]:
    values: list[Any] = file.need(f"tokenizer.ggml.{key}", np.ndarray).tolist()
    if len(values) < count:
        raise damaged(file.path, f"it has {count} tokens, but {len(values)} in {key}")
    return values[:count]


def _flag(file: GgufFile, key: str, default: bool = False) -> bool:
    value = file.get(f"tokenizer.ggml.{key}", bool)
    return default if value is None else value
