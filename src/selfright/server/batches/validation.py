"""Checks a batch's whole input before any line of it runs, as OpenAI does."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from selfright.protocol.checks import shown
from selfright.protocol.errors import RequestError
from selfright.server.batches.entries import endpoint_at, entry_endpoint, parse_entry
from selfright.server.batches.input_file import Line, read_lines
from selfright.server.batches.objects import Batch, BatchError
from selfright.server.http.failures import HttpError
from selfright.server.options import ServerOptions

_MOST_ERRORS = 100


class InputCheck:
    """What is wrong with a line's body is left to its route, and fails that line alone."""

    def __init__(self, batch: Batch, path: Path, options: ServerOptions) -> None:
        self.total = 0
        self.first_model: str | None = None  # that a line names
        self.errors: list[BatchError] = []
        self._batch, self._path, self._options = batch, path, options
        self._endpoint = endpoint_at(batch.endpoint, "endpoint")
        self._first_uses: dict[bytes, int] = {}  # a line's number, by its custom_id's digest

    def checked_lines(self) -> Iterator[Line]:
        """Does its work as it is read. `total` and `errors` are settled once it ends."""
        for line in read_lines(str(self._path), self._options.max_body_bytes):
            self.total += 1
            if self.total > (limit := self._options.batch_max_requests):
                message = f"The file has more than {limit} requests (--batch-max-requests)."
                self.errors.append(BatchError("too_many_requests", message, line.number))
                return
            self._check(line)
            if len(self.errors) == _MOST_ERRORS:
                return
            yield line
        if not self.total:
            self.errors.append(BatchError("empty_file", "The input file holds no request."))

    def _check(self, line: Line) -> None:
        try:
            entry = parse_entry(line, self._options)
            if entry_endpoint(entry).handler is not self._endpoint.handler:
                raise RequestError(
                    f"url is {shown(entry['url'])}, but the batch's endpoint is "
                    f"{self._batch.endpoint}.",
                    "url",
                    "mismatched_endpoint",
                )
            if self.first_model is None and isinstance(entry["body"], dict):
                self.first_model = entry["body"].get("model")
            digest = hashlib.sha256(msgspec.json.encode(entry["custom_id"])).digest()
            if (first := self._first_uses.setdefault(digest, line.number)) != line.number:
                raise RequestError(
                    f"Line {first} has the same custom_id, {shown(entry['custom_id'])}.",
                    "custom_id",
                    "duplicate_custom_id",
                )
        except RequestError as error:
            message = f"Line {line.number}: {HttpError.of(error).message}"
            code = error.code or "invalid_request"
            self.errors.append(BatchError(code, message, line.number, error.param))
