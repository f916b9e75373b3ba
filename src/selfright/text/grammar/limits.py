"""How large a constraint may be, and how long it may take to compile. Shared by the process."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class SchemaLimits:
    bytes: int = 4 << 20
    depth: int = 128  # of nested objects and arrays, as the schema is written
    seconds: float = 10.0


SCHEMA_LIMITS = SchemaLimits()


def set_limits(bytes: int, depth: int, seconds: float) -> None:
    SCHEMA_LIMITS.bytes, SCHEMA_LIMITS.depth, SCHEMA_LIMITS.seconds = bytes, depth, seconds
