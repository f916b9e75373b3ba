import json

import pytest

from selfright.protocol.errors import ConfigError
from selfright.text.tokenization.tokenizer import Tokenizer

TEMPLATE = '{% for m in messages %}"{{ m.content }}"\n{% endfor %}'
NAMED = [{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": "{{ documents }}"}]
GO = "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"


@pytest.fixture
def load(pieces_folder, tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "template").write_text(text, encoding=encoding)
        return Tokenizer.load(pieces_folder, str(tmp_path / "template"))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        TEMPLATE,
        TEMPLATE.replace("\n", "\r\n"),
        json.dumps({"chat_template": TEMPLATE}, indent=2),
        json.dumps({"eos_token": "</s>", "chat_template": NAMED}),
        json.dumps(TEMPLATE),
    ],
)
def test_a_template_is_unwrapped_from_json(load, text, encoding):
    chat = [{"role": "user", "content": "Hi"}]
    assert load(text, encoding).apply_chat_template(chat, tokenize=False) == '"Hi"\n'


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (GO, "Go template"),
        ("{{ .System }} {{ .Prompt }}", "Go template"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("{% for m in messages %}{{ m.role }}{{ m.text }}{% endfor %}", "never prints a message"),
        ("USER: {prompt} ASSISTANT:", "never prints a message"),
        ("{{ prompt }}", "never prints a message"),
        ("", "never prints a message"),
        ("{{ messages[0].content.nothing() }}", "fails even on one message.*nothing"),
        ('{"eos_token": "</s>"}', "holds no chat_template"),
        ('{"chat_template": "{{ messages }}",}', "JSON that cannot be read"),
        ("// exported\n" + json.dumps({"chat_template": "{{ messages }}"}), "JSON that cannot"),
        (f"```jinja\n{TEMPLATE}\n```\n", "code fence"),
        ("chat_template_jinja: |\n  {{ messages }}", "YAML or Python"),
        (f"tokenizer.chat_template = '''{TEMPLATE}'''", "YAML or Python"),
        (str({"chat_template": "{{ messages }}"}), "YAML or Python"),
        ("{{ 'a' * 10**10 }}{{ messages }}", "MiB of memory"),
    ],
)
def test_a_template_that_cannot_carry_a_chat_is_refused_at_start(load, text, reason):
    with pytest.raises(ConfigError, match=f"^--chat-template.*{reason}"):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        "{{ prefix + messages[0].content }}",  # the prefix comes from chat_template_kwargs
        "{{ messages[0].content[0].text }}",
        "{{ tools[0].function.name }}{{ messages[0].content | upper }}",
        '{"text": "{{ messages[0].content }}"}',
    ],
)
def test_an_unusual_template_that_can_is_kept(load, text):
    assert load(text).chat_template == text
