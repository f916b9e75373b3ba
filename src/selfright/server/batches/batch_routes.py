"""/v1/batches: create, poll, list and cancel."""

from __future__ import annotations

import re
import time
from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from selfright.protocol.checks import shown
from selfright.protocol.errors import RequestError
from selfright.server.batches.calls import (
    Expiry,
    Page,
    check_room,
    kept_seconds,
    list_page,
    named,
    not_found,
    on_disk,
    runner_of,
)
from selfright.server.batches.entries import endpoint_at
from selfright.server.batches.objects import Batch, RequestCounts, Usage
from selfright.server.batches.store import Job, Store
from selfright.server.http.access import caller
from selfright.server.http.failures import HttpError
from selfright.server.http.fields import Body
from selfright.server.http.replies import json_reply
from selfright.server.routing import Call, Endpoint
from selfright.server.service import new_id

_LONGEST_WINDOW_DAYS = 30
_MOST_UNFINISHED = 1000  # of one key
_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]


class BatchRequest(Body, kw_only=True):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Annotated[dict[_Key, _Value], Meta(max_length=16)] | None = None
    output_expires_after: Expiry | None = None


async def _create(call: Call, body: BatchRequest) -> Response:
    runner, owner, now = runner_of(call), caller.get(), int(time.time())
    batch = Batch(
        id=new_id("batch_"),
        endpoint=endpoint_at(body.endpoint, "endpoint").path,
        model=call.models.all[0].name,
        input_file_id=body.input_file_id,
        completion_window=body.completion_window,
        status="validating",
        created_at=now,
        expires_at=now + _window_seconds(body.completion_window),
        request_counts=RequestCounts(),
        usage=Usage(),
        metadata=body.metadata,
    )
    job = Job(batch, owner, kept_seconds(call, body.output_expires_after, "output_expires_after"))
    await check_room(call, 0)
    if sum(other.owner == owner for other in await on_disk(runner.store.jobs)) >= _MOST_UNFINISHED:
        raise HttpError(
            429, f"You have {_MOST_UNFINISHED} unfinished batches, the limit. Wait, or cancel some."
        )
    if not await on_disk(runner.store.add_batch, job):
        raise not_found("file", body.input_file_id, "input_file_id")
    runner.wake()
    return json_reply(batch)


def _window_seconds(window: str) -> int:
    match = re.fullmatch(r"([0-9]{1,4})([hd])", window)
    hours = int(match[1]) * (24 if match[2] == "d" else 1) if match else 0
    if not 1 <= hours <= 24 * _LONGEST_WINDOW_DAYS:
        raise RequestError(
            f'completion_window must be like "24h" or "7d", and at most {_LONGEST_WINDOW_DAYS} '
            f"days; got {shown(window)}.",
            "completion_window",
        )
    return hours * 3600


async def _list(call: Call) -> Response:
    return await list_page(call, "batches", Page)


async def _retrieve(call: Call) -> Response:
    return json_reply(await named(call, "batch", Store.batch))


async def _cancel(call: Call) -> Response:
    runner = runner_of(call)
    batch = await on_disk(runner.store.cancel, (await named(call, "batch", Store.batch)).id)
    if batch.status not in ("cancelling", "cancelled"):
        raise RequestError(f"{batch.id} cannot be cancelled: it has already {batch.status}.")
    runner.wake()
    return json_reply(batch)


_ONE = "/v1/batches/{batch_id}"
ROUTES = [
    Endpoint(
        "POST",
        "/v1/batches",
        _create,
        "Answer a file in the background",
        (BatchRequest,),
        needs_model=False,
    ),
    Endpoint("GET", "/v1/batches", _list, "Your batches, newest first", needs_model=False),
    Endpoint("GET", _ONE, _retrieve, "A batch's status and counts", needs_model=False),
    Endpoint("POST", f"{_ONE}/cancel", _cancel, "Stop it, and keep its answers", needs_model=False),
]
