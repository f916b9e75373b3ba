"""A model on the command's own engine. No part of the server is imported, to start sooner."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from selfright.cli.talking.model import Messages, Piece, Reply
from selfright.frontend.engine import Engine
from selfright.protocol.errors import ConfigError
from selfright.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from selfright.outputs import CompletionOutput
    from selfright.text.chat.reply import ChatFormat
    from selfright.text.tokenization.tokenizer import Tokenizer


class LocalModel:
    """All that it imports late is imported while the worker loads."""

    def __init__(
        self,
        engine: Engine,
        sampling: dict[str, Any],
        template_kwargs: dict[str, Any] | None,
        reasoning_parser: str | None,
    ) -> None:
        self.name = engine.config.served_model_names[0]
        self._engine = engine
        self._sampling = sampling
        self._template_kwargs = template_kwargs or {}
        self._reasoning_parser = reasoning_parser
        self._format: ChatFormat | None = None

    def wait_ready(self, chats: bool) -> None:
        if chats:
            from selfright.text.chat.reply import ChatFormat
            from selfright.text.chat.template_traits import traits_of

            if not self._tokenizer.chat_template:
                raise ConfigError(
                    f"{self.name} has no chat template. Continue a text with `selfright "
                    "complete`, or give one with --chat-template."
                )
            self._format = ChatFormat(self._tokenizer, None, self._reasoning_parser)
            traits_of(self._tokenizer.template())  # starts the process that renders it
        self._engine.wait_ready()
        if not self._engine.generates:
            raise ConfigError(f"{self.name} does not generate text: it embeds or scores.")
        self._engine.check(self._params())

    def chat(self, messages: Messages) -> Reply:
        from selfright.text.chat.prompt import template_variables
        from selfright.text.parsers.events import Content, Reasoning

        assert self._format is not None
        chat = self._format.prepare(
            messages,
            chat_template_kwargs=template_variables(self._template_kwargs),
            raw_text=self._engine.config.raw_chat_text,
        )
        params, parser = self._params(), chat.parser()
        params.structured_outputs = chat.structured_outputs
        params.keep_special_tokens = chat.keep_special_tokens
        with closing(self._generate(chat.prompt.text, params, False)) as outputs:
            for output in outputs:
                events = parser.feed(output.text, output.token_ids)
                events += parser.finish() if output.finish_reason else []
                yield Piece(
                    "".join(event.text for event in events if isinstance(event, Content)),
                    "".join(event.text for event in events if isinstance(event, Reasoning)),
                    output.finish_reason,
                )

    def complete(self, prompt: str, suffix: str | None) -> Reply:
        from selfright.text.infilling import Infilling

        params = self._params()
        if suffix:
            infilling = Infilling.of(self._tokenizer)
            prompt = infilling.prompt(prompt, suffix)
            params.stop_token_ids = [*(params.stop_token_ids or ()), *infilling.end_tokens]
        with closing(self._generate(prompt, params, True)) as outputs:
            for output in outputs:
                yield Piece(output.text, "", output.finish_reason)

    def close(self) -> None:
        self._engine.shutdown()

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._engine.tokenizer is None:
            raise ConfigError("This command reads and writes text: drop --skip-tokenizer-init.")
        return self._engine.tokenizer

    def _params(self) -> SamplingParams:
        from selfright.frontend.requests.generation_config import with_defaults

        given = self._sampling | {"output_kind": RequestOutputKind.DELTA}
        return SamplingParams(**with_defaults(self._engine.default_sampling, given))

    def _generate(
        self, prompt: str, params: SamplingParams, add_special_tokens: bool
    ) -> Generator[CompletionOutput, None, None]:
        request = self._engine.prepare(
            {"prompt": prompt}, params, "terminal", add_special_tokens=add_special_tokens
        )
        with closing(self._engine.run([request])) as outputs:
            for output in outputs:
                if output.finished and request.error:
                    raise request.error
                yield from output.outputs
