"""/v1/files: a batch's input goes in, and its output and errors come out."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import FileResponse, Response

from selfright.protocol.errors import RequestError, UnavailableError
from selfright.server.batches.calls import (
    Expiry,
    Page,
    check_room,
    kept_seconds,
    list_page,
    named,
    on_disk,
    runner_of,
)
from selfright.server.batches.objects import File
from selfright.server.batches.store import Store
from selfright.server.http.access import caller
from selfright.server.http.failures import HttpError
from selfright.server.http.fields import Body, to_body
from selfright.server.http.replies import json_reply
from selfright.server.routing import Call, Endpoint, body_chunks
from selfright.server.service import new_id

_FORM_BYTES = 64 * 1024  # for the other fields, and the parts' headers
_LONGEST_NAME = 255
_GZIP = b"\x1f\x8b"


class _Fields(Body, kw_only=True):
    purpose: Literal["batch"]
    expires_after: Expiry | None = None


class _FilePage(Page, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    purpose: str = ""


async def _upload(call: Call) -> Response:
    runner = runner_of(call)
    if runner.upload_places.locked():
        raise UnavailableError(
            "The server is taking all the uploads that it can. Try again shortly."
        )
    async with runner.upload_places:
        form = await _read_form(call)
        try:
            return json_reply(await _keep(call, form))
        finally:
            await form.close()


async def _read_form(call: Call) -> FormData:
    """The file goes to a temporary one as it arrives."""
    headers = call.http.headers
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("The body must be multipart/form-data, with a file and a purpose.")
    _check_size(call, int(headers.get("content-length", 0)) - _FORM_BYTES)

    async def chunks() -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in body_chunks(call.options, call.http):
            size += len(chunk)
            _check_size(call, size - _FORM_BYTES)
            yield chunk

    parser = MultiPartParser(headers, chunks(), max_files=1, max_fields=16, max_part_size=1024)
    try:
        return await parser.parse()
    except MultiPartException as error:
        raise RequestError(f"The form cannot be read: {error.message}") from None


async def _keep(call: Call, form: FormData) -> File:
    upload = form.get("file")
    if not isinstance(upload, UploadFile):
        raise RequestError("file is required, and must have a file name.", "file")
    fields, size, now = _read_fields(form), upload.size or 0, int(time.time())
    _check_size(call, size)
    if await upload.read(2) == _GZIP:
        raise RequestError("The file is gzipped. Upload it as plain text.", "file")
    await upload.seek(0)
    await check_room(call, size)
    file = File(
        id=new_id("file-"),
        bytes=size,
        created_at=now,
        expires_at=now + kept_seconds(call, fields.expires_after, "expires_after"),
        filename=(upload.filename or "")[:_LONGEST_NAME].encode(errors="replace").decode(),
        purpose="batch",
        status="processed",
    )
    await on_disk(runner_of(call).store.add_upload, caller.get(), file, upload.file)
    return file


def _read_fields(form: FormData) -> _Fields:
    given: dict[str, Any] = {name: value for name, value in form.items() if name != "file"}
    if given.get("purpose") != "batch":
        raise RequestError('purpose must be "batch": files serve only as its input.', "purpose")
    # A form spells an object's fields as expires_after[seconds].
    keys = [key for key in Expiry.__struct_fields__ if f"expires_after[{key}]" in given]
    if keys:
        given["expires_after"] = {key: given.pop(f"expires_after[{key}]") for key in keys}
    fields: _Fields = to_body(given, [_Fields])
    return fields


def _check_size(call: Call, size: int) -> None:
    limit = call.options.batch_max_file_bytes
    if size > limit:
        raise HttpError(
            413,
            f"The file has at least {size} bytes; the limit is {limit} (--batch-max-file-bytes).",
            "file",
            "request_too_large",
        )


async def _list(call: Call) -> Response:
    return await list_page(call, "files", _FilePage)


async def _retrieve(call: Call) -> Response:
    return json_reply(await named(call, "file", Store.file))


async def _download(call: Call) -> Response:
    path = runner_of(call).store.path((await named(call, "file", Store.file)).id)
    return FileResponse(
        path,
        headers={"x-content-type-options": "nosniff"},
        media_type="application/octet-stream",
        stat_result=await on_disk(path.stat),
    )


async def _delete(call: Call) -> Response:
    file = await named(call, "file", Store.file)
    await on_disk(runner_of(call).store.delete_file, caller.get(), file.id)
    return json_reply({"id": file.id, "object": "file", "deleted": True})


_ONE = "/v1/files/{file_id}"
_UPLOAD = "Upload a batch's input, as a multipart form"
ROUTES = [
    Endpoint("POST", "/v1/files", _upload, _UPLOAD, needs_model=False, reads_own_body=True),
    Endpoint("GET", "/v1/files", _list, "Your files", needs_model=False),
    Endpoint("GET", _ONE, _retrieve, "A file's name, size and expiry", needs_model=False),
    Endpoint("GET", f"{_ONE}/content", _download, "Download a file", needs_model=False),
    Endpoint("DELETE", _ONE, _delete, "Delete a file", needs_model=False),
]
