"""A checkpoint's tokenizer, template and config, for a script that has no engine at hand."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from tokenizers import processors

from selfright.api.configs import CheckpointConfig
from selfright.api.refused import refuse
from selfright.arguments import vllm_only
from selfright.models.registry import read_checkpoint
from selfright.text.tokenization.tokenizer import Tokenizer
from selfright.text.tokenization.vocabulary_files import add_ends
from selfright.weights.hub.resolution import resolve

_ATTRIBUTES = ("truncation_side", "padding_side", "model_max_length", "chat_template")
_ENDS = ("add_bos_token", "add_eos_token")


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    use_fast: bool = True,
    runner_type: str = "generate",
    **settings: Any,
) -> Tokenizer:
    """No checkpoint's code runs, whatever `trust_remote_code` says."""
    vllm_only.ignore_or_refuse("tokenizer_mode", tokenizer_mode)
    settings = {name: value for name, value in settings.items() if value is not None}
    for name in settings.keys() - {*_ATTRIBUTES, *_ENDS}:
        refuse(f"get_tokenizer's {name}", f"It takes {', '.join(_ATTRIBUTES + _ENDS)}")
    tokenizer = Tokenizer.load(resolve(tokenizer_name, revision, download_dir, weights=False))
    tokenizer.name_or_path = os.fspath(tokenizer_name)
    tokenizer.truncation_side = "right" if runner_type == "pooling" else "left"  # as an engine cuts
    for name in settings.keys() & _ATTRIBUTES:
        setattr(tokenizer, name, settings[name])
    if settings.keys() & _ENDS:  # as in transformers, they replace the tokenizer's own rule
        tokenizer.backend_tokenizer.post_processor = processors.Sequence([])
        add_ends(tokenizer.backend_tokenizer, tokenizer.special_tokens_map | settings)
    return tokenizer


cached_get_tokenizer = lru_cache(maxsize=32)(get_tokenizer)


def resolve_chat_template(
    tokenizer: Any,
    chat_template: str | None = None,
    tools: Sequence[Any] | None = None,
    *,
    model_config: object = None,
) -> str | None:
    """None if there is none. The tokenizer has read every place where a checkpoint keeps one."""
    if chat_template is None and not tokenizer.chat_template:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools))


def get_config(
    model: str | os.PathLike[str], trust_remote_code: bool = False, revision: str | None = None
) -> CheckpointConfig:
    return CheckpointConfig(**read_checkpoint(resolve(model, revision, weights=False)).config)


@cache
def hf_api() -> Any:
    from huggingface_hub import HfApi

    return HfApi()
