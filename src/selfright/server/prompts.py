"""OpenAI's four ways to give one prompt or many."""

from __future__ import annotations

from typing import Any

from selfright.protocol.errors import RequestError
from selfright.server.bodies import Prompts
from selfright.server.service import check_count


def read_prompts(given: Prompts, param: str, limit: int) -> list[dict[str, Any]]:
    if isinstance(given, str):
        return [{"prompt": given}]
    kind = type(given[0]) if given else int
    if not all(type(item) is kind for item in given):
        raise RequestError(
            f"{param} must be a string, a list of strings, a list of token ids, or a list of such "
            "lists; this one is a mixture.",
            param,
        )
    if kind is int:
        return [{"prompt_token_ids": given}]
    check_count(param, len(given), limit, "--max-prompts", "prompts")
    return [{"prompt" if kind is str else "prompt_token_ids": item} for item in given]
