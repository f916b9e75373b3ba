"""LoRA adapters: which one each slot is for, and reading it in when a step first needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import msgspec

from selfright.backends.interface import Backend
from selfright.cache.pool import Pool
from selfright.ops.matrices import Floats, LowRank, Matrix
from selfright.protocol.errors import CheckpointError, RequestError
from selfright.protocol.messages import Adapter
from selfright.protocol.progress import ProgressPage
from selfright.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from selfright.weights.lora.adapter import LoraAdapter

NO_ADAPTER = -1
_READ_SECONDS = 60.0


def identity(adapter: Adapter | None) -> bytes:
    """Its files, not its name: a name may be given to other weights later."""
    return msgspec.msgpack.encode((adapter.path, adapter.fingerprint)) if adapter else b""


class AdapterSlots(Pool):
    """Running sequences hold their adapter's slot. The one idle longest makes way for a new one."""

    def has_room(self, adapter: Adapter | None) -> bool:
        return not adapter or bool(self.available) or self.find(identity(adapter)) is not None

    def acquire(self, adapter: Adapter | None) -> int:
        if adapter is None:
            return NO_ADAPTER
        if (slot := self.find(identity(adapter))) is not None:
            self.hold(slot)
        else:
            self.publish(slot := self.take(), identity(adapter))
        return slot

    def release(self, slot: int) -> None:
        if slot != NO_ADAPTER:
            self.drop(slot)


class Embeddings(Protocol):
    known_digest: str | None

    @property
    def matrix(self) -> Matrix: ...

    def adapted(self, tokens: Sequence[int], update: LowRank) -> Floats: ...


class AdapterLoader:
    """`share` has the other ranks, if there are any, read their parts."""

    def __init__(
        self,
        backend: Backend,
        base: Checkpoint,
        max_rank: int,
        progress: ProgressPage | None = None,
        share: Callable[[int, Adapter], None] | None = None,
        embeddings: Embeddings | None = None,
    ) -> None:
        self._embeddings = embeddings
        self._embedding_updates: dict[int, LowRank] = {}  # by slot
        self._backend = backend
        self._base = base
        self._max_rank = max_rank
        self._progress = progress
        self._share = share
        self._loaded: dict[int, tuple[str, str]] = {}

    def ensure(self, slot: int, adapter: Adapter) -> None:
        """Raises RequestError, with the reason, if the adapter cannot be used."""
        if self._loaded.get(slot) == (adapter.path, adapter.fingerprint):
            return
        self._loaded.pop(slot, None)
        self._embedding_updates.pop(slot, None)
        phase = self._progress.phase if self._progress else ""
        if self._progress:
            self._progress.enter("loading an adapter", _READ_SECONDS)
        try:
            opened = open_adapter(adapter, self._base, self._max_rank)
            self._backend.set_adapter(slot, opened.update_for)
            table = self._embeddings
            if table and opened.changes_embeddings:
                self._embedding_updates[slot] = opened.embedding_update(table.matrix)
            opened.check_all_used(sharded=self._share is not None)
            if self._share:
                self._share(slot, adapter)
        except CheckpointError as error:
            raise RequestError(str(error), "model") from error
        finally:
            if self._progress:
                self._progress.enter(phase)
        self._loaded[slot] = adapter.path, adapter.fingerprint

    def note_weights(self, digest: str) -> None:
        """Of the base model's files, as they were at the start."""
        if self._embeddings:
            self._embeddings.known_digest = digest

    def changes_embeddings(self, slot: int) -> bool:
        return slot in self._embedding_updates

    def embed(self, slot: int, tokens: Sequence[int]) -> Floats:
        """For a slot whose adapter changes the embeddings."""
        assert self._embeddings
        return self._embeddings.adapted(tokens, self._embedding_updates[slot])


def open_adapter(adapter: Adapter, base: Checkpoint, max_rank: int) -> LoraAdapter:
    from selfright.weights.lora.adapter import LoraAdapter

    opened = LoraAdapter(adapter.path, base, max_rank)
    if opened.fingerprint != adapter.fingerprint:
        raise CheckpointError(
            f"The files of the adapter {adapter.name!r} in {adapter.path} have changed since it "
            "was loaded. Load it again."
        )
    return opened
