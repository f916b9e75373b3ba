"""One of a pool's models: how it is measured, loaded and unloaded, and what outlasts its engine."""

from __future__ import annotations

import asyncio
import gc
import time
from dataclasses import dataclass, field
from dataclasses import replace as replace_options
from typing import TYPE_CHECKING

from msgspec.structs import replace

from selfright.frontend.downloading import measure, with_local_paths
from selfright.frontend.engine import Engine
from selfright.frontend.metrics import Metrics
from selfright.frontend.supervision.replica import KEPT_RESTARTS, Restart
from selfright.protocol.errors import RequestError
from selfright.server.models.interface import Model, Traits
from selfright.server.models.listed import Listed
from selfright.server.models.room import COMMON_BYTES, Room
from selfright.server.service import Service
from selfright.server.threads import in_own_thread
from selfright.system import host
from selfright.system.log import get_logger

if TYPE_CHECKING:
    from selfright.lora.request import LoRARequest
    from selfright.protocol.config import EngineConfig

logger = get_logger(__name__)


@dataclass(eq=False)
class Claim:
    """A request's wish for a model, and then its hold on it."""

    background: bool  # a line of a stored batch, which is run again if its model has to leave
    service: asyncio.Future[Service] = field(default_factory=asyncio.Future)


class PooledModel(Model):
    def __init__(self, listed: Listed) -> None:
        super().__init__(listed.config, listed.options)
        self.pinned = listed.pinned
        self.grant = 0  # bytes, once it has been measured
        self.reserved = 0  # its grant, while that is set aside
        self.loads = 0
        self.service: Service | None = None  # while it is loaded
        self.waiting: dict[Claim, None] = {}  # in order of arrival
        self.holding: set[Claim] = set()
        self.last_used = 0.0
        self.failed_at = 0.0
        self.displaced = False  # another model is waiting for its room
        self.dismissals = 0  # requests that are waiting for it to be unloaded
        self._listed = listed
        self._measured: EngineConfig | None = None  # with local paths, and its grant as its limit
        self._measuring = asyncio.Lock()
        self._adapters = {each.lora_name: each for each in listed.options.lora_modules}
        self._earlier_restarts: list[Restart] = []

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        return self.service.engine.loras if self.service else self._adapters

    @property
    def restarts(self) -> list[Restart]:
        return self._earlier_restarts + (self.engine.restarts if self.engine else [])

    @property
    def is_leaving(self) -> bool:
        return self.displaced or self.dismissals > 0

    @property
    def has_clients(self) -> bool:
        """Whether it is loading, or running what a client waits for."""
        return self.state == "loading" or any(not claim.background for claim in self.holding)

    async def measure(self, room: Room, limit: int) -> None:
        """Fetches it if need be, and settles its context and its grant, within `limit` bytes."""
        async with self._measuring:
            if self._measured is not None:
                return
            config = replace(self.config, memory_limit_bytes=limit, gpu_memory_utilization=1.0)
            config = await in_own_thread(lambda: with_local_paths(config))
            longest = self._listed.longest_context
            sizing = await in_own_thread(lambda: measure(config, longest))
            self.grant = room.grant(sizing)
            self.traits = Traits(sizing.context, sizing.purpose, sizing.takes_images)
            # A pooling model takes a context that was asked for over its checkpoint's own length.
            if sizing.purpose != "pool" or sizing.context == longest:
                config = replace(config, max_model_len=sizing.context)
            self._measured = replace(config, memory_limit_bytes=self.grant + COMMON_BYTES)

    async def load(self, code: str) -> Service:
        """`code` is the digest of what this server runs. Whatever happens, `unload` must follow."""
        config, listed = self._measured, self._listed
        assert config is not None
        self.metrics = metrics = self.metrics or Metrics.of(config)
        self.engine = await in_own_thread(
            lambda: Engine(config, listed.log_stats, listed.log_requests, metrics, code)
        )
        # The first time, an adapter that cannot be loaded is a fault in the settings.
        options = replace_options(self.options, lora_modules=[]) if self.loads else self.options
        service = Service(self.engine, options)
        await service.load()
        for name, adapter in self._adapters.items() if self.loads else ():
            try:
                await service.add_adapter(adapter)
            except RequestError as error:
                logger.warning("The adapter %r could not be loaded again: %s", name, error)
        host.release_free_memory()  # reading a tokenizer takes more than keeping it
        self.service, self.state, self.error = service, "loaded", None
        self.loads += 1
        self.last_used = time.monotonic()
        return service

    async def unload(self) -> None:
        """Returns once its memory is free. What is still running gets a 503."""
        self._adapters, self.service = self.adapters, None
        if self.engine is not None:
            await in_own_thread(self.engine.shutdown)
            self._earlier_restarts, self.engine = self.restarts[-KEPT_RESTARTS:], None
            gc.collect()  # its tokenizer is in a cycle, and may take more than a small model does
            host.release_free_memory()
        self.reserved = 0

    def note_failure(self, error: str) -> None:
        self.state, self.error, self.failed_at = "failed", error, time.monotonic()
        self._measured = None  # its files may be mended before the next attempt
