"""Answers one line of a batch file, with the very handlers that serve HTTP."""

from __future__ import annotations

import msgspec

from selfright.batch.output_file import OutputFile
from selfright.protocol.errors import EngineDeadError, UnavailableError
from selfright.server.batches.entries import (
    call_without_client,
    entry_body,
    entry_endpoint,
    parse_entry,
    refusal_fields,
)
from selfright.server.batches.input_file import Line
from selfright.server.http.failures import HttpError
from selfright.server.service import Service


class Answerer:
    def __init__(self, service: Service, output: OutputFile) -> None:
        self._service = service
        self._output = output
        self._call = call_without_client(service)

    async def row(self, line: Line) -> bytes:
        """Raises only if the engine has stopped, which is no fault of the line."""
        digest = self._output.digest(line)
        entry = endpoint = None
        try:
            entry = parse_entry(line, self._service.options)
            endpoint = entry_endpoint(entry)
            reply = await endpoint.handler(self._call, entry_body(entry, endpoint, digest))
        except (EngineDeadError, UnavailableError):
            raise
        except Exception as cause:
            response, error = refusal_fields(HttpError.of(cause), line, digest)
            custom_id = line.damaged_custom_id() if entry is None else entry.get("custom_id")
            return self._output.row(line, custom_id, endpoint and response, error)
        response = {"status_code": 200, "request_id": digest, "body": msgspec.Raw(reply.body)}
        return self._output.row(line, entry["custom_id"], response, None)
