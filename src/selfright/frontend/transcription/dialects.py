"""How each kind of speech model is asked for a transcript, and how its output opens."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from selfright.frontend.requests.encoder_prompts import SpeechPreparer
from selfright.frontend.requests.generation import GenerationRequest
from selfright.frontend.requests.prompts import need_tokenizer
from selfright.frontend.requests.sound_prompts import SoundInPromptPreparer
from selfright.frontend.transcription.options import TranscriptionOptions
from selfright.protocol.errors import RequestError
from selfright.protocol.messages import Sampling
from selfright.text.languages import NAMES, language_code

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine

_LONGEST_TOKEN = 32  # characters
_QWEN_LANGUAGES = re.findall(
    r"\w+",
    "ar cs da de el en es fa fi fr hi hu id it ja ko mk ms nl pl pt ro ru sv th tl tr vi yue zh",
)
_QWEN_MARK = "<asr_text>"
_QWEN_MOST_TOKENS = 512  # of a prompt's text, and of one piece's


class Opening(NamedTuple):
    """What comes before the text in an output."""

    length: int
    language: str | None
    no_speech_prob: float


class Dialect(ABC):
    """For one recording. Making one refuses the options that the model cannot honour."""

    longest: int  # samples in a piece
    languages: list[str]  # that it may be in; none if each piece's is left to the model
    prompt: list[int]
    first_control: int  # tokens from this one on are not text
    first_time: float = math.inf

    def __init__(self, engine: Engine, options: TranscriptionOptions) -> None:
        self.tokenizer = need_tokenizer(engine.tokenizer, "audio")
        self._options = options

    @abstractmethod
    def sampling(self, usual: Sampling) -> Sampling:
        """With the logprobs that a Reading needs."""

    @abstractmethod
    def opening(self, finished: GenerationRequest) -> Opening: ...

    def _asked_languages(self, known: Collection[str]) -> list[str]:
        options = self._options
        if options.language and options.languages:
            raise RequestError("Give language or languages, not both.", "languages")
        field = "language" if options.language else "languages"
        asked = [options.language] if options.language else options.languages
        for given in asked:
            if language_code(given) not in known:
                listed = ", ".join(sorted(known))
                raise RequestError(f"{field} is {given[:40]!r}. This model knows {listed}.", field)
        return sorted({language_code(given) for given in asked})

    def _prompt_tokens(self, lead: str, most: int) -> list[int]:
        """The last `most` of them. Every control token starts with <, so none is made."""
        if not (text := self._options.prompt.strip()[-most * _LONGEST_TOKEN :]) or most < 1:
            return []
        parts = filter(None, re.split("(?<=<)", lead + text))
        return [token for part in parts for token in self._encode(part)][-most:]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode_prompt(text, 4 * len(text), add_special_tokens=False)


class _Whisper(Dialect):
    def __init__(self, engine: Engine, options: TranscriptionOptions, of: SpeechPreparer) -> None:
        super().__init__(engine, options)
        self._tokens = tokens = of.tokens
        if options.task == "translate" and not tokens.is_multilingual:
            raise RequestError("This model knows only English, so it cannot translate.", "model")
        if options.timestamps == "word" and not of.limits.aligns:
            raise RequestError(
                "This model cannot time words: its generation_config.json lists no "
                "alignment_heads, or some that it lacks. Ask for the times of segments.",
                "timestamp_granularities",
            )
        self.longest = of.limits.samples
        self.first_control, self.first_time = tokens.end, tokens.first_time
        self._codes = {token: code for code, token in tokens.languages.items()}
        usual = [self._codes[token] for token in tokens.usual_languages]
        self.languages = self._asked_languages(tokens.languages) or usual
        earlier = self._prompt_tokens(" ", engine.max_model_len // 2 - 1)
        self.prompt = [tokens.earlier_text, *earlier, tokens.start] if earlier else [tokens.start]

    def sampling(self, usual: Sampling) -> Sampling:
        tokens, task, times = self._tokens, self._options.task, self._options.timestamps
        languages = [tokens.languages[code] for code in self.languages]
        return replace(
            usual,
            speech=tokens.rules(languages, task, bool(times), aligns=times == "word"),
            vocab_limit=tokens.vocab_size,  # older tokenizers lack the times
            logprobs=0,
            logprob_token_ids=(tokens.no_speech,),
        )

    def opening(self, finished: GenerationRequest) -> Opening:
        choice, rules, tokens = finished.choices[0], finished.sampling.speech, self._tokens
        assert rules is not None
        language = self._codes[choice.tokens[0]] if tokens.is_multilingual else "en"
        no_speech_prob = math.exp(choice.logprobs[0][tokens.no_speech].logprob)
        return Opening(len(rules.opening), language, no_speech_prob)


class _Qwen(Dialect):
    """It writes "language English<asr_text>", unless its prompt ends so, and then the text."""

    def __init__(
        self, engine: Engine, options: TranscriptionOptions, of: SoundInPromptPreparer
    ) -> None:
        super().__init__(engine, options)
        if options.task == "translate":
            raise RequestError("This model cannot translate. Whisper can.", "model")
        if options.timestamps:
            raise RequestError(
                "This model gives no times, and so no subtitles: ask for json or text.",
                "response_format",
            )
        self.languages = self._asked_languages(_QWEN_LANGUAGES)
        if len(self.languages) > 1:
            raise RequestError("This model takes one language, or detects any.", "languages")
        self.longest, self.first_control = of.geometry.longest, self.tokenizer.vocab_size
        self._mark = self._encode(_QWEN_MARK)[-1]
        names = ["Filipino" if code == "tl" else NAMES[code].title() for code in self.languages]
        reply = f"language {names[0]}{_QWEN_MARK}" if names else ""
        self.prompt = [
            *self._encode("<|im_start|>system\n"),
            *self._prompt_tokens("", min(_QWEN_MOST_TOKENS, engine.max_model_len // 4)),
            *self._encode("<|im_end|>\n<|im_start|>user\n<|audio_start|>"),
            of.geometry.placeholder,
            *self._encode(f"<|audio_end|><|im_end|>\n<|im_start|>assistant\n{reply}"),
        ]

    def sampling(self, usual: Sampling) -> Sampling:
        return replace(usual, max_tokens=min(usual.max_tokens, _QWEN_MOST_TOKENS), logprobs=0)

    def opening(self, finished: GenerationRequest) -> Opening:
        output = finished.choices[0].tokens
        if self.languages or self._mark not in output:
            return Opening(0, next(iter(self.languages), None), 0.0)
        mark = output.index(self._mark)
        code = language_code(self.tokenizer.decode(output[:mark]).removeprefix("language "))
        return Opening(mark + 1, None if code == "none" else code, float(code == "none"))


def dialect_for(engine: Engine, options: TranscriptionOptions) -> Dialect:
    preparer = engine.preparer()
    if isinstance(preparer, SpeechPreparer):
        return _Whisper(engine, options, preparer)
    if isinstance(preparer, SoundInPromptPreparer):
        return _Qwen(engine, options, preparer)
    raise RequestError(
        "This model does not take sound. Use one such as openai/whisper-small.", "model"
    )
