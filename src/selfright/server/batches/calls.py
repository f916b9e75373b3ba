"""What the routes of files and of batches share: the folder, its limits, and lists in pages."""

from __future__ import annotations

import asyncio
import sqlite3
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from starlette.responses import Response

from selfright.protocol.errors import RequestError
from selfright.server.batches.runner import Runner
from selfright.server.batches.store import Store
from selfright.server.http.access import caller
from selfright.server.http.failures import HttpError
from selfright.server.http.fields import Body, to_body
from selfright.server.http.replies import json_reply
from selfright.server.routing import Call
from selfright.system.log import get_logger

logger = get_logger(__name__)

_T = TypeVar("_T")


class Expiry(Body, kw_only=True):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=1)]


class Page(Body, kw_only=True):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Named(msgspec.Struct):
    id: str


def runner_of(call: Call) -> Runner:
    runner: Runner | None = call.http.app.state.batches
    if runner is None:
        raise HttpError(
            404, "Files and batches are off. Start the server with --batch-dir FOLDER to keep them."
        )
    return runner


async def on_disk(work: Callable[..., _T], *arguments: Any) -> _T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except (OSError, sqlite3.Error) as error:
        logger.error("--batch-dir cannot be used: %s", error)
        cause = getattr(error, "strerror", None) or error
        raise HttpError(503, f"The server's --batch-dir cannot be used: {cause}.") from None


def not_found(kind: str, name: str, param: str | None = None) -> HttpError:
    message = f"There is no {kind} {name[:100]!r}. It may have expired, or belong to another key."
    return HttpError(404, message, param, "not_found")


async def named(call: Call, kind: str, find: Callable[[Store, str, str], _T | None]) -> _T:
    """The caller's file or batch whose id is in the path."""
    name = call.http.path_params[f"{kind}_id"]
    if found := await on_disk(find, runner_of(call).store, caller.get(), name):
        return found
    raise not_found(kind, name)


def kept_seconds(call: Call, expiry: Expiry | None, param: str) -> int:
    longest = call.options.batch_retention_seconds
    if expiry is not None and expiry.seconds > longest:
        raise RequestError(
            f"{param}.seconds is {expiry.seconds}; the limit is {longest} "
            "(--batch-retention-days).",
            f"{param}.seconds",
        )
    return expiry.seconds if expiry else longest


async def check_room(call: Call, size: int) -> None:
    limit = call.options.batch_max_stored_bytes
    used = await on_disk(runner_of(call).store.bytes_used, caller.get())
    if used + size > limit:
        raise HttpError(
            413,
            f"Your files and batches take {used} bytes, and this adds {size}; the limit is {limit} "
            "(--batch-max-stored-bytes). Delete some files.",
            code="storage_full",
        )


async def list_page(call: Call, table: str, kind: type[Page]) -> Response:
    store = runner_of(call).store
    page = to_body(dict(call.http.query_params), [kind])
    newest_first, purpose = page.order == "desc", getattr(page, "purpose", "")
    arguments = (table, caller.get(), page.after, page.limit + 1, newest_first, purpose)
    if (found := await on_disk(store.page, *arguments)) is None:
        raise not_found("object", page.after, "after")
    data = found[: page.limit]
    first, last = (
        msgspec.json.decode(data[end], type=_Named).id if data else "" for end in (0, -1)
    )
    listed = {"object": "list", "data": list(map(msgspec.Raw, data))}
    return json_reply(listed | {"first_id": first, "last_id": last, "has_more": found != data})
