"""What generation and pooling return, under vLLM's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from selfright.ops.matrices import Floats

_Output = TypeVar("_Output")
_Other = TypeVar("_Other")


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the likeliest token
    decoded_token: str | None = None


# One mapping from token id for each position: the chosen token first, then the likeliest ones.
SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]  # None for the first token


@dataclass
class CompletionOutput:
    """One choice of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None  # None unless logprobs were asked for
    logprobs: SampleLogprobs | None = None
    # "stop", "length", "repetition", "abort" or "error"; None while running.
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # the stop string or id; None for an end token

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """`arrival_time` is wall-clock time. Each `_ts` is time.monotonic(), or 0 until it happens."""

    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int | None = None
    # What an encoder-decoder model's encoder read, if that was text. `prompt` is the decoder's.
    encoder_prompt: str | None = None
    encoder_prompt_token_ids: list[int] | None = None


@dataclass
class BeamSearchSequence:
    """`tokens` and `text` start with the prompt; `logprobs` covers only what was generated."""

    tokens: list[int]
    logprobs: SampleLogprobs
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first


@dataclass
class PoolingOutput:
    data: Floats  # [width]; or [tokens, width] for a task that gives a row for each token


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class LateChunk:
    token_range: tuple[int, int]
    char_range: tuple[int, int] | None  # None if it holds none of the text, as a special token


@dataclass
class LateChunkingMetadata:
    chunk_size: int
    input_tokens: int
    chunks: list[LateChunk]  # one for each row of the output
    strategy: str = "fixed_tokens"


@dataclass
class Entity:
    """A run of words with one label. It is text[start:end], counted in Unicode code points."""

    label: str  # without its B- or I-
    score: float  # the mean of its words'
    start: int
    end: int
    text: str


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    """The engine gives a PoolingOutput. LLM's embed, classify and score each give their own."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    late_chunking: LateChunkingMetadata | None = None
    # Of a text whose tokens were classified. A token that the tokenizer added covers None.
    offsets: list[tuple[int, int] | None] | None = None
    entities: list[Entity] | None = None

    def with_outputs(self, outputs: _Other) -> PoolingRequestOutput[_Other]:
        return PoolingRequestOutput(
            self.request_id, outputs, self.prompt_token_ids, self.num_cached_tokens
        )


EmbeddingRequestOutput = ClassificationRequestOutput = ScoringRequestOutput = PoolingRequestOutput


@dataclass
class TranscriptWord:
    word: str
    start: float  # seconds
    end: float


@dataclass
class TranscriptSegment:
    """A phrase or a sentence; or, if no times were asked for, a whole piece of the recording."""

    id: int
    seek: int  # where its piece starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    # These four are of its whole piece.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    logprobs: list[float]  # of `tokens`
    words: list[TranscriptWord] | None  # if their times were asked for


@dataclass
class Transcript:
    text: str
    language: str | None  # the code of the one spoken; None if it was to be detected in silence
    duration: float
    segments: list[TranscriptSegment]

    @property
    def words(self) -> list[TranscriptWord]:
        return [word for segment in self.segments for word in segment.words or ()]
