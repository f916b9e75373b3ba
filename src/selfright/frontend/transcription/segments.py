"""Reads the output for one piece of a recording as segments and words, and judges it."""

from __future__ import annotations

import codecs
import zlib
from dataclasses import dataclass
from itertools import groupby

from selfright.frontend.requests.generation import GenerationRequest
from selfright.frontend.transcription.dialects import Dialect
from selfright.outputs import TranscriptSegment, TranscriptWord
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.text.languages import WITHOUT_SPACES

_TICK = SAMPLE_RATE // 50  # samples from one time token, or row of the encoder, to the next
_FRAME = SAMPLE_RATE // 100  # the unit of a segment's `seek`
# Whisper's authors chose these three.
_MOST_COMPRESSION = 2.4
_LEAST_LOGPROB = -1.0
_NO_SPEECH = 0.6
_LEAST_PROGRESS = SAMPLE_RATE

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True)
class _Run:
    """Text between two times."""

    places: list[int]  # of its tokens in the output
    start: int  # in samples, within the piece
    stop: int | None  # None if the output ends first


class Reading:
    """What one finished request made of the samples in `piece`."""

    def __init__(self, request: GenerationRequest, piece: range, dialect: Dialect) -> None:
        choice, opening = request.choices[0], dialect.opening(request)
        self._piece = piece
        self._dialect = dialect
        self._tokens = choice.tokens
        self._starts = choice.starts
        self._temperature = request.params.temperature
        self.was_cut_short = choice.finish_reason != "stop"
        self._logprobs = [r[t].logprob for t, r in zip(choice.tokens, choice.logprobs, strict=True)]

        self.language, self.no_speech_prob = opening.language, opening.no_speech_prob
        said = self._logprobs[opening.length :]
        self.avg_logprob = sum(said) / max(len(said), 1)
        self._runs = self._find_runs(opening.length)
        text = b"".join(self._bytes(run.places) for run in self._runs)
        self.compression_ratio = len(text) / len(zlib.compress(text))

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
        first_time = self._dialect.first_time
        is_open = self.was_cut_short or min(self._tokens[-3:-1], default=0) >= first_time
        if not (is_open and closed and closed[-1] >= _LEAST_PROGRESS):
            return range(0)
        return self._piece[closed[-1] :]

    def segments(self) -> list[TranscriptSegment]:
        """With an `id` of 0. Text that is said to start past the piece's end was never spoken."""
        length, has_rest = len(self._piece), bool(self.rest)
        return [
            self._segment(run, min(run.stop or length, length))
            for run in self._runs
            if run.start < length and (run.stop or not has_rest) and self._bytes(run.places).strip()
        ]

    def _find_runs(self, first: int) -> list[_Run]:
        runs, start, first_time = [], 0, self._dialect.first_time
        places: list[int] = []
        for place, token in enumerate(self._tokens[first:], first):
            if token < self._dialect.first_control:
                places.append(place)
            elif token >= first_time:
                time = int(token - first_time) * _TICK
                runs += [_Run(places, start, time)] if places else []
                places, start = [], time
        return runs + ([_Run(places, start, None)] if places else [])

    def _segment(self, run: _Run, stop: int) -> TranscriptSegment:
        text = self._bytes(run.places).decode(errors="replace").rstrip()
        return TranscriptSegment(
            id=0,
            seek=self._piece.start // _FRAME,
            start=self._seconds(run.start),
            end=self._seconds(stop),
            text=text if self.language in WITHOUT_SPACES else f" {text.lstrip()}",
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
        return b"".join(self._dialect.tokenizer.spelling(self._tokens[place]) for place in places)

    def _seconds(self, sample: int) -> float:
        return round((self._piece.start + sample) / SAMPLE_RATE, 3)
