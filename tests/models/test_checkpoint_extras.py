"""What a checkpoint says outside config.json: its end tokens and its chat template."""

import json

import openai
import pytest

from selfright import LLM, SamplingParams
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.server import Server

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    return edited_copy(random_checkpoint("llama", tokenizer=True), tmp_path / "model")


def remove_template(folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    template = settings.pop("chat_template")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return template


def test_every_listed_end_token_stops_generation(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 700, 800]}))

    def forced(token, **options):
        params = SamplingParams(max_tokens=3, logit_bias={token: 100}, **options)
        choice = llm.generate("Hello", params, use_tqdm=False)[0].outputs[0]
        return list(choice.token_ids), choice.finish_reason

    with LLM(folder) as llm:
        for token in (2, 700, 800):
            assert forced(token) == ([token], "stop")
            assert forced(token, ignore_eos=True) == ([token] * 3, "length")
        assert forced(900) == ([900] * 3, "length")


def test_a_template_in_a_file_of_its_own_gives_the_same_prompt(folder):
    def prompt():
        with LLM(folder) as llm:
            return llm.chat(MESSAGES, SamplingParams(max_tokens=1), False)[0].prompt_token_ids

    before = prompt()
    (folder / "chat_template.jinja").write_text(remove_template(folder))
    assert prompt() == before


def test_with_no_template_chat_is_refused_and_completions_work(folder):
    remove_template(folder)
    with Server(folder) as server:
        client = server.openai()
        with pytest.raises(openai.BadRequestError, match="--chat-template"):
            client.chat.completions.create(model=server.model, messages=MESSAGES)
        reply = client.completions.create(model=server.model, prompt="Hello", max_tokens=1)
    assert reply.usage.completion_tokens == 1
