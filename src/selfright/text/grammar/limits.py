"""How large a constraint may be, and what it may cost to compile. Shared by the process."""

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


def memory_for(size: int) -> int:
    """Bytes in which a source of `size` characters must compile. A long enum takes 160 for each."""
    return (256 << 20) + 200 * size


def over_the_time_limit(seconds: float) -> str:
    return f"it did not compile within {seconds:g} s (--schema-compile-timeout)"


def over_the_memory_limit(memory: int) -> str:
    return f"it did not compile within the limit of {memory >> 20} MiB of memory"
