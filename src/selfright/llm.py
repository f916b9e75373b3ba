"""Offline generation: vLLM's `LLM`."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from selfright import log
from selfright.arguments.engine_args import EngineArgs
from selfright.beam_search import search_beams
from selfright.errors import RequestError
from selfright.frontend.engine import Engine
from selfright.inputs import PromptType
from selfright.outputs import BeamSearchOutput, RequestOutput
from selfright.progress_bar import UseTqdm, progress_bar
from selfright.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from selfright.frontend.metrics import Metric
    from selfright.frontend.preparation import CheckedParams
    from selfright.frontend.request import Request
    from selfright.text.tokenizer import Tokenizer

logger = log.get_logger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None

_REFUSED = {
    "lora_request": "Merge the adapter into its model, and load the result",
    "mm_processor_kwargs": "Images are resized as the checkpoint's own files say",
    "chat_template_content_format": "The format is found from the template",
}


class LLM:
    """A model, ready to generate. It takes every engine flag as a keyword.

    The model runs in a process of its own, which is replaced if it dies, and which ends when this
    object is deleted or shut down. Several threads may use one LLM at once.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        log.configure()
        args = EngineArgs(model, **{"disable_log_stats": True, **options})
        self._engine = Engine(args.create_engine_config(), log_stats=not args.disable_log_stats)
        self._log_requests = args.enable_log_requests
        self._request_ids = itertools.count()
        self._engine.wait_ready()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in the prompts' order.

        An invalid prompt raises RequestError before anything runs. A request that fails later
        fails alone: its finish_reason is "error", and its stop_reason says why.
        """
        _refuse(unsupported)
        requests = self._prepare(
            _as_batch(prompts), sampling_params, priority, tokenization_kwargs or {}
        )
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        *,
        priority: Priority = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation of OpenAI-style messages or a list of them."""
        from selfright.text.chat import render_chat

        _refuse(unsupported)
        several = isinstance(messages, list | tuple) and all(
            isinstance(entry, list | tuple) for entry in messages
        )
        prompts = []
        for conversation in messages if several else [messages]:
            rendered = render_chat(
                self.get_tokenizer(),
                conversation,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
            )
            images = {"multi_modal_data": {"image": rendered.images}} if rendered.images else {}
            prompts.append({"prompt": rendered.text, **images})
        tokenization = {"add_special_tokens": False, **(tokenization_kwargs or {})}
        return self._run(self._prepare(prompts, sampling_params, priority, tokenization), use_tqdm)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        *,
        use_tqdm: UseTqdm = False,
        concurrency_limit: int | None = None,
        **unsupported: Any,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` likeliest continuations that the search finds for each prompt."""
        _refuse(unsupported)
        if concurrency_limit is not None and concurrency_limit < 1:
            raise RequestError("concurrency_limit must be at least 1.", "concurrency_limit")
        batch = _as_batch(prompts)
        # More at once would only push each other's prefixes out of the cache.
        group = concurrency_limit or max(self._engine.config.max_num_seqs // params.beam_width, 1)
        outputs: list[BeamSearchOutput] = []
        with progress_bar(use_tqdm, len(batch)) as bar:
            for start in range(0, len(batch), group):
                found = search_beams(self._engine, batch[start : start + group], params)
                outputs += found
                bar.advance(len(found))
        return outputs

    def get_tokenizer(self) -> Tokenizer:
        if self._engine.tokenizer is None:
            raise RequestError("This LLM has no tokenizer: skip_tokenizer_init is set.")
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the checkpoint's generation config asks for. It applies when no others are given."""
        return SamplingParams(**self._engine.default_sampling)

    def reset_prefix_cache(self) -> bool:
        self._engine.reset_prefix_cache()
        return True

    def get_metrics(self) -> list[Metric]:
        return self._engine.metrics.snapshot()

    def shutdown(self) -> None:
        """Ends the model's process now, rather than when this object is deleted."""
        self._engine.shutdown()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _prepare(
        self,
        prompts: Sequence[Any],
        sampling_params: Params,
        priority: Priority,
        tokenization: Mapping[str, Any],
    ) -> list[Request]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = _one_each("sampling_params", sampling_params, len(prompts))
        priorities = _one_each("priority", 0 if priority is None else priority, len(prompts))
        if unknown := tokenization.keys() - {"add_special_tokens", "truncate_prompt_tokens"}:
            raise RequestError(
                f"tokenization_kwargs cannot set {', '.join(sorted(unknown))}; it takes "
                "add_special_tokens and truncate_prompt_tokens.",
                "tokenization_kwargs",
            )
        keep = tokenization.get("truncate_prompt_tokens")
        checked: dict[int, CheckedParams] = {}  # by identity: many prompts share one object
        requests = []
        for index, (prompt, params) in enumerate(zip(prompts, all_params, strict=True)):
            try:
                if id(params) not in checked:
                    meant = params if keep is None else replace(params, truncate_prompt_tokens=keep)
                    checked[id(params)] = self._engine.check(meant, RequestOutputKind.FINAL_ONLY)
                request = self._engine.prepare(
                    prompt,
                    checked[id(params)],
                    str(next(self._request_ids)),
                    priority=priorities[index],
                    add_special_tokens=tokenization.get("add_special_tokens", True),
                )
            except RequestError as error:
                where = f"Prompt {index} of {len(prompts)}: " if len(prompts) > 1 else ""
                raise RequestError(f"{where}{error}", error.param, error.code) from None
            if self._log_requests:
                length = len(request.prompt_token_ids)
                logger.info("Request %s: %d prompt tokens, %r", request.request_id, length, params)
            requests.append(request)
        return requests

    def _run(self, requests: list[Request], use_tqdm: UseTqdm) -> list[RequestOutput]:
        outputs = {}
        # Closing the run aborts what is left of it, so Ctrl-C leaves the engine idle and usable.
        with (
            progress_bar(use_tqdm, len(requests)) as bar,
            contextlib.closing(self._engine.run(requests)) as finished,
        ):
            for output in finished:
                outputs[output.request_id] = output
                generated = sum(len(choice.token_ids) for choice in output.outputs)
                bar.advance(1, len(output.prompt_token_ids), generated)
        return [outputs[request.request_id] for request in requests]


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def _one_each(name: str, given: Any, count: int) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given] * count
    each = given.tolist() if hasattr(given, "tolist") else list(given)
    if len(each) != count:
        raise RequestError(f"There are {count} prompts, but {name} has {len(each)} entries.", name)
    return each


def _refuse(options: Mapping[str, Any]) -> None:
    """vLLM's other keywords are accepted as long as they ask for nothing."""
    for name, value in options.items():
        if name not in _REFUSED:
            raise TypeError(f"there is no keyword argument {name!r}")
        if value and value != "auto":
            raise RequestError(f"{name} is not supported. {_REFUSED[name]}.", name)
