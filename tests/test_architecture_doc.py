"""The way of a request in docs/architecture.md leads through files and names that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_chat_request_is_followed_through_at_most_thirty_files():
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.partition("## One chat request")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \|", section, re.MULTILINE)
    assert 0 < len(rows) <= 30
    for path, names in rows:
        source = (ROOT / ("" if path.startswith("csrc/") else "src/selfright") / path).read_text()
        for name in re.findall(r"`(.+?)`", names):
            assert re.search(rf"\b{name}[(:]", source), f"{path} has no {name}"
