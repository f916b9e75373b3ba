"""From a LoRARequest to the files that a worker reads. A restart loses none of them."""

from __future__ import annotations

import reprlib
from functools import lru_cache
from pathlib import Path

from selfright.lora.request import LoRARequest
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, RequestError
from selfright.protocol.messages import Adapter
from selfright.system.log import get_logger

logger = get_logger(__name__)

_PARAM = "lora_request"
_MOST_ADDED = 4096


class Adapters:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._added: dict[str, tuple[LoRARequest, Adapter]] = {}

    def added(self) -> dict[str, LoRARequest]:
        return {name: request for name, (request, _) in self._added.copy().items()}

    def add(self, request: LoRARequest, adapter: Adapter) -> None:
        if len(self._added) >= _MOST_ADDED and request.lora_name not in self._added:
            raise RequestError(f"At most {_MOST_ADDED} adapters can be added: remove one.", _PARAM)
        self._added[request.lora_name] = request, adapter

    def remove(self, name: str) -> bool:
        return self._added.pop(name, None) is not None

    def find(self, request: LoRARequest | Adapter | None) -> Adapter | None:
        """An added adapter means its files as they were then; any other, as they are now."""
        if request is None or isinstance(request, Adapter):
            return request
        known = self._added.get(request.lora_name) if isinstance(request, LoRARequest) else None
        return known[1] if known and known[0].lora_path == request.lora_path else self.open(request)

    def open(self, request: object) -> Adapter:
        """Fetches it if need be, and checks all that can be checked without the model."""
        if not isinstance(request, LoRARequest):
            raise RequestError(
                f"{_PARAM} must be a LoRARequest; got {reprlib.repr(request)}.", _PARAM
            )
        if not self._config.enable_lora:
            raise RequestError(
                f"{_PARAM} needs the engine to be started with --enable-lora.", _PARAM
            )
        from selfright.weights.hub.resolution import resolve_adapter

        try:
            request.lora_name.encode()
            folder = resolve_adapter(request.lora_path, self._config.download_dir)
            str(folder).encode()  # both have to cross to the worker
            fingerprint = _fingerprint(folder, _stamp(folder), self._config.max_lora_rank)
        except CheckpointError as error:
            raise RequestError(str(error), _PARAM) from None
        except (OSError, ValueError) as error:
            message = f"The adapter {request.lora_name!r} cannot be read: {error}."
            raise RequestError(message, _PARAM) from None
        return Adapter(request.lora_name, str(folder), fingerprint)


def _stamp(folder: Path) -> tuple[tuple[int, int], ...]:
    found = (file.stat() for file in sorted(folder.glob("adapter_*")))
    return tuple((stat.st_size, stat.st_mtime_ns) for stat in found)


@lru_cache(maxsize=1024)
def _fingerprint(folder: Path, stamp: object, max_rank: int) -> str:
    """`stamp` changes when the files do, so that many prompts with one adapter read it once."""
    from selfright.weights.lora.adapter import LoraAdapter

    adapter = LoraAdapter(folder, None, max_rank)
    for key in adapter.unknown_keys:
        logger.warning("The adapter in %s sets %r, which PEFT and Selfright ignore.", folder, key)
    return adapter.fingerprint
