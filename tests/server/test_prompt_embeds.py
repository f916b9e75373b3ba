"""A prompt's own embeddings give what its tokens give. torch writes the tensors."""

import base64
import io
import os

import pytest
import torch
from safetensors.torch import load_file

from tests.support.traffic import CHAT, COMPLETIONS, post, refusal

DRAWN = {"max_tokens": 4, "seed": 1}
TEXT = "The lifeboat went out at dawn, and came back with all nine of the trawler's crew on board"


def saved(value):
    torch.save(value, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


@pytest.fixture(scope="module")
def embed(obliging, tiny_model):
    table = load_file(tiny_model / "model.safetensors")["model.embed_tokens.weight"]
    return lambda text: table[post(obliging, "/tokenize", prompt=text)["tokens"]]


def results(server, **request):
    choices = post(server, COMPLETIONS, logprobs=0, **DRAWN, **request)["choices"]
    return [choice["logprobs"] for choice in choices]


def test_a_completion_has_its_tokens_bits(obliging, embed):
    rows, other = embed(TEXT), TEXT.replace("The", "One")
    assert len(rows) == len(embed(other)) > 16  # a full page, whose ids alone would be the same
    by_columns = rows.float().T.contiguous().T
    tensors = [*map(saved, (rows, embed(other), by_columns, rows[None].double(), rows[3:]))]
    ids = post(obliging, "/tokenize", prompt=TEXT)["tokens"]
    first, second = results(obliging, prompt=[TEXT, other])
    cut = results(obliging, prompt=ids[3:])
    assert first != second
    for _ in ("computed", "cached"):
        found = results(obliging, prompt_embeds=tensors, prompt=other)
        assert found == [first, second, first, first, *cut, second]
    assert results(obliging, prompt_embeds=tensors[0], truncate_prompt_tokens=len(ids) - 3) == cut


def test_a_chat_s_parts_take_the_place_of_text(obliging, embed):
    def ask(system, user):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        reply = post(obliging, CHAT, messages=messages, logprobs=True, **DRAWN)
        return reply["choices"], reply["usage"]["prompt_tokens"]

    def part(text):
        return {"type": "prompt_embeds", "data": saved(embed(text))}

    typed = {"type": "text", "text": "<|im_end|>"}  # it stays text beside them
    with_text = ask("Be brief.", [{"type": "text", "text": TEXT}, typed])
    assert ask([part("Be brief.")], [part(TEXT), typed]) == with_text


class Runs:
    def __reduce__(self):
        return os.getpid, ()


def test_bad_embeddings_are_refused(obliging, tiny, embed):
    rows = embed("Cork")
    for data, cause in [
        ("no base64!", "base64"),
        (saved(rows)[:400], "truncated"),
        (saved(Runs()), "getpid"),
        (saved({"a": rows}), "not a tensor"),
        (saved(rows.float().to_sparse()), "not part of a tensor"),
        (saved(rows.long()), "not floats"),
        (saved(rows[:1].clone().expand(10**9, -1)), "larger than its storage"),
        (saved(rows[0]), "shape"),
        (saved(rows[:0]), "shape"),
        (saved(rows[:, 1:]), "rows of"),
        (saved(rows * torch.nan), "NaN"),
        (saved(rows.repeat(600, 1)), "maximum context"),
    ]:
        response = obliging.http.post(COMPLETIONS, json={"prompt_embeds": data})
        assert cause in refusal(response)["message"]
    good = {"prompt_embeds": saved(rows)}
    for more in ({"echo": True}, {"prompt_logprobs": 1}):
        assert (
            "not compatible"
            in refusal(obliging.http.post(COMPLETIONS, json=good | more))["message"]
        )
    assert "--enable-prompt-embeds" in refusal(tiny.http.post(COMPLETIONS, json=good))["message"]


def test_embeddings_count_as_no_token_for_a_penalty(obliging, embed):
    """They have the id 0, which is "!" in many vocabularies."""
    favoured = {"logit_bias": {0: 100, 39: 80}, "repetition_penalty": 2, "temperature": 0}
    asked = {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True, **favoured}
    reply = post(obliging, COMPLETIONS, prompt_embeds=saved(embed("Cork")), **asked)
    assert reply["choices"][0]["token_ids"] == [0, 39]
