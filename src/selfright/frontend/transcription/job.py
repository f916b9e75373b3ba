"""One recording's transcription: which pieces run next, and what their outputs come to.

It runs nothing itself. While `next_round` gives requests, run them, and `accept` each as it ends.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, cast

from msgspec.structs import replace

from selfright.frontend.requests.encoder_prompts import SpeechPreparer
from selfright.frontend.requests.generation import GenerationRequest
from selfright.frontend.transcription.segments import Reading
from selfright.media.pauses import pieces
from selfright.media.sound import Samples, load_sound
from selfright.outputs import Transcript, TranscriptSegment
from selfright.protocol import checks
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.protocol.errors import RequestError
from selfright.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine
    from selfright.frontend.requests.request import Request

ROUND_SIZE = 32  # pieces that run at once
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_PROBES = 3  # pieces that are listened to in turn, for the language


@dataclass(frozen=True, kw_only=True)
class TranscriptionOptions:
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None  # that is spoken; None detects it
    languages: Sequence[str] = ()  # those to detect it among
    prompt: str = ""  # text that might have come before: it sets the spelling and the style
    timestamps: Literal["segment", "word"] | None = None
    temperature: float = 0.0  # at 0, a piece that goes wrong is tried again at higher ones
    sampling: Mapping[str, Any] = field(default_factory=dict)  # other fields of SamplingParams
    priority: int = 0
    cache_salt: str | None = None


@dataclass(eq=False)
class _Piece:
    samples: range
    readings: list[Reading] = field(default_factory=list)  # one for each try
    segments: list[TranscriptSegment] | None = None  # once it is settled


class Transcription:
    def __init__(
        self, engine: Engine, audio: Any, options: TranscriptionOptions, name: str, field: str
    ) -> None:
        """Checks the options and decodes the audio, which errors call `field`. It blocks."""
        preparer = engine.preparer()
        if not isinstance(preparer, SpeechPreparer):
            raise RequestError(
                "This model does not take sound. Use one such as openai/whisper-small.", "model"
            )
        self._engine, self._options, self._name = engine, options, name
        self._controls, self._longest = preparer.tokens, preparer.limits.samples
        self._languages = self._check(options, bool(preparer.limits.aligns))
        self._prompt = self._controls.prompt(options.prompt, engine.max_model_len // 2 - 1)
        self._params(options.temperature)

        self._samples: Samples = load_sound(audio, engine.config.max_audio_seconds, field)
        self._pieces = self._pieces_in(range(len(self._samples)))
        self._running: dict[Request, _Piece] = {}
        self._probes: list[Reading] = []
        self._is_probing = len(self._pieces) > 1 and len(self._languages) > 1
        self._language: str | None = None
        self._segments: list[TranscriptSegment] = []

    @property
    def duration(self) -> float:
        return len(self._samples) / SAMPLE_RATE

    @property
    def seconds_done(self) -> float:
        left = sum(len(piece.samples) for piece in self._pieces if piece.segments is None)
        return self.duration - left / SAMPLE_RATE

    @property
    def held_bytes(self) -> int:
        return self._samples.nbytes

    def next_round(self) -> list[Request]:
        """Empty once all is done. It blocks."""
        due = [piece for piece in self._pieces if piece.segments is None][:ROUND_SIZE]
        if self._is_probing:
            due = [self._pieces[len(self._probes)]]
        self._running = {self._request(piece): piece for piece in due}
        return list(self._running)

    def accept(self, request: Request) -> list[TranscriptSegment]:
        """The segments that this completes, in the recording's order. Raises its error, if any."""
        piece, tokenizer = self._running.pop(request), self._engine.tokenizer
        if request.error:
            raise request.error
        assert tokenizer is not None
        done = cast(GenerationRequest, request)
        reading = Reading(done, piece.samples, tokenizer, self._controls)
        if self._is_probing:
            self._detect(reading)
        else:
            self._judge(piece, reading)
        first = len(self._segments)
        while self._pieces and (segments := self._pieces[0].segments) is not None:
            del self._pieces[0]
            for segment in segments:
                segment.id = len(self._segments)
                self._segments.append(segment)
        return self._segments[first:]

    def result(self) -> Transcript:
        given = self._controls.code(self._languages[0]) if len(self._languages) == 1 else None
        text = "".join(segment.text for segment in self._segments).lstrip()
        return Transcript(text, given or self._language, self.duration, self._segments)

    def _check(self, options: TranscriptionOptions, can_align: bool) -> list[int]:
        """Returns the languages that it may be in."""
        controls = self._controls
        if options.task not in controls.tasks:
            raise checks.invalid("task", "transcribe or translate", options.task)
        if options.timestamps not in (None, "segment", "word"):
            raise checks.invalid("timestamps", "segment, word or None", options.timestamps)
        if options.task == "translate" and not controls.is_multilingual:
            raise RequestError("This model knows only English, so it cannot translate.", "model")
        if options.timestamps == "word" and not can_align:
            raise RequestError(
                "This model cannot time words: its generation_config.json lists no "
                "alignment_heads, or some that it lacks. Ask for the times of segments.",
                "timestamp_granularities",
            )
        checks.instance("prompt", options.prompt, str)
        if options.language:
            checks.instance("language", options.language, str)
            return [controls.language(options.language, "language")]
        listed = checks.texts("languages", options.languages)
        return list({controls.language(x, "languages") for x in listed}) or controls.usual_languages

    def _params(self, temperature: float) -> Any:
        """Unless the caller chooses a seed or a temperature, a recording has one transcript."""
        given = {"max_tokens": None, "seed": None if self._options.temperature else 0}
        given |= self._options.sampling
        params = SamplingParams(**given, temperature=temperature, detokenize=False)  # type: ignore[arg-type]
        return self._engine.check(params, RequestOutputKind.FINAL_ONLY)

    def _request(self, piece: _Piece) -> Request:
        options, controls = self._options, self._controls
        prompt: Any = {
            "prompt_token_ids": self._prompt,
            "multi_modal_data": {"audio": self._samples[piece.samples.start : piece.samples.stop]},
            "cache_salt": options.cache_salt,
        }
        params = self._params(options.temperature or _TEMPERATURES[len(piece.readings)])
        prepared = self._engine.prepare(prompt, params, self._name, priority=options.priority)
        request = cast(GenerationRequest, prepared)
        times, aligns = bool(options.timestamps), options.timestamps == "word"
        request.sampling = replace(
            request.sampling,
            speech=controls.rules(self._languages, options.task, times, aligns),
            max_tokens=1 if self._is_probing else request.max_tokens,
            vocab_limit=controls.vocab_size,  # older tokenizers lack the times
            logprobs=0,
            logprob_token_ids=(controls.no_speech,),
        )
        return request

    def _detect(self, probe: Reading) -> None:
        """All pieces take one language. The cache keeps the encoder's work on those probed."""
        self._probes.append(probe)
        if not probe.doubts_speech or len(self._probes) == min(_MOST_PROBES, len(self._pieces)):
            surest = min(self._probes, key=lambda reading: reading.no_speech_prob)
            self._languages = [self._controls.languages[surest.language]]
            self._is_probing = False

    def _judge(self, piece: _Piece, reading: Reading) -> None:
        """Settles the piece, or leaves it for another try."""
        if reading.doubts_speech and reading.is_unsure:
            piece.segments = []
            return
        piece.readings.append(reading)
        may_retry = not self._options.temperature and len(piece.readings) < len(_TEMPERATURES)
        if may_retry and (reading.repeats or reading.is_unsure):
            return
        best = max(piece.readings, key=lambda each: (not each.repeats, each.avg_logprob))
        piece.segments = best.segments()
        self._language = self._language or best.language
        after, rest = self._pieces.index(piece) + 1, best.rest
        self._pieces[after:after] = self._pieces_in(rest) if rest else []

    def _pieces_in(self, run: range) -> list[_Piece]:
        found = pieces(self._samples[run.start : run.stop], self._longest)
        return [_Piece(run[each.start : each.stop]) for each in found]
