"""Decodes a pickle into inert data.

Python's own unpickler imports and calls what a file names. This one never does: a name stays a
`Name` and a call stays a `Call`, and only the names that torch writes for tensors are let through.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from io import BytesIO
from typing import Any

STORAGE_TYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
    "torch.storage.UntypedStorage": "U8",
}
ELEMENT_TYPES = {"torch.float8_e4m3fn": "F8_E4M3"}  # newer than typed storages
REBUILD_TENSOR = "torch._utils._rebuild_tensor_v2"
REBUILD_UNTYPED_TENSOR = "torch._utils._rebuild_tensor_v3"
REBUILD_PARAMETER = "torch._utils._rebuild_parameter"
_DICTIONARY = "collections.OrderedDict"
_FUNCTIONS = {REBUILD_TENSOR, REBUILD_UNTYPED_TENSOR, REBUILD_PARAMETER, _DICTIONARY}
_NAMES = {*_FUNCTIONS, *STORAGE_TYPES, *ELEMENT_TYPES}

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MAX_STEPS = 2_000_000  # some 60,000 tensors; it bounds the memory that a file can claim


class ForbiddenNameError(Exception):
    """The pickle refers to something other than a tensor's parts."""


@dataclass(frozen=True, eq=False)
class Name:
    path: str


@dataclass(frozen=True, eq=False)
class Call:
    function: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Persistent:
    """A reference to data that lies outside the pickle."""

    identity: Any


def unpickle(stream: BytesIO) -> Any:
    """The stream's next pickle. Raises ValueError if it is malformed."""
    machine = _Machine()
    for count, (opcode, argument, position) in enumerate(pickletools.genops(stream)):
        if count > _MAX_STEPS:
            raise ValueError(f"its pickle is over the limit of {_MAX_STEPS:,} steps")
        try:
            machine.step(opcode.name, argument)
        except (LookupError, TypeError):
            raise ValueError(f"its pickle cannot {opcode.name} at byte {position}") from None
    if len(machine.stack) != 1:
        raise ValueError("its pickle does not hold one object")
    return machine.stack[0]


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_mark()
                list.extend(self.stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_mark()
                keys = items[::2]
                if not all(isinstance(key, str | int) for key in keys):
                    raise TypeError  # hashing a deeply nested tuple would overflow the C stack
                dict.update(self.stack[-1], zip(keys, items[1::2], strict=True))
            case "BUILD":
                self._pop(1)  # a state dict's version notes
            case _:
                value = self._value(opcode, argument)
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        match opcode:
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST":
                return []
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._pop_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "GLOBAL" | "STACK_GLOBAL":
                path = ".".join(argument.split(" ") if opcode == "GLOBAL" else self._pop(2))
                if path not in _NAMES:
                    raise ForbiddenNameError(path[:100])
                return Name(path)
            case "REDUCE":
                match self._pop(2):
                    case [Name(path), ()] if path == _DICTIONARY:
                        return {}
                    case [Name(path), tuple(arguments)]:
                        return Call(path, arguments)
        raise TypeError

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items
