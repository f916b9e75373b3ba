"""Reads a checkpoint's tokenizer files: tokenizer.json, the older vocabulary files, or a GGUF."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from selfright.errors import CheckpointError

NAMED_TOKENS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_TEXT = "<|endoftext|>"
_ROBERTA_TOKENS = dict(
    zip(NAMED_TOKENS, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True)
)

Settings = dict[str, Any]  # as in tokenizer_config.json


def read_tokenizer(path: Path) -> tuple[tokenizers.Tokenizer, Settings]:
    """In the settings, special tokens are plain strings and templates are a dict by name."""
    if path.is_file():
        from selfright.weights.gguf_tokenizer import load_tokenizer

        backend, settings = load_tokenizer(path)
    else:
        settings = _read_json(path / "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:
            settings |= _read_json(path / "special_tokens_map.json")
        backend = _read_backend(path, settings)
    try:
        _add_listed_tokens(backend, settings)
        settings["chat_template"] = _read_templates(path, settings.get("chat_template"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The tokenizer's special tokens or chat templates in {path} are malformed: {error!r}."
        ) from error
    backend.no_truncation()
    backend.no_padding()
    return backend, settings


def _read_json(file: Path) -> Settings:
    if not file.is_file():
        return {}
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} cannot be read as JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{file} must hold a JSON object.")
    return settings


def _read_backend(folder: Path, settings: Settings) -> tokenizers.Tokenizer:
    readers: dict[tuple[str, ...], Callable[..., tokenizers.Tokenizer]] = {
        ("tokenizer.json",): lambda file, _: tokenizers.Tokenizer.from_file(str(file)),
        ("vocab.json", "merges.txt"): _byte_level_backend,
        ("vocab.txt",): _word_piece_backend,
    }
    for names, read in readers.items():
        if all((folder / name).is_file() for name in names):
            try:
                return read(*(folder / name for name in names), settings)
            except Exception as error:  # the library raises plain Exceptions
                files = folder / " with ".join(names)
                raise CheckpointError(f"{files} is not a valid tokenizer: {error}.") from error
    raise CheckpointError(
        f"{folder} holds no tokenizer: it needs tokenizer.json, vocab.json with merges.txt, or "
        "vocab.txt. Name another with --tokenizer, or work on token ids with "
        "--skip-tokenizer-init."
    )


def _word_piece_backend(vocab: Path, settings: Settings) -> tokenizers.Tokenizer:
    """BERT's scheme."""
    for role in ("unk", "sep", "pad", "cls", "mask"):
        settings.setdefault(f"{role}_token", f"[{role.upper()}]")
    pieces = models.WordPiece.from_file(str(vocab), unk_token=_content(settings["unk_token"]))
    backend = tokenizers.Tokenizer(pieces)
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(*_separators(backend, settings))
    return backend


def _separators(backend: tokenizers.Tokenizer, settings: Settings) -> list[tuple[str, int]]:
    tokens = [_content(settings[name]) for name in ("sep_token", "cls_token")]
    if missing := [token for token in tokens if backend.token_to_id(token) is None]:
        raise ValueError(f"it lacks the token {missing[0]}")
    return [(token, backend.token_to_id(token)) for token in tokens]


def _byte_level_backend(vocab: Path, merges: Path, settings: Settings) -> tokenizers.Tokenizer:
    """GPT-2's scheme, or RoBERTa's. These two files say nothing of the rest of it."""
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    backend.decoder = decoders.ByteLevel()
    if _is_roberta(vocab.parent, settings):
        for name, token in _ROBERTA_TOKENS.items():
            settings.setdefault(name, token)
        backend.post_processor = processors.RobertaProcessing(*_separators(backend, settings))
    elif settings.get("add_bos_token"):
        bos = _content(settings.get("bos_token") or _END_OF_TEXT)
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return backend


def _is_roberta(folder: Path, settings: Settings) -> bool:
    kind = settings.get("tokenizer_class") or _read_json(folder / "config.json").get("model_type")
    return str(kind).lower().startswith("roberta")


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _add_listed_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Tokens that the settings list count even where the vocabulary's own file omits them."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = sorted(settings.pop("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    missing = [
        AddedToken(
            token["content"], **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        )
        for _, token in listed
        if token["content"] not in present
    ]
    if missing:
        backend.add_tokens(missing)
        present.update(token.content for token in missing)

    # GPT-2's files name no special token: transformers' class supplies this one for three roles.
    is_gpt2 = str(settings.get("tokenizer_class", "GPT2")).startswith("GPT2")
    if is_gpt2 and backend.token_to_id(_END_OF_TEXT) is not None:
        for name in ("bos_token", "eos_token", "unk_token"):
            settings.setdefault(name, _END_OF_TEXT)

    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    special = [_content(token) for token in (extra.values() if isinstance(extra, dict) else extra)]
    settings["additional_special_tokens"] = list(special)
    for name in NAMED_TOKENS:
        if settings.get(name):
            settings[name] = _content(settings[name])
            special.append(settings[name])
    if unlisted := [token for token in dict.fromkeys(special) if token not in present]:
        backend.add_special_tokens(unlisted)


def _read_templates(path: Path, configured: Any) -> dict[str, str]:
    """Template files come before the settings' entry, and a processor's file comes last."""
    files = {file.stem: file for file in path.glob("additional_chat_templates/*.jinja")}
    if (path / "chat_template.jinja").is_file():
        files["default"] = path / "chat_template.jinja"
    if files:
        return {name: file.read_text(encoding="utf-8") for name, file in files.items()}
    configured = configured or _read_json(path / "chat_template.json").get("chat_template") or []
    if isinstance(configured, str):
        return {"default": configured}
    if isinstance(configured, dict):
        return configured
    return {entry["name"]: entry["template"] for entry in configured}
