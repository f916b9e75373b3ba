"""What the routes and the lifecycle know of a server's models."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from selfright.protocol.errors import SelfrightError, UnavailableError
from selfright.server.service import Service, no_such_model
from selfright.system.deadlines import awake_waits

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine
    from selfright.frontend.metrics import Metrics
    from selfright.frontend.supervision.replica import Restart
    from selfright.lora.request import LoRARequest
    from selfright.protocol.config import EngineConfig
    from selfright.protocol.sizing import Purpose
    from selfright.server.options import ServerOptions

State = Literal["unloaded", "loading", "loaded", "unloading", "failed"]


class Traits(NamedTuple):
    context: int
    purpose: Purpose
    takes_images: bool


class Model(ABC):
    def __init__(self, config: EngineConfig, options: ServerOptions) -> None:
        self.config = config
        self.options = options
        self.name = config.served_model_names[0]
        self.state: State = "unloaded"
        self.error: str | None = None  # why its state is "failed"
        self.pinned = False
        self.traits: Traits | None = None  # once its files have been read
        self.engine: Engine | None = None  # from the start of a load to the end of the unload
        self.metrics: Metrics | None = None  # from its first load on

    @property
    def names(self) -> list[str]:
        return [*self.config.served_model_names, *self.adapters]

    @property
    @abstractmethod
    def adapters(self) -> dict[str, LoRARequest]: ...

    @property
    @abstractmethod
    def restarts(self) -> list[Restart]: ...


@dataclass(frozen=True)
class Lease:
    """Its model stays loaded until it is closed."""

    service: Service
    close: Callable[[], None]


class Models(ABC):
    def __init__(self, options: ServerOptions, models: Sequence[Model]) -> None:
        self.options = options
        self.all = models
        self.started_at = int(time.time())
        self.bytes_in_flight = 0
        self.started = False  # those that are loaded at the start have each run a request
        self._start_ended = asyncio.Event()

    @property
    def names(self) -> list[str]:
        return [name for model in self.all for name in model.names]

    @property
    def engines(self) -> list[Engine]:
        return [model.engine for model in self.all if model.engine]

    def find(self, name: str | None) -> Model:
        """By any of its names, or an adapter's. No name means the first."""
        for model in self.all:
            if not name or name in model.names:
                return model
        raise no_such_model(str(name), self.names)

    async def start(self) -> None:
        await self._start()
        self.started = True
        self._start_ended.set()

    def abandon_start(self) -> None:
        self._start_ended.set()

    async def wait_started(self) -> None:
        for seconds in awake_waits(self.options.client_timeout):
            if self._start_ended.is_set():
                break
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._start_ended.wait(), seconds)
        if not self._start_ended.is_set():
            raise UnavailableError("The model is still loading. Try again shortly.")
        if not self.started:
            raise UnavailableError("The server stopped before its model had loaded.")

    async def drain(self, seconds: float) -> None:
        """Refuses new work, and fails what is still running after `seconds`."""
        await asyncio.gather(*(asyncio.wrap_future(each.drain(seconds)) for each in self.engines))

    @abstractmethod
    async def _start(self) -> None:
        """Raises if the server should not start."""

    @abstractmethod
    async def acquire(self, name: str | None) -> Lease:
        """Waits until that model can take a request."""

    @abstractmethod
    async def load(self, model: Model) -> None: ...

    @abstractmethod
    async def unload(self, model: Model) -> None: ...

    @abstractmethod
    async def wait_stopped(self) -> None:
        """Returns if the server has nothing left to serve with."""

    @property
    @abstractmethod
    def failure(self) -> SelfrightError | None:
        """Why it has nothing left, unless it was told to stop."""

    @property
    @abstractmethod
    def healthy(self) -> bool: ...

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @property
    @abstractmethod
    def shares_memory(self) -> bool:
        """Whether each model must keep to what was set aside for it."""

    @abstractmethod
    def render_metrics(self) -> bytes: ...

    @abstractmethod
    def close(self) -> None: ...
