"""One chat request, made ready: its prompt, the grammar that holds its reply, and its parser."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from selfright.protocol.errors import RequestError
from selfright.sampling_params import StructuredOutputsParams
from selfright.text.chat.conversation import read_messages, read_tools
from selfright.text.chat.prompt import ChatPrompt, render_chat, template_variables
from selfright.text.chat.template_traits import traits_of
from selfright.text.chat.tool_choice import ToolChoice, read_tool_choice
from selfright.text.grammar.builder import ANY_TEXT, Grammar
from selfright.text.grammar.constraints import constraint, field_of
from selfright.text.parsers.reasoning import ReasoningFormat, Thinking
from selfright.text.parsers.registry import load_plugin, reasoning_format_for, tool_format_for
from selfright.text.parsers.reply_parser import ExpectedReply, ReplyParser
from selfright.text.parsers.tool_format import ToolFormat
from selfright.text.templates.template import compile_template
from selfright.text.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class PreparedChat:
    prompt: ChatPrompt
    structured_outputs: StructuredOutputsParams | None  # replaces the request's own
    keep_special_tokens: tuple[str, ...]
    expected: ExpectedReply
    tokenizer: Tokenizer

    def parser(self) -> ReplyParser:
        """A fresh one, for one choice."""
        return ReplyParser(self.expected, self.tokenizer.token_bytes)


class ChatFormat:
    """How one model chats. Parsers that are not named are chosen from the chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        plugins: Iterable[str | None] = (),
    ) -> None:
        for plugin in dict.fromkeys(filter(None, plugins)):
            load_plugin(plugin)
        self._tokenizer = tokenizer
        self._tool_parser, self._reasoning_parser = tool_parser, reasoning_parser
        own = tokenizer.chat_template or ""
        calls, thoughts = self._formats(own if isinstance(own, str) else "".join(own.values()))
        shown = "from the chat template"
        how = shown if calls.recognises(calls.template) else "the chat template shows no format"
        self.description = (
            f"Tool-call parser: {calls.name} ({'--tool-call-parser' if tool_parser else how}). "
            f"Reasoning parser: {thoughts.name if thoughts else 'none'} "
            f"({'--reasoning-parser' if reasoning_parser else shown})."
        )

    def prepare(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        structured_outputs: StructuredOutputsParams | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        raw_text: bool = False,
    ) -> PreparedChat:
        """Blocks while a grammar compiles."""
        offered = read_tools(tools)
        choice = read_tool_choice(tool_choice, offered, parallel_tool_calls)
        source = self._tokenizer.get_chat_template(chat_template, offered or None)
        if "<|channel|>" in source and "<|message|>" in source and not self._reasoning_parser:
            raise RequestError(
                "This model chats in the Harmony format, for which no parser is built in. "
                "Send the rendered prompt to /v1/completions, with skip_special_tokens false.",
                "model",
            )
        calls, thoughts = self._formats(source)
        resumed = (
            continue_final_message and not add_generation_prompt and _ends_in_thought(messages)
        )
        prompt = render_chat(
            self._tokenizer,
            messages,
            tools=offered,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template=source,
            chat_template_kwargs=chat_template_kwargs,
            tool_format=calls,
            raw_text=raw_text,
            thought_start=thoughts.start if thoughts and resumed else None,
        )
        thinking = Thinking.OPEN if thoughts and resumed else Thinking.OFF
        if thoughts and not resumed:
            requested = template_variables(chat_template_kwargs).get("enable_thinking")
            prefill = _text_of(messages[-1]) if continue_final_message else None
            thinking = thoughts.state_after(prompt.text, prefill, requested)
        constrained = structured_outputs is not None or choice.enforced
        grammar, thought = Grammar("tools"), ""
        if constrained and thoughts and not _spells_thinking(structured_outputs, thoughts):
            opened = continue_final_message or prompt.text.rstrip().endswith(thoughts.start)
            if thinking is Thinking.OPEN and not opened:
                thinking = Thinking.POSSIBLE  # it was only assumed: do not wait for its end
            thought = self._thought(grammar, thoughts, thinking)
        if constrained and (thought or choice.tools):
            # A model that never learnt calls does not know when to stop making them.
            traits = traits_of(compile_template(source))
            several = choice.parallel and (traits.tools or traits.calls)
            answer = _answer(grammar, structured_outputs, replace(choice, parallel=several), calls)
            whole = grammar.compile(f"{thought} ({answer})")
            structured_outputs = StructuredOutputsParams(grammar=whole)
        expected = ExpectedReply(
            reasoning_format=thoughts,
            thinking=thinking,
            tool_format=calls if choice.tools else None,
            tools=choice.schemas,
            parallel=choice.parallel,
            enforced=choice.enforced,
            resumed=resumed,
        )
        markers = calls.markers if choice.tools else ()
        markers += (thoughts.start, thoughts.end) if thoughts else ()
        return PreparedChat(prompt, structured_outputs, markers, expected, self._tokenizer)

    def _formats(self, template: str) -> tuple[ToolFormat, ReasoningFormat | None]:
        return (
            tool_format_for(template, self._tool_parser),
            reasoning_format_for(template, self._reasoning_parser),
        )

    def _thought(self, grammar: Grammar, markers: ReasoningFormat, thinking: Thinking) -> str:
        """A term for the reasoning that may come before a constrained answer."""
        rest = grammar.text_until(markers.end) + r" /\n{1,2}/?"
        if thinking is Thinking.OPEN:
            return rest
        # A model that can choose to think has a token for it.
        can_start = self._tokenizer.backend_tokenizer.token_to_id(markers.start) is not None
        if thinking is Thinking.POSSIBLE and can_start:
            return f"({grammar.rule(grammar.text(markers.start), lazy=True)} {rest})?"
        return ""


