"""Follows a schema's $ref to the place that it names."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote


def follow_reference(root: Any, reference: str) -> Any:
    """None for anything but a pointer to a place in this schema."""
    start, *steps = unquote(reference).split("/")
    target = root if start == "#" else None
    for step in steps:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            known = step.isdecimal() and len(step) < 10 and int(step) < len(target)
            target = target[int(step)] if known else None
        else:
            target = target.get(step) if isinstance(target, dict) else None
    return target
