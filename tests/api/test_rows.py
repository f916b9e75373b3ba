"""`LLM` on a table's column: errors name their row, and results come as they finish."""

import numpy as np
import pandas as pd
import pytest

from selfright import SamplingParams
from selfright.protocol.errors import RequestError
from tests.support.server import wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=4)
CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "Ahoy")]


def test_chat_takes_a_series_of_conversations_or_of_texts(llm):
    expected = [(output.prompt, output.outputs) for output in llm.chat(CHATS, GREEDY)]
    for column in (CHATS, list(map(np.array, CHATS)), ["Hi", "Ahoy"]):
        outputs = llm.chat(pd.Series(column, index=[7, 3]), GREEDY)
        assert [(output.prompt, output.outputs) for output in outputs] == expected


def test_an_error_names_its_row(llm):
    with pytest.raises(RequestError, match=r"^Prompt 1 of 3: messages\[0\]"):
        llm.chat([CHATS[0], [{"content": "no role"}], CHATS[1]], GREEDY)
    for method in (llm.generate, llm.chat):
        with pytest.raises(RequestError, match=r"^Prompt 1 of 2 \(index 40\): "):
            method(pd.Series(["Hi", None], index=[30, 40]), GREEDY)


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_a_bad_row_fails_alone_and_the_rest_have_the_same_bits(llm, name):
    column = pd.Series(["Hi", None, "word " * 600, "Ahoy"])
    outputs = dict(getattr(llm, f"{name}_as_completed")(column, GREEDY))
    expected = getattr(llm, name)(column[[0, 3]], GREEDY)
    assert [outputs[index].outputs for index in (0, 3)] == [each.outputs for each in expected]
    assert [outputs[index].outputs[0].finish_reason for index in (1, 2)] == ["error", "error"]
    assert "512 tokens" in outputs[2].outputs[0].stop_reason
    assert [index for index, _ in getattr(llm, f"{name}_as_completed")(column[1:2])] == [0]


def test_a_short_reply_comes_first_and_leaving_aborts_the_rest(llm):
    endless = SamplingParams(max_tokens=500, ignore_eos=True, n=16)
    for index, output in llm.generate_as_completed(["long", "short"], [endless, GREEDY]):
        assert (index, output.prompt) == (1, "short")
        break
    wait_until(lambda: llm._engine.live_requests == 0)
    ended = [m for m in llm.get_metrics() if m.labels.get("finished_reason") == "abort"]
    assert sum(metric.value for metric in ended) > 0
