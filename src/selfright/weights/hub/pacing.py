"""Waits out a hub's rate limit, for as long as its answer asks."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from selfright.system.log import get_logger

_Result = TypeVar("_Result")

logger = get_logger(__name__)


def response_of(error: BaseException) -> Any:
    """The client reports some answers as a file missing from its cache, caused by the answer."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response for response in responses if response is not None), None)


def patiently(request: Callable[[], _Result], seconds: float) -> _Result:
    """Repeats it after HTTP 429, until the waits would add up to more than `seconds`."""
    backoff = 1.0
    while True:
        try:
            return request()
        except Exception as error:
            response = response_of(error)
            if response is None or response.status_code != 429:
                raise
            wait = max(asked_wait(response.headers) or backoff, 1)
            if wait > seconds:
                raise
        logger.warning("The hub limits requests (HTTP 429). Trying again in %.0f s.", wait)
        time.sleep(wait)
        seconds, backoff = seconds - wait, backoff * 2


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """In seconds. RateLimit comes with every answer, and counts only when nothing remains."""
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", after):
        return float(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    spent = re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else None
