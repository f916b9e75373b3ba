"""Rewrites the schemas of a grammar that did not compile. It belongs in a bounded child."""

from __future__ import annotations

import json

from selfright.text.grammar.check import problem_of
from selfright.text.grammar.cycles import circular_reference
from selfright.text.grammar.rewriting.keywords import rewrite


def rewritten_schemas(texts: list[str]) -> dict[str, str]:
    """Each schema that needs it and gains by it, with its new text."""
    changed = {}
    for text in texts:
        schema = json.loads(text)
        rewritten = rewrite(schema)
        new_text = json.dumps(rewritten, ensure_ascii=False, separators=(",", ":"))
        if new_text == text or circular_reference(rewritten):
            continue
        if problem_of(json.dumps({"grammars": [{"json_schema": schema}]}), None):
            changed[text] = new_text
    return changed
