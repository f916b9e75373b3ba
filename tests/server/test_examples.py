"""Every example runs as it stands, on the tiny model."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTED = {
    "generate.py": r"The capital of France is.+\nA lifeboat is.+",
    "structured_chat.py": r"\{'city': '(Berlin|Paris|Rome)'\}",
    "async_stream.py": r".{12,}",
    "retrieval.py": r"Question: Why .+\nNote: .+\nAnswer: .+",
    "openai_tools.py": r"high_tide\(.+\) -> \d\d:\d\d\n.+",
    "resume_stream.py": r".{12,}",
    "anthropic_stream.py": r".+\n\[(max_tokens|end_turn)\]",
}


@pytest.mark.parametrize("name", sorted(file.name for file in EXAMPLES.glob("*.py")))
def test_an_example_prints_its_result(name, request, tiny_model, capsys, monkeypatch):
    script = EXAMPLES / name
    server = request.getfixturevalue("pool" if name == "retrieval.py" else "tiny")
    argument = server.url if "[URL]" in script.read_text() else str(tiny_model)
    monkeypatch.setattr("sys.argv", [name, argument])
    runpy.run_path(str(script), run_name="__main__").clear()  # ends the example's engine
    assert re.fullmatch(PRINTED[name] + "\n", capsys.readouterr().out, re.DOTALL)
