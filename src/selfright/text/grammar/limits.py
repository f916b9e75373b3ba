"""How large a constraint may be, and what it may cost to compile. Shared by the process."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class SchemaLimits:
    bytes: int = 4 << 20
    depth: int = 128  # of nested objects and arrays, as the schema is written
    seconds: float = 10.0


SCHEMA_LIMITS = SchemaLimits()
_OVER_A_LIMIT = "it did not compile within"


def set_limits(bytes: int, depth: int, seconds: float) -> None:
    SCHEMA_LIMITS.bytes, SCHEMA_LIMITS.depth, SCHEMA_LIMITS.seconds = bytes, depth, seconds


def memory_for(size: int) -> int:
    """Bytes in which a source of `size` characters must compile. A long enum takes 160 for each."""
    return (256 << 20) + 200 * size


def is_over_a_limit(reason: str) -> bool:
    return reason.startswith(_OVER_A_LIMIT)


def over_the_time_limit(seconds: float) -> str:
    return f"{_OVER_A_LIMIT} {seconds:g} s (--schema-compile-timeout)"


def over_the_memory_limit(memory: int) -> str:
    return f"{_OVER_A_LIMIT} the limit of {memory >> 20} MiB of memory"
