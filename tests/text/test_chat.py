import copy
import json

import pytest

from selfright.protocol.errors import RequestError
from selfright.text.chat.prompt import render_chat

QWEN25, QWEN3, QWEN35 = "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B"
R1, V31 = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-V3.1"
every_template = pytest.mark.parametrize("name", [QWEN25, QWEN3, QWEN35, R1, V31])

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "<Météo> & more",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, **arguments):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


PLAIN = [
    says("system", "Be brief."),
    says("user", "Hi"),
    says("assistant", "Yes?"),
    says("user", "?"),
]
THOUGHT = [*PLAIN, says("assistant", "So.", reasoning_content="Hmm"), says("user", "Why?")]
CALLED = [
    *PLAIN,
    says("assistant", "Let me see.", tool_calls=[call("a", city="Zürich"), call("b", days=[1])]),
    says("tool", "sunny", tool_call_id="a"),
    says("tool", "rainy", tool_call_id="b"),
]


@every_template
@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_templates_render_as_in_transformers(tokenizer, reference, templates, name, thinking):
    source = templates[name]
    for messages in (PLAIN[1:2], PLAIN, THOUGHT, CALLED, [*CALLED, *THOUGHT[-2:]]):
        for tools in (None, TOOLS):
            options = {"tools": tools, "chat_template": source, "add_generation_prompt": True}
            expected = reference.apply_chat_template(
                messages, tokenize=False, **options, **thinking
            )
            ours = tokenizer.apply_chat_template(messages, tokenize=False, **options, **thinking)
            assert ours == expected
            prompt = render_chat(tokenizer, messages, **options, chat_template_kwargs=thinking).text
            if tools and name in (R1, V31):  # these would drop the tools, so they are described
                assert "<Météo>" in prompt
                assert prompt.endswith(expected.partition("User")[2])
            else:
                assert prompt == expected


@every_template
def test_continuing_a_message_matches_transformers(tokenizer, reference, templates, name):
    messages = [*PLAIN, says("assistant", "The answer is ")]
    options = {"chat_template": templates[name], "continue_final_message": True}
    prompt = render_chat(tokenizer, messages, add_generation_prompt=False, **options)
    assert prompt.text == reference.apply_chat_template(messages, tokenize=False, **options)


@pytest.fixture(params=[None, QWEN25, QWEN3, QWEN35, R1, V31])
def render(request, tokenizer, templates):
    source = templates.get(request.param)
    return lambda messages, **more: (
        render_chat(tokenizer, messages, chat_template=source, **more).text
    )


def test_other_spellings_give_the_same_prompt(render):
    assert render([says(m["role"], [{"type": "text", "text": m["content"]}]) for m in PLAIN]) == (
        render(PLAIN)
    )
    assert render([says("developer", "Be brief."), *PLAIN[1:]]) == render(PLAIN)
    assert render([m | {"tool_calls": None, "name": None} for m in PLAIN], tools=[]) == render(
        PLAIN
    )
    as_text = copy.deepcopy(CALLED)
    for sent in as_text[4]["tool_calls"]:
        sent["function"]["arguments"] = json.dumps(sent["function"]["arguments"])
    assert render(as_text) == render(CALLED)


@pytest.mark.parametrize("calls", [{}, {"tool_calls": [call("a")]}])
def test_null_and_absent_content_are_empty(render, calls):
    forms = [{"content": ""}, {"content": None}, {}]
    prompts = {render([*PLAIN, {"role": "assistant", **f, **calls}, PLAIN[1]]) for f in forms}
    assert len(prompts) == 1
    assert "None" not in prompts.pop()


def test_nothing_that_a_client_sent_is_dropped(render):
    messages = [says("system", "First."), *CALLED, says("system", "Late."), says("user", "Last.")]
    prompt = render(messages, tools=TOOLS)
    for text in ("First.", "Be brief.", "<Météo>", "Zürich", "sunny", "rainy", "Late.", "Last."):
        assert text in prompt


