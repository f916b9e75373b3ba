"""What completions, chat completions and their streams have in common: the header and usage."""

from __future__ import annotations

import time
from typing import Any

from starlette.responses import Response

from selfright.server.bodies import StreamOptions
from selfright.server.generation import Usage
from selfright.server.http.replies import DONE, event, json_reply
from selfright.server.service import Service


def reply_header(reply_id: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}


class ReplyWriter:
    """Wraps a reply's choices. `usage` is live, so each chunk shows the count so far."""

    def __init__(
        self, service: Service, header: dict[str, Any], usage: Usage, options: StreamOptions | None
    ) -> None:
        self._header = header
        self._usage = usage
        self._with_cached = service.options.enable_prompt_tokens_details
        self._usage_last = bool(options and options.include_usage)
        self._usage_always = bool(self._usage_last and options and options.continuous_usage_stats)

    def whole(self, choices: list[Any], **extra: Any) -> Response:
        return json_reply({**self._header, "choices": choices, "usage": self._counts(), **extra})

    def chunk(self, choice: dict[str, Any], **extra: Any) -> bytes:
        if self._usage_last:
            extra["usage"] = self._counts() if self._usage_always else None
        return event({**self._header, "choices": [choice], **extra})

    def ending(self) -> bytes:
        if not self._usage_last:
            return DONE
        return event({**self._header, "choices": [], "usage": self._counts()}) + DONE

    def _counts(self) -> dict[str, Any]:
        usage = self._usage
        counts: dict[str, Any] = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        if self._with_cached:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        return counts
