"""A forward pass as a list of calls, which is what every back end runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, is_dataclass
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast
from uuid import uuid4

from selfright.ops.matrices import Matrix, Vector

_Declaration = TypeVar("_Declaration", bound=Callable[..., Any])


class RowKind(NamedTuple):
    selected: bool = False  # the batch's outputs, not its tokens
    merged: int = 1  # this many of those make one row


TOKENS = RowKind()
OUTPUTS = RowKind(selected=True)

Windows = tuple[int | None, ...]  # for each page table, the tokens that it keeps; None for all


@dataclass(frozen=True, eq=False)
class Tensor:
    """Stands for an immutable [rows, width] float32 value. Heads lie side by side in a row."""

    width: int
    rows: RowKind = TOKENS

    def __post_init__(self) -> None:
        if self.width < 1:
            raise ValueError(f"a tensor cannot have a width of {self.width}")

    def like(self, width: int | None = None) -> Tensor:
        """A new tensor with the same rows."""
        return Tensor(self.width if width is None else width, self.rows)


@dataclass(frozen=True)
class Paged:
    """A layer of cache that grows with each token."""

    heads: int
    key_dim: int
    value_dim: int  # 0: the keys serve as values too
    window: int | None = None  # only the last this many tokens are ever read
    # Calls that give one name use one layer, in all the programs of a back end.
    name: str = field(default_factory=lambda: uuid4().hex)
    table: int = 0  # see tables.py


@dataclass(frozen=True)
class State:
    """A layer of cache that is one float32 array for each sequence."""

    shape: tuple[int, ...]


@dataclass(eq=False)
class Call:
    name: str
    arguments: dict[str, Any]  # all of them, in the declared order
    result: Tensor | list[Tensor] = field(default_factory=list)
    cache: Paged | State | None = None
    scratch: int = 0  # floats for each row, which it needs only while it runs
    place: str = "after the start"  # names its first weight, or the last before it

    @property
    def operands(self) -> list[Tensor]:
        return [value for value in self.arguments.values() if isinstance(value, Tensor)]

    @property
    def results(self) -> list[Tensor]:
        return self.result if isinstance(self.result, list) else [self.result]

    def weights(self) -> Iterator[Matrix | Vector]:
        return _weights_in(self.arguments.values())


@dataclass
class Needs:
    """What a forward pass asks of a batch."""

    max_rows: int
    max_outputs: int
    tokens: int | None = None  # the embedding table's length
    embedding_width: int = 0
    positions: int | None = None  # the position table's length
    input_widths: dict[str, int] = field(default_factory=dict)
    row_kinds: set[RowKind] = field(default_factory=set)
    paged: bool = False
    windows: Windows = (None,)
    state: bool = False
    staged: bool = False  # it is one of a pipeline's stages


@dataclass
class Recording:
    needs: Needs
    calls: list[Call] = field(default_factory=list)
    outputs: dict[str, Tensor] = field(default_factory=dict)  # draws are made from the first
    adaptable: list[Matrix] = field(default_factory=list)  # the matrices that an adapter may change
    _layers: dict[tuple[Any, ...], Paged] = field(default_factory=dict)  # by what is written there

    def output_index(self, name: str | None) -> int:
        if name is not None and name not in self.outputs:
            raise ValueError(f"there is no output {name!r}, only {list(self.outputs)}")
        return 0 if name is None else list(self.outputs).index(name)

    def add(self, call: Call, declare: Callable[[], Any]) -> None:
        """`declare` checks the call, which is by then the last of `calls`, and gives its result."""
        if weight := next(call.weights(), None):
            call.place = weight.name
        elif self.calls:
            call.place = "after " + self.calls[-1].place.removeprefix("after ")
        self.calls.append(call)
        try:
            call.result = declare()
            kinds = {tensor.rows for tensor in call.operands}
            if len(kinds | {TOKENS} if call.cache else kinds) > 1:
                raise ValueError("it cannot take these rows: some were selected or merged")
        except ValueError as error:
            raise ValueError(f"{call.name} {call.place}: {error}") from None
        if isinstance(call.cache, Paged) and call.name == "paged_attention":
            written = call.arguments["k"], call.arguments["v"], call.cache.heads, call.cache.window
            call.cache = self._layers.setdefault(written, call.cache)
        self.needs.row_kinds.update(tensor.rows for tensor in call.results)
        self.needs.paged |= isinstance(call.cache, Paged)
        self.needs.state |= isinstance(call.cache, State)


def operation(declaration: _Declaration) -> _Declaration:
    """Makes a method of `Ops` record each call to it. The method may call no other operation."""
    signature = inspect.signature(declaration)

    @wraps(declaration)
    def record(ops: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(ops, *args, **kwargs)
        bound.apply_defaults()
        arguments = {
            name: tuple(value) if isinstance(value, list) else value  # the caller may change it
            for name, value in list(bound.arguments.items())[1:]
        }
        call = Call(declaration.__name__, arguments)
        ops.recording.add(call, lambda: declaration(ops, **arguments))
        return call.result.copy() if isinstance(call.result, list) else call.result

    return cast(_Declaration, record)


def _weights_in(values: Iterable[Any]) -> Iterator[Matrix | Vector]:
    for value in values:
        if isinstance(value, Matrix | Vector):
            yield value
        elif isinstance(value, tuple | list):
            yield from _weights_in(value)
        elif is_dataclass(value):
            yield from _weights_in(vars(value).values())