@every_template
@pytest.mark.parametrize("role", ["User", "human"])
def test_a_role_that_the_template_does_not_show_is_refused(tokenizer, templates, name, role):
    with pytest.raises(RequestError, match=f"role is '{role}'") as refusal:
        render_chat(tokenizer, [*PLAIN, says(role, "Hi")], chat_template=templates[name])
    assert refusal.value.param == "messages[4].role"


def test_a_role_that_the_template_prints_or_names_is_taken(tokenizer):
    assert "<|im_start|>critic\nHm" in render_chat(tokenizer, [says("critic", "Hm")]).text
    source = (
        "{% for m in messages %}{{ 'Q' if m.role == 'query' else 'A' }}{{ m.content }}{% endfor %}"
    )
    assert render_chat(tokenizer, [says("query", "Hm")], chat_template=source).text == "QHm"
    with pytest.raises(RequestError, match="role is 'Query'"):  # it would become an answer
        render_chat(tokenizer, [says("Query", "Hm")], chat_template=source)


def test_a_message_that_the_template_leaves_out_is_refused(tokenizer):
    with pytest.raises(RequestError, match="would not reach the model") as refusal:
        render_chat(tokenizer, PLAIN[1:], chat_template="{{ messages[-1].content }}")
    assert refusal.value.param == "messages[0]"


def test_a_messages_context_is_refused(tokenizer):
    with pytest.raises(RequestError, match=r"messages\[0\]\.context would not reach the model"):
        render_chat(tokenizer, [says("user", "Who am I?", context="The user is Ann.")])


def test_tools_that_the_template_leaves_out_of_this_chat_are_described(tokenizer):
    source = (
        "{% for m in messages %}{{ m.content }}"
        "{% if loop.last and m.role == 'user' %}{{ tools | tojson }}{% endif %}{% endfor %}"
    )
    for messages, described in [(PLAIN[1:2], False), (PLAIN[1:3], True)]:
        prompt = render_chat(tokenizer, messages, tools=TOOLS, chat_template=source).text
        assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in prompt
        assert ("You have access to these tools" in prompt) == described


DOCUMENTS = [{"title": "Tides", "text": "High at noon.", "page": 7}, "Low at six."]


def test_documents_and_names_reach_the_prompt(render):
    prompt = render(PLAIN, chat_template_kwargs={"documents": DOCUMENTS})
    listed = "<document>\ntitle: Tides\ntext: High at noon.\npage: 7\n</document>\n"
    opening = f"{listed}<document>\nLow at six.\n</document>"
    assert prompt == render([*PLAIN[:3], says("user", f"{opening}\n\n?")])
    named = [says("user", "Hi", name="Ann"), says("assistant", "Yes?", name="Bot"), PLAIN[3]]
    assert render(named) == render([says("user", "Ann: Hi"), *PLAIN[2:]])
    assert "Bot: Yes?" in render([*named, says("assistant", "No.", name="Critic"), PLAIN[3]])


def test_a_template_with_a_place_for_documents_and_names_gets_them(tokenizer, reference):
    source = (
        "{{ documents | tojson }}{% for m in messages %}{{ m.name }}>{{ m.content }}{% endfor %}"
    )
    messages = [says("user", "Hi", name="Ann")]
    prompt = render_chat(
        tokenizer, messages, chat_template=source, chat_template_kwargs={"documents": DOCUMENTS[:1]}
    )
    assert prompt.text == reference.apply_chat_template(
        messages, documents=DOCUMENTS[:1], chat_template=source, tokenize=False
    )


def test_a_late_system_message_keeps_the_prefix(tokenizer, templates):
    def render(messages):
        return render_chat(tokenizer, messages, chat_template=templates[QWEN35]).text

    late = [*PLAIN[:3], says("system", "Late."), says("user", "?")]
    assert render(late) == render([*PLAIN[:3], says("user", "Late.\n\n?")])