def _answer(
    grammar: Grammar, wanted: StructuredOutputsParams | None, choice: ToolChoice, calls: ToolFormat
) -> str:
    """A term for the reply after its reasoning."""
    is_json = wanted is not None and (wanted.json is not None or bool(wanted.json_object))
    if wanted is not None and choice.required and not is_json:
        raise RequestError(
            f"{field_of(wanted)} cannot be combined with a tool_choice that demands a call.",
            "tool_choice",
        )
    if wanted is not None and not (is_json and choice.tools):
        grammar.param = field_of(wanted)
        return constraint(grammar, wanted)
    after = calls.grammar(grammar, choice.enforced_schemas(grammar), choice.parallel)
    opener = next(iter(after))
    called = f"{grammar.text(opener)} {after[opener]}"
    if choice.required:
        return called
    if wanted is not None:  # a schema describes the final answer; the model may call tools first
        grammar.param = f"{field_of(wanted)} or tools"
        return f"{called} | {constraint(grammar, wanted)}"

    def lead(opener: str) -> str:
        if opener in calls.leading_openers:
            return grammar.rule(rf"/\s*/ {grammar.text(opener)}", lazy=True)
        return grammar.text_until(opener)

    return " | ".join([ANY_TEXT, *(f"{lead(opener)} {rest}" for opener, rest in after.items())])


def _spells_thinking(wanted: StructuredOutputsParams | None, markers: ReasoningFormat) -> bool:
    """Such a constraint describes the whole reply, its reasoning too."""
    if wanted is None:
        return False
    text = str([wanted.choice, wanted.regex, wanted.grammar, wanted.structural_tag])
    return markers.start in text or markers.end in text


def _ends_in_thought(messages: Sequence[Any]) -> bool:
    *earlier, last = read_messages(messages)[0]
    return bool(earlier) and "reasoning" in last and not (last["content"] or "tool_calls" in last)


def _text_of(message: Any) -> str:
    return "".join(part.get("text", "") for part in read_messages([message])[0][0]["content"])
