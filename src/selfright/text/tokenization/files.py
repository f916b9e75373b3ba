"""Reads a checkpoint's tokenizer files: tokenizer.json, the older vocabulary files, or a GGUF."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from selfright.protocol.errors import CheckpointError
from selfright.text.tokenization.classes import (
    apply_settings,
    fix_mistral_pattern,
    gives_token_types,
    tokenizer_class,
    usual_tokens,
)
from selfright.text.tokenization.vocabulary_files import add_ends, read_vocabulary, token_text

NAMED_TOKENS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Settings = dict[str, Any]  # as in tokenizer_config.json


def read_tokenizer(path: Path) -> tuple[tokenizers.Tokenizer, Settings]:
    """In the settings, special tokens are plain strings and templates are a dict by name.

    "model_tokens" has the tokens with names of the model's own, such as image_token.
    """
    kind = None
    if path.is_file():
        from selfright.weights.gguf.tokenizer import load_tokenizer

        backend, settings = load_tokenizer(path)
    else:
        settings = _read_json(path / "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:
            settings |= _read_json(path / "special_tokens_map.json")
        model_config = _read_json(path / "config.json")
        kind = tokenizer_class(settings, model_config)
        if "added_tokens_decoder" not in settings and not (path / "tokenizer.json").is_file():
            with _naming_malformed(path):
                settings["added_tokens_decoder"] = _older_tokens(path, settings)
        backend = _read_backend(path, kind, settings)
        fix_mistral_pattern(backend, settings, model_config)
    with _naming_malformed(path):
        apply_settings(backend, kind, settings)
        if "added_tokens_decoder" not in settings:
            settings["added_tokens_decoder"] = {
                index: token
                for index, token in _older_tokens(path, settings).items()
                if backend.token_to_id(token["content"]) is None
            }
        _add_listed_tokens(backend, settings)
        _add_special_tokens(backend, kind, settings)
        if backend.post_processor is None and not (path / "tokenizer.json").is_file():
            add_ends(backend, settings)
        settings["chat_template"] = _read_templates(path, settings.get("chat_template"))
    settings.setdefault("model_max_length", settings.get("max_len"))
    for stage in ("truncation", "padding"):
        if saved := getattr(backend, stage):
            settings.setdefault(f"{stage}_side", saved["direction"])
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    backend.no_truncation()
    backend.no_padding()
    return backend, settings


def has_token_types(path: Path) -> bool:
    return gives_token_types(
        *(_read_json(path / f"{kind}config.json") for kind in ("tokenizer_", ""))
    )


@contextmanager
def _naming_malformed(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The tokenizer's settings, special tokens or chat templates in {path} are malformed: "
            f"{error!r}."
        ) from error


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


def _read_backend(folder: Path, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    if not (file := folder / "tokenizer.json").is_file():
        return read_vocabulary(folder, kind, settings)
    try:
        return tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises plain Exceptions
        raise CheckpointError(f"{file} is not a valid tokenizer: {error}.") from error


def _older_tokens(folder: Path, settings: Settings) -> Settings:
    """Those of added_tokens.json, as added_tokens_decoder would list them."""
    special = {*_named_tokens(settings).values(), *_unnamed_tokens(settings)}
    return {
        str(index): {"content": text, "special": text in special, "normalized": text not in special}
        for text, index in _read_json(folder / "added_tokens.json").items()
    }


def _add_listed_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """The settings' list counts, also where the vocabulary's own file omits a token or differs."""
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    entries = sorted(
        settings.pop("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])
    )
    listed = (
        AddedToken(
            entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        )
        for _, entry in entries
    )
    if changed := [token for token in listed if repr(token) not in present]:
        backend.add_tokens(changed)


def _add_special_tokens(
    backend: tokenizers.Tokenizer, kind: str | None, settings: Settings
) -> None:
    for name, token in usual_tokens(kind).items():
        if backend.token_to_id(token) is not None:
            settings.setdefault(name, token)
    if backend.padding and backend.token_to_id(backend.padding["pad_token"]) is not None:
        settings.setdefault("pad_token", backend.padding["pad_token"])
    named, unnamed = _named_tokens(settings), _unnamed_tokens(settings)
    settings |= {name: token for name, token in named.items() if name in NAMED_TOKENS}
    settings["model_tokens"] = {n: token for n, token in named.items() if n not in NAMED_TOKENS}
    settings["additional_special_tokens"] = unnamed
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = dict.fromkeys([*named.values(), *unnamed])
    if unlisted := [token for token in special if token not in present]:
        backend.add_special_tokens(unlisted)


def _named_tokens(settings: Settings) -> dict[str, str]:
    named = {name: settings[name] for name in NAMED_TOKENS if settings.get(name)}
    for name, token in settings.items():
        is_token = isinstance(token, str) or (isinstance(token, dict) and "content" in token)
        if name.endswith("_token") and is_token and token:
            named[name] = token
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {name: token_text(token) for name, token in named.items()}


def _unnamed_tokens(settings: Settings) -> list[str]:
    lists = (settings.get(f"{kind}_special_tokens") for kind in ("extra", "additional"))
    tokens = next((tokens for tokens in lists if tokens and isinstance(tokens, list)), [])
    return list(map(token_text, tokens))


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
