"""A checked request, and its output so far.

The supervisor's thread writes the output, and the caller's thread takes it. Nothing is queued
between them: a caller that reads slowly gets fewer and larger outputs.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from selfright.outputs import CompletionOutput, RequestMetrics, SampleLogprobs
from selfright.protocol.encoder_decoder import EncoderInput
from selfright.protocol.errors import SelfrightError
from selfright.protocol.messages import Adapter, Image, SequenceSpec, SuppliedRows, Update
from selfright.system import log

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from selfright.text.detokenizer import Detokenizer


@dataclass(slots=True, eq=False)
class Choice:
    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: SampleLogprobs = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    cached_tokens: int = 0
    preemptions: int = 0
    scheduled_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    detokenizer: Detokenizer | None = None
    new_text: list[str] = field(default_factory=list)  # since the caller last took an output
    starts: list[int] | None = None  # as in an Update
    taken_tokens: int = 0
    taken: CompletionOutput | None = None  # the last cumulative output


@dataclass(slots=True, eq=False)
class Series:
    """Requests that run in turn for one result, as a beam search's steps do.

    A pause treats them as one request, so all run on the same weights. The supervisor sets these.
    """

    has_begun: bool = False
    has_ended: bool = False


@dataclass(slots=True, eq=False, kw_only=True, repr=False)
class Request(ABC):
    """What generating and pooling have in common: all that the journal needs to know."""

    request_id: str
    prompt_token_ids: list[int]
    params: Any
    adapter: Adapter | None
    cache_salt: str | None
    priority: int
    arrived_at: float
    choices: list[Choice]
    prompt: str | None = None
    images: list[Image] = field(default_factory=list)
    encoder_input: EncoderInput | None = None
    max_tokens: int = 0
    supplied: SuppliedRows | None = None
    end_tokens: frozenset[int] = frozenset()  # the model's own, unless they are ignored
    background: bool = False  # it gives way to other requests, and takes no place in their queue
    tenant: str = ""  # stands for its API key
    submission: int = 0  # the same for requests that were submitted together, which share as one
    series: Series | None = None
    subject: str = field(default_factory=log.subject.get)  # for lines that other threads log

    # Called when there is something to take: on `loop`, or with none on the supervisor's thread.
    notify: Callable[[], object] | None = None
    loop: AbstractEventLoop | None = None

    error: SelfrightError | None = None
    timings: RequestMetrics = field(default_factory=RequestMetrics)
    _unfinished: int = 0
    _cached_tokens: int | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._unfinished = len(self.choices)
        self.timings.arrival_time = time.time() - (time.monotonic() - self.arrived_at)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def input_tokens(self) -> int:
        """With those that an encoder reads."""
        return len(self.prompt_token_ids) + (self.encoder_input.length if self.encoder_input else 0)

    @property
    def has_grammar(self) -> bool:
        return False

    @property
    @abstractmethod
    def has_output(self) -> bool: ...

    @abstractmethod
    def apply(self, choice: Choice, update: Update, now: float) -> int:
        """Takes in a worker's update, and returns how many tokens it added."""

    @abstractmethod
    def end(self, error: SelfrightError | None) -> None:
        """Cuts every unfinished choice short: with an error, or without one as aborted."""

    @abstractmethod
    def take(self, raise_error: bool = False) -> Any:
        """The next output, or None if nothing is new.

        A failure that an output can report is raised only with `raise_error`, once any new tokens
        have been taken.
        """

    @abstractmethod
    def spec(self, id_: int, choice: Choice) -> SequenceSpec:
        """What a worker needs to carry this choice on from where it is."""

    def note_scheduled(self, choice: Choice, began: float, cached_tokens: int | None) -> None:
        choice.scheduled_at = max(began, self.timings.queued_ts)
        self.timings.scheduled_ts = self.timings.scheduled_ts or choice.scheduled_at
        choice.cached_tokens = min(cached_tokens or 0, len(self.prompt_token_ids))
        if self._cached_tokens is None:
            self._cached_tokens = cached_tokens

    def _prompt_spec(self, id_: int, **fields: Any) -> SequenceSpec:
        return SequenceSpec(
            id=id_,
            prompt=self.prompt_token_ids,
            adapter=self.adapter,
            images=self.images,
            encoder_input=self.encoder_input,
            cache_salt=self.cache_salt,
            priority=self.priority,
            supplied=self.supplied,
            background=self.background,
            tenant=self.tenant,
            submission=self.submission,
            **fields,
        )
