"""Whisper's control tokens, and the rules that they set for its output."""

from __future__ import annotations

from collections.abc import Sequence

from selfright.frontend.requests.decoder_settings import DecoderSettings
from selfright.protocol.encoder_decoder import SpeechRules
from selfright.protocol.errors import CheckpointError
from selfright.text.languages import language_code
from selfright.text.tokenization.tokenizer import Tokenizer

_MULTILINGUAL_VOCABULARY = 51865


class WhisperTokens:
    """Its output is: a language, a task, perhaps `no_times`, and then text and times."""

    def __init__(self, tokenizer: Tokenizer, stated: DecoderSettings, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._stated = stated
        self.vocab_size = vocab_size
        self.end = self._find("endoftext")
        self.start = self._find("startoftranscript")
        self.tasks = {task: self._find(task) for task in ("transcribe", "translate")}
        self.earlier_text = self._find("startofprev")
        self.no_times = self._find("notimestamps")
        self.no_speech, self.first_time = self.no_times - 1, self.no_times + 1
        self.is_multilingual = stated.is_multilingual
        if self.is_multilingual is None:
            self.is_multilingual = vocab_size >= _MULTILINGUAL_VOCABULARY
        self.languages = {
            tokenizer.token_text(token).strip("<|>"): token
            for token in range(self.start + 1, self.tasks["translate"])
        }
        if not self.is_multilingual:
            self.languages = {"en": self._find("en")}

    @property
    def usual_languages(self) -> list[int]:
        """Those to choose among if a request names none. A fine-tuned model may state its own."""
        forced = dict(self._stated.forced_decoder_ids or ()).get(1)
        stated = self.languages.get(language_code((self._stated.language or "").strip("<|>")))
        every = list(self.languages.values())
        return [token for token in (stated, forced) if token in every][:1] or every

    def rules(
        self, languages: Sequence[int], task: str, times: bool, aligns: bool = False
    ) -> SpeechRules:
        """For a prompt that ends with `start`."""
        opening = [tuple(languages), (self.tasks[task],)] if self.is_multilingual else []
        return self._rules(opening, times, aligns)

    def rules_after(self, prompt: Sequence[int]) -> SpeechRules:
        """For a prompt of the user's own. One that ends with its task asks for times."""
        given = prompt[len(prompt) - prompt[::-1].index(self.start) :]
        if not given:
            return self.rules(self.usual_languages, "transcribe", times=False)
        if self.is_multilingual and len(given) == 1 and given[0] in self.languages.values():
            return self._rules([(self.tasks["transcribe"],)], times=False)
        if given[-1] in self.tasks.values():
            return self._rules([], times=True)
        banned = self._banned_first if given[-1] == self.no_times else ()
        return SpeechRules(end=self.end, banned_first=banned)

    @property
    def _banned_first(self) -> tuple[int, ...]:
        listed = self._stated.begin_suppress_tokens or ()
        return tuple(token for token in listed if token < self.no_times)

    def _rules(
        self, opening: list[tuple[int, ...]], times: bool, aligns: bool = False
    ) -> SpeechRules:
        latest = self._stated.max_initial_timestamp_index
        return SpeechRules(
            end=self.end,
            opening=(*opening, *([] if times else [(self.no_times,)])),
            banned_first=self._banned_first,
            first_time=self.first_time if times else None,
            latest_start=None if latest is None else self.first_time + latest,
            aligns=aligns,
        )

    def _find(self, name: str) -> int:
        token: int | None = self._tokenizer.backend_tokenizer.token_to_id(f"<|{name}|>")
        if token is None or token >= self.vocab_size:
            raise CheckpointError(f"This speech model's tokenizer lacks the token <|{name}|>.")
        return token
