"""OpenAI's file and batch objects. They are stored as they are shown."""

from __future__ import annotations

import time
from typing import Any, Literal

import msgspec
from msgspec import field

Status = Literal[
    "validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"
]


class File(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"]


class BatchError(msgspec.Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchErrors(msgspec.Struct, tag_field="object", tag="list"):
    data: list[BatchError]


class RequestCounts(msgspec.Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class _InputDetails(msgspec.Struct):
    cached_tokens: int = 0


class _OutputDetails(msgspec.Struct):
    reasoning_tokens: int = 0


class Usage(msgspec.Struct):
    input_tokens: int = 0
    input_tokens_details: _InputDetails = field(default_factory=_InputDetails)
    output_tokens: int = 0
    output_tokens_details: _OutputDetails = field(default_factory=_OutputDetails)
    total_tokens: int = 0

    def add(self, usage: dict[str, Any]) -> None:
        """Takes a reply's, in the words of the Responses API or of the other routes."""
        inputs = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
        outputs = usage.get("output_tokens_details") or usage.get("completion_tokens_details") or {}
        self.input_tokens += usage.get("input_tokens") or usage.get("prompt_tokens") or 0
        self.output_tokens += usage.get("output_tokens") or usage.get("completion_tokens") or 0
        self.input_tokens_details.cached_tokens += inputs.get("cached_tokens") or 0
        self.output_tokens_details.reasoning_tokens += outputs.get("reasoning_tokens") or 0
        self.total_tokens = self.input_tokens + self.output_tokens


class Batch(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="object", tag="batch"):
    id: str
    endpoint: str
    model: str
    input_file_id: str
    completion_window: str
    status: Status
    created_at: int
    expires_at: int  # the end of its window
    request_counts: RequestCounts
    usage: Usage
    metadata: dict[str, str] | None = None
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("validating", "in_progress", "cancelling")

    def enter(self, status: Status) -> None:
        self.status = status
        setattr(self, f"{status}_at", int(time.time()))
