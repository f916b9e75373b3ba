"""Runs a list of prompts for LLM: checks them all, shows progress, and keeps their order."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from selfright.api.progress_bar import UseTqdm, progress_bar
from selfright.outputs import CompletionOutput, RequestOutput
from selfright.protocol import checks
from selfright.protocol.errors import RequestError, RequestFailedError
from selfright.sampling_params import RequestOutputKind

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine

# Each output with its prompt's position.
Completions = Generator[tuple[int, Any], None, None]

_REFUSED = {
    "chat_template_content_format": "The format is found from the template",
}


class OfflineRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._request_ids = itertools.count()

    def run(
        self,
        prompts: Sequence[Any],
        params: Any,
        use_tqdm: UseTqdm,
        source: Any = None,
        **options: Any,
    ) -> list[Any]:
        """`source` is what the caller gave, whose index also names a row if it is a Series."""
        requests = []
        for index, request in enumerate(self._requests(prompts, params, **options)):
            if isinstance(request, RequestError):
                message = f"{_row_name(index, len(prompts), source)}{request}"
                raise RequestError(message, request.param, request.code)
            requests.append(request)
        try:
            outputs = dict(self._complete(requests, use_tqdm))
        except RequestFailedError as error:
            for index, request in enumerate(requests):
                if request.error is error:
                    error.args = (f"{_row_name(index, len(prompts), source)}{error}",)
                    break
            raise
        return [outputs[index] for index in range(len(requests))]

    def as_completed(
        self, prompts: Sequence[Any], params: Any, use_tqdm: UseTqdm, **options: Any
    ) -> Completions:
        return self._complete(list(self._requests(prompts, params, **options)), use_tqdm)

    def _requests(
        self,
        prompts: Sequence[Any],
        params: Any,
        *,
        lora_request: Any = None,
        priority: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> Iterator[Any]:
        """`params`, `lora_request` and `priority` are each one for all prompts, or one for each."""
        for name, value in unsupported.items():  # accepted as long as they ask for nothing
            if name not in _REFUSED:
                raise TypeError(f"there is no keyword argument {name!r}")
            if value and value != "auto":
                raise RequestError(f"{name} is not supported. {_REFUSED[name]}.", name)
        if mm_processor_kwargs:
            shared = {"mm_processor_kwargs": mm_processor_kwargs}
            prompts = [{**shared, **p} if isinstance(p, Mapping) else p for p in prompts]
        pooler = self._engine.pooler
        entries = zip(
            pooler.ahead(prompts, params) if pooler else prompts,
            one_each("the parameters", params, len(prompts)),
            one_each("lora_request", lora_request, len(prompts)),
            one_each("priority", 0 if priority is None else priority, len(prompts)),
            strict=True,
        )
        return self._prepare(entries, tokenization_kwargs or {})

    def _complete(self, requests: Sequence[Any], use_tqdm: UseTqdm) -> Completions:
        valid = {r.request_id: i for i, r in enumerate(requests) if not isinstance(r, RequestError)}
        # Closing the run aborts what is left of it, so Ctrl-C leaves the engine idle and usable.
        with (
            progress_bar(use_tqdm, len(requests)) as bar,
            contextlib.closing(self._engine.run(requests[i] for i in valid.values())) as finished,
        ):
            for index, request in enumerate(requests):
                if isinstance(request, RequestError):
                    bar.advance(1)
                    yield index, _refused(str(next(self._request_ids)), request)
            for output in finished:
                choices = output.outputs if isinstance(output, RequestOutput) else []
                generated = sum(len(choice.token_ids) for choice in choices)
                bar.advance(1, len(output.prompt_token_ids), generated)
                yield valid[output.request_id], output

    def _prepare(
        self, entries: Iterable[tuple[Any, ...]], tokenization: Mapping[str, Any]
    ) -> Iterator[Any]:
        """A request for each entry, or the RequestError that refuses it."""
        add_special_tokens, truncation = read_tokenization(tokenization)
        checked = {}  # by identity: many prompts share one object
        for prompt, params, adapter, priority in entries:
            if isinstance(prompt, RequestError):  # a chat that could not be rendered
                yield prompt
                continue
            try:
                if id(params) not in checked:
                    meant = truncated(params, truncation)
                    checked[id(params)] = self._engine.check(meant, RequestOutputKind.FINAL_ONLY)
                yield self._engine.prepare(
                    prompt,
                    checked[id(params)],
                    str(next(self._request_ids)),
                    priority=priority,
                    add_special_tokens=add_special_tokens,
                    lora_request=adapter,
                )
            except RequestError as error:
                yield error


def _refused(request_id: str, error: RequestError) -> RequestOutput:
    choice = CompletionOutput(0, "", [], finish_reason="error", stop_reason=str(error))
    return RequestOutput(request_id, None, [], None, [choice], finished=True)


def _row_name(index: int, count: int, source: Any) -> str:
    if count == 1:
        return ""
    label = source.index[index] if hasattr(source, "iloc") else index
    return f"Prompt {index} of {count}{'' if str(label) == str(index) else f' (index {label})'}: "


def read_tokenization(given: Mapping[str, Any] | None) -> tuple[bool, dict[str, Any]]:
    """From `tokenization_kwargs`: whether to add special tokens, and how to truncate."""
    given, cutting = given or {}, ("truncate_prompt_tokens", "truncation_side")
    if unknown := given.keys() - {"add_special_tokens", *cutting}:
        raise RequestError(
            f"tokenization_kwargs cannot set {', '.join(sorted(unknown))}; it takes "
            f"add_special_tokens, {' and '.join(cutting)}.",
            "tokenization_kwargs",
        )
    truncation = {name: given[name] for name in cutting if given.get(name) is not None}
    return given.get("add_special_tokens", True), truncation


def truncated(params: Any, truncation: Mapping[str, Any]) -> Any:
    return replace(params, **truncation) if truncation else params


def as_batch(prompts: Any) -> list[Any]:
    """One prompt, in any of its forms, or several."""
    batch = several("prompts", prompts)
    if batch is None:
        return [prompts]
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def one_each(name: str, given: Any, count: int) -> list[Any]:
    each = several(name, given)
    if each is None:
        return [given] * count
    if len(each) != count:
        raise RequestError(f"There are {count} prompts, but {len(each)} entries in {name}.")
    return each


def several(name: str, given: Any) -> list[Any] | None:
    checks.not_a_table(name, given)
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return None
    if hasattr(given, "to_pylist"):  # a column of pyarrow's, whose entries are not Python's own
        return list(given.to_pylist())
    return list(given.tolist() if hasattr(given, "tolist") else given)
