"""A server of one model, which starts and ends with that model's engine."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from selfright.protocol.errors import RequestError, SelfrightError
from selfright.server.models.interface import Lease, Model, Models, Traits
from selfright.server.service import Service

if TYPE_CHECKING:
    from selfright.frontend.supervision.replica import Restart
    from selfright.lora.request import LoRARequest


class _Resident(Model):
    def __init__(self, service: Service) -> None:
        super().__init__(service.engine.config, service.options)
        self.engine = self._engine = service.engine
        self.state, self.pinned, self.metrics = "loading", True, service.engine.metrics

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        return self._engine.loras

    @property
    def restarts(self) -> list[Restart]:
        return self._engine.restarts


class OneModel(Models):
    def __init__(self, service: Service) -> None:
        super().__init__(service.options, [_Resident(service)])
        self._service, self._engine = service, service.engine

    async def _start(self) -> None:
        await self._service.load()
        [model], ready = self.all, self._engine.supervisor.started.result()
        model.state = "loaded"
        model.traits = Traits(
            self._engine.max_model_len,
            "transcribe" if ready.hears else "generate" if self._engine.generates else "pool",
            ready.image_geometry is not None,
        )

    async def acquire(self, name: str | None) -> Lease:
        """The route is left to check the name."""
        await self.wait_started()
        return Lease(self._service, lambda: None)

    async def load(self, model: Model) -> None:
        await self.wait_started()

    async def unload(self, model: Model) -> None:
        raise RequestError(
            "A server of one model keeps it loaded. To let it go, list it in --models.", "model"
        )

    async def wait_stopped(self) -> None:
        await asyncio.wrap_future(self._engine.supervisor.stopped)

    @property
    def failure(self) -> SelfrightError | None:
        return self._engine.failure

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    @property
    def ready(self) -> bool:
        return self._engine.ready

    @property
    def shares_memory(self) -> bool:
        return False

    def render_metrics(self) -> bytes:
        return self._engine.metrics.render()

    def close(self) -> None:
        self._service.close()
