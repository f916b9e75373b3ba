"""vLLM's `enable_response_messages`: the prompt and the output as the model has them."""

from __future__ import annotations

from selfright.frontend.requests.request import Request
from selfright.server.bodies import Object
from selfright.server.generation import prompt_text
from selfright.text.detokenizer import Detokenizer
from selfright.text.stop_strings import StopStrings
from selfright.text.tokenization.tokenizer import Tokenizer


class RawMessages:
    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._input = _listed(prompt_text(tokenizer, request), request.prompt_token_ids)
        self._detokenizer = Detokenizer(tokenizer, request.params, StopStrings(()))
        self._tokens: list[int] = []
        self._texts: list[str] = []

    def add(self, token_ids: list[int]) -> None:
        self._tokens += token_ids
        self._texts += map(self._detokenizer.add, token_ids)

    def finish(self) -> Object:
        """The response's two fields."""
        self._texts.append(self._detokenizer.finish())
        output = _listed("".join(self._texts), self._tokens)
        return {"input_messages": self._input, "output_messages": output}


def _listed(text: str, tokens: list[int]) -> list[Object]:
    return [{"type": "raw_message_tokens", "message": text, "tokens": tokens}]
