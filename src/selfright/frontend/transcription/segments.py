"""Reads the output for one piece of a recording as segments and words, and judges it."""

from __future__ import annotations

import codecs
import math
import zlib
from dataclasses import dataclass
from itertools import groupby

from selfright.frontend.requests.generation import GenerationRequest
from selfright.frontend.requests.whisper_tokens import WhisperTokens
from selfright.outputs import TranscriptSegment, TranscriptWord
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.text.languages import WITHOUT_SPACES
from selfright.text.tokenization.tokenizer import Tokenizer

_TICK = SAMPLE_RATE // 50  # samples from one time token, or row of the encoder, to the next
_FRAME = SAMPLE_RATE // 100  # the unit of a segment's `seek`
# Whisper's authors chose these three.
_MOST_COMPRESSION = 2.4
_LEAST_LOGPROB = -1.0
_NO_SPEECH = 0.6
_LEAST_PROGRESS = _SHORTEST_REST = SAMPLE_RATE

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True)
class _Run:
    """Text between two times."""

    places: list[int]  # of its tokens in the output
    start: int  # in samples, within the piece
    stop: int | None  # None if the output ends first


class Reading:
    """What one finished request made of the samples in `piece`."""

    def __init__(
        self,
        request: GenerationRequest,
        piece: range,
        tokenizer: Tokenizer,
        controls: WhisperTokens,
    ) -> None:
        choice, rules = request.choices[0], request.sampling.speech
        assert rules is not None
        self._piece = piece
        self._tokenizer = tokenizer
        self._controls = controls
        self._tokens = choice.tokens
        self._starts = choice.starts
        self._temperature = request.params.temperature
        self._was_cut_short = choice.finish_reason != "stop"
        self._logprobs = [r[t].logprob for t, r in zip(choice.tokens, choice.logprobs, strict=True)]

        self.language = controls.code(choice.tokens[0]) if controls.is_multilingual else "en"
        self.no_speech_prob = math.exp(choice.logprobs[0][controls.no_speech].logprob)
        said = self._logprobs[len(rules.opening) :]
        self.avg_logprob = sum(said) / max(len(said), 1)
        text = self._bytes([at for at, token in enumerate(choice.tokens) if token < controls.end])
        self.compression_ratio = len(text) / len(zlib.compress(text))
        self._runs = self._find_runs()

    @property
    def repeats(self) -> bool:
        return self.compression_ratio > _MOST_COMPRESSION

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < _LEAST_LOGPROB

    @property
    def doubts_speech(self) -> bool:
        return self.no_speech_prob > _NO_SPEECH

    @property
    def rest(self) -> range:
        """What the model left for another pass: it opened a segment, and did not close it."""
        closed = [run.stop for run in self._runs if run.stop is not None]
        is_open = self._was_cut_short or min(self._tokens[-3:-1], default=0) > self._controls.end
        if not (is_open and closed and closed[-1] >= _LEAST_PROGRESS):
            return range(0)
        rest = self._piece[closed[-1] :]
        return rest if len(rest) >= _SHORTEST_REST else range(0)

    def segments(self) -> list[TranscriptSegment]:
        """With an `id` of 0. Text that is said to start past the piece's end was never spoken."""
        length, has_rest = len(self._piece), bool(self.rest)
        return [
            self._segment(run, min(run.stop or length, length))
            for run in self._runs
            if run.start < length and (run.stop or not has_rest) and self._bytes(run.places).strip()
        ]

    def _find_runs(self) -> list[_Run]:
        runs, start, first_time = [], 0, self._controls.first_time
        places: list[int] = []
        for place, token in enumerate(self._tokens):
            if token < self._controls.end:
                places.append(place)
            elif token >= first_time:
                time = (token - first_time) * _TICK
                runs += [_Run(places, start, time)] if places else []
                places, start = [], time
        return runs + ([_Run(places, start, None)] if places else [])

    def _segment(self, run: _Run, stop: int) -> TranscriptSegment:
        return TranscriptSegment(
            id=0,
            seek=self._piece.start // _FRAME,
            start=self._seconds(run.start),
            end=self._seconds(stop),
            text=self._bytes(run.places).decode(errors="replace").rstrip(),
            tokens=[self._tokens[place] for place in run.places],
            temperature=self._temperature,
            avg_logprob=self.avg_logprob,
            compression_ratio=self.compression_ratio,
            no_speech_prob=self.no_speech_prob,
            logprobs=[self._logprobs[place] for place in run.places],
            words=None if self._starts is None else self._words(run.places, self._starts),
        )

    def _words(self, places: list[int], starts: list[int]) -> list[TranscriptWord]:
        """A word keeps its punctuation, which takes none of its time: that is where pauses fall."""
        utf8, number, first = _Utf8Decoder(errors="replace"), 0, None
        parts = []  # whole characters: their word's number, their text, and their tokens' places
        for place in places:
            first = place if first is None else first
            if text := utf8.decode(self._bytes([place])):
                is_spoken = any(map(str.isalnum, text))
                number += text[0].isspace() or (is_spoken and self.language in WITHOUT_SPACES)
                parts.append((number, text, is_spoken, first, place + 1))
                first = None
        times = [*(row * _TICK for row in starts), len(self._piece)]
        words = []
        for _, grouped in groupby(parts, lambda part: part[0]):
            word = list(grouped)
            spoken = [part for part in word if part[2]] or word
            if text := "".join(part[1] for part in word).strip():
                start, end = times[spoken[0][3]], times[spoken[-1][4]]
                words.append(TranscriptWord(text, self._seconds(start), self._seconds(end)))
        return words

    def _bytes(self, places: list[int]) -> bytes:
        return b"".join(self._tokenizer.spelling(self._tokens[place]) for place in places)

    def _seconds(self, sample: int) -> float:
        return round((self._piece.start + sample) / SAMPLE_RATE, 3)
