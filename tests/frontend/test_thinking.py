"""Where a thought begins and ends, however the model cuts its markers into tokens."""

import pytest

from selfright.frontend.requests.thinking import ThinkingBudgets
from selfright.sampling_params import ThoughtMarkers
from selfright.text.tokenization.tokenizer import Tokenizer
from selfright.worker.sampling.thinking import Thought

MARKERS = ThoughtMarkers("<think>", ("</think>", "<tool_call>"))


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer.load(smollm)


@pytest.fixture(scope="module")
def budgets(tokenizer):
    return ThinkingBudgets(tokenizer, len(tokenizer))


@pytest.mark.parametrize("by_letter", [False, True])
@pytest.mark.parametrize(
    ("output", "is_cut"),
    [
        ("<think>", True),
        ("\n <think>Hm", True),
        ("<think>Hm.</think>", False),
        ("<think>Hm <tool_call>", False),
        ("<think>Hm </thin", True),
        ("Write <think>", False),
    ],
)
def test_only_an_open_thought_is_cut(tokenizer, budgets, output, is_cut, by_letter):
    thought = Thought(budgets.after([5], 20, MARKERS))
    for piece in [*(output if by_letter else [output]), "1" * 20]:
        for token in tokenizer.encode(piece):
            thought.add(token)
    written = []
    while thought.forced is not None:
        written.append(thought.forced)
        thought.add(thought.forced)
    assert tokenizer.decode(written) == "</think>" * is_cut
