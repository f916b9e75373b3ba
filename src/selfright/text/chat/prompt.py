"""From OpenAI-style messages to a prompt, on any template.

Whatever a template can express, it gets as transformers would pass it. The rest is rewritten in
terms that it knows, so that nothing a client sent is dropped or refused for its form alone. What
the template would still leave out is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from selfright.protocol.errors import RequestError
from selfright.text.chat.conversation import ROLES, read_documents, read_messages, read_tools
from selfright.text.chat.coverage import Piece, TaggedChat
from selfright.text.chat.quoting import Quoting
from selfright.text.chat.rewriting import Rewriting, TurnOrder
from selfright.text.chat.template_traits import traits_of
from selfright.text.parsers.registry import tool_format_for
from selfright.text.parsers.tool_format import ToolFormat
from selfright.text.templates.template import ChatTemplate, Message, TemplateLimitError
from selfright.text.tokenization.core import check_unicode

if TYPE_CHECKING:
    from selfright.text.tokenization.tokenizer import Tokenizer

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # holds its own special tokens: encode it with add_special_tokens=False
    images: list[Any]  # URLs or image objects, one for each placeholder in the text


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Any],
    *,
    tools: Sequence[Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tool_format: ToolFormat | None = None,
    raw_text: bool = False,
    thought_start: str | None = None,
    reply_start: str = "",
) -> ChatPrompt:
    """`tool_format` is how calls are written if the template does not show them itself.

    With `raw_text`, control tokens count as such whoever typed them. `thought_start` is the
    marker of reasoning, given if the last message is a thought that the model is to carry on.
    Otherwise the prompt ends with `reply_start`.
    """
    turns, images = read_messages(messages)
    offered = read_tools(tools)
    variables = tokenizer.special_tokens_map | template_variables(chat_template_kwargs)
    documents = read_documents(variables.pop("documents", None))
    template = tokenizer.template(chat_template, with_tools=bool(offered))
    quoting = None if raw_text else Quoting(tokenizer, template)
    if quoting:
        turns = [quoting.quote_message(turn) for turn in turns]
        offered, documents = quoting.quote(offered), quoting.quote(documents)
    rewriting = Rewriting(traits_of(template), tool_format or tool_format_for(template.source))
    chat = _Chat(template, turns, offered, documents, variables, add_generation_prompt)
    if thought_start is None:
        text = chat.render(_complete(chat, rewriting), continue_final_message) + reply_start
    else:
        text = _up_to_a_thought(chat, rewriting, thought_start) + turns[-1]["reasoning"]
    check_unicode(text, "messages")
    return ChatPrompt(quoting.unquote(text) if quoting else text, images)


@dataclass(frozen=True)
class _Chat:
    template: ChatTemplate
    turns: list[Message]
    tools: list[dict[str, Any]]
    documents: list[Any]
    variables: dict[str, Any]
    add_generation_prompt: bool

    def render(self, rewriting: Rewriting, continue_final_message: bool = False) -> str:
        documents = None if rewriting.documents_as_text else self.documents or None
        return self.template.render(
            rewriting.apply(self.turns, self.tools, self.documents),
            rewriting.tools_for_template(self.tools),
            self.add_generation_prompt,
            continue_final_message,
            self.variables | {"documents": documents},
        )


def _up_to_a_thought(chat: _Chat, rewriting: Rewriting, start: str) -> str:
    """Templates close or drop a message's reasoning, so the reply is begun as it first was."""
    variables = chat.variables | {"enable_thinking": True, "thinking": True}
    chat = replace(chat, turns=chat.turns[:-1], variables=variables, add_generation_prompt=True)
    text = chat.render(_complete(chat, rewriting))
    return text if text.rstrip().endswith(start) else f"{text}{start}\n"


def _complete(chat: _Chat, rewriting: Rewriting) -> Rewriting:
    """The least rewriting under which the template shows all that the chat holds."""
    tagged = TaggedChat(chat.turns, chat.documents, chat.template.source)
    tools = [tagged.tool(tool) for tool in chat.tools[:1]]
    trial = replace(chat, turns=tagged.turns, tools=tools, documents=tagged.documents)
    rewriting = replace(rewriting, tools_as_text=not rewriting.traits.tools)
    if chat.documents and "documents" not in chat.template.source:
        rewriting = replace(rewriting, documents_as_text=True)
    while True:
        try:
            missing = tagged.missing_from(trial.render(rewriting))
        except TemplateLimitError:
            raise
        except RequestError:  # the real conversation will get the template's own complaint
            missing = tagged.roles
            if rewriting.calls == "apart from text":  # roles may have to alternate
                rewriting = replace(rewriting, calls="as text")
                continue
            if not missing and rewriting.order < max(TurnOrder):
                rewriting = replace(rewriting, order=TurnOrder(rewriting.order + 1))
                continue
        further = rewriting.showing(missing, chat.turns)
        if further == rewriting:
            break
        rewriting = further
    if lost := next((piece for piece in missing if piece.kind != "name"), None):
        raise _left_out(lost, chat.turns)
    return rewriting


def _left_out(lost: Piece, turns: list[Message]) -> RequestError:
    if lost.kind in ("document", "tool"):
        field = f"{lost.kind}s"
        return RequestError(f"This model's chat template has no place for {field}.", field)
    where, role = f"messages[{lost.at}]", turns[lost.at]["role"]
    if role not in ROLES:
        return RequestError(
            f"{where}.role is {role[:40]!r}, which this model's chat template does not show. "
            f"Use one of {', '.join(ROLES)}.",
            f"{where}.role",
        )
    return RequestError(
        f"{where} would not reach the model: its chat template leaves out a message of the role "
        f"{role!r} in that place.",
        where,
    )


def template_variables(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Templates have three names for the thinking switch. Setting one sets those left unset."""
    variables = {name: value for name, value in (given or {}).items() if value is not None}
    for name in _OWN_VARIABLES:
        if name in variables:
            raise RequestError(
                f"chat_template_kwargs cannot set {name}: it is a field of the request itself.",
                "chat_template_kwargs",
            )
    thinking = variables.get("enable_thinking", variables.get("thinking"))
    if thinking is None and "reasoning_effort" in variables:
        thinking = variables["reasoning_effort"] != "none"
    if thinking is None:
        return variables
    return {"enable_thinking": thinking, "thinking": thinking} | variables