STRICT = """
{%- for m in messages %}
  {%- if m.role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}
  {%- if m.tool_calls %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
    {%- if m.tool_calls[0].id | length != 9 %}{{ raise_exception('Bad id.') }}{% endif %}
    {{- '(' + m.tool_calls[0].id + m.tool_calls[0].function.arguments + ')' }}
  {%- else %}{{ '[' + m.get('tool_call_id', '') + m.content + ']' }}{% endif %}
{%- endfor %}"""


def test_a_demanding_template_gets_what_it_can_take(tokenizer):
    a, b = "ca978112c", "3e23e8160"
    assert render_chat(tokenizer, CALLED, chat_template=STRICT).text == (
        f"[Be brief.\n\nHi][Yes?][?][Let me see.]"
        f'({a}{{"city": "Zürich"}})[{a}sunny]({b}{{"days": [1]}})[{b}rainy]'
    )


def test_images_keep_their_places(tokenizer, templates):
    parts = [
        {"type": "image_url", "image_url": {"url": "data:1"}},
        {"type": "text", "text": "or"},
        {"type": "image_url", "image_url": "data:2"},
    ]
    prompt = render_chat(tokenizer, [says("user", parts)], chat_template=templates[QWEN35])
    assert prompt.images == ["data:1", "data:2"]
    assert "<|image_pad|><|vision_end|>or<|vision_start|><|image_pad|>" in prompt.text
    with pytest.raises(RequestError, match="takes only text"):
        render_chat(tokenizer, [says("user", parts)])


@pytest.mark.parametrize("switch", [{"reasoning_effort": "none"}, {"thinking": False}])
def test_other_names_of_the_thinking_switch(tokenizer, templates, switch):
    prompt = render_chat(
        tokenizer, PLAIN, chat_template=templates[QWEN3], chat_template_kwargs=switch
    )
    assert prompt.text.endswith("</think>\n\n")


BAD_CALL = {"function": {"name": "f", "arguments": [1]}}


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([], {}, "messages"),
        (["hi"], {}, "messages[0]"),
        ([{"content": "hi"}], {}, "messages[0].role"),
        ([says("user", 3)], {}, "messages[0].content"),
        ([says("user", [{"type": "input_audio"}])], {}, "messages[0].content[0].type"),
        ([says("user", [{"type": "text"}])], {}, "messages[0].content[0].text"),
        ([says("user", [{"type": "image"}])], {}, "messages[0].content[0]"),
        ([says("user", [{"text": "a", "image_url": "data:"}])], {}, "messages[0].content[0]"),
        ([says("user", "a", images=["iVBOR"])], {}, "messages[0].images"),
        ([{"role": "user", "parts": ["a"]}], {}, "messages[0].parts"),
        ([says("user", "a", tool_calls=[call("a")])], {}, "messages[0].tool_calls"),
        ([says("user", ["a"] * 200_000)], {}, "messages"),
        ([says("user", "\ud800")], {}, "messages"),
        (
            [says("assistant", "", tool_calls=[BAD_CALL])],
            {},
            "messages[0].tool_calls[0].function.arguments",
        ),
        (PLAIN, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (PLAIN, {"continue_final_message": True}, "continue_final_message"),
        (PLAIN, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (PLAIN, {"chat_template": "{% if %}"}, "chat_template"),
        (PLAIN, {"chat_template": "{{ 1 / 0 }}"}, "messages"),
        (PLAIN, {"chat_template": "{{ raise_exception('no') }}"}, "messages"),
        (PLAIN, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "messages"),
        (PLAIN, {"chat_template": "{{ messages.append(1) }}"}, "messages"),
    ],
)
def test_bad_input_names_its_field(tokenizer, messages, options, param):
    with pytest.raises(RequestError) as refusal:
        render_chat(tokenizer, messages, **options)
    assert refusal.value.param == param


def test_the_generation_tag_renders_its_body(tokenizer, reference):
    source = "{% for m in messages %}{% generation %}{{ m.role }}{% endgeneration %}{% endfor %}"
    expected = reference.apply_chat_template(PLAIN, chat_template=source, tokenize=False)
    assert tokenizer.apply_chat_template(PLAIN, chat_template=source, tokenize=False) == expected
