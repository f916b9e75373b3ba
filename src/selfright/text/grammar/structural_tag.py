"""Structural tags, in both of the forms that vLLM takes: `structures` with `triggers`, or `format`.

Free text has no end of its own, so every format is built together with what follows it: `then`
lists the texts that may come next, is empty at the end of the output, and is None before anything
else.
"""

from __future__ import annotations

from typing import Any

from selfright.text.grammar.builder import ANY_TEXT, Grammar

_Then = list[str] | None
_FIELDS = {
    "const_string": {"value"},
    "json_schema": {"json_schema", "style"},
    "regex": {"pattern"},
    "grammar": {"grammar"},
    "any_text": set(),
    "sequence": {"elements"},
    "or": {"elements"},
    "tag": {"begin", "content", "end"},
    "triggered_tags": {"triggers", "tags", "at_least_one", "stop_after_first"},
    "tags_with_separator": {"tags", "separator", "at_least_one", "stop_after_first"},
}


def structural_tag(grammar: Grammar, document: Any) -> str:
    builder = _Builder(grammar)
    document, _ = grammar.parse(document)
    if isinstance(document, dict) and "format" in document:
        return builder.build(document["format"], [])
    tags = [
        {
            "begin": builder.field(structure, "begin", str),
            "content": {"type": "json_schema", "json_schema": structure.get("schema") or {}},
            "end": builder.field(structure, "end", str),
        }
        for structure in builder.field(document, "structures", list)
    ]
    triggers = builder.field(document, "triggers", list)
    return builder.build({"type": "triggered_tags", "triggers": triggers, "tags": tags}, [])


class _Builder:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def field(self, node: Any, name: str, kind: Any) -> Any:
        value = node.get(name) if isinstance(node, dict) else None
        if not isinstance(value, kind) or value == []:
            self._grammar.refuse(f"`{name}` is missing, empty or of the wrong type")
        return value

    def build(self, node: Any, then: _Then) -> str:
        grammar = self._grammar
        kind = self.field(node, "type", str)
        if kind not in _FIELDS:
            grammar.refuse(f"the format {kind[:40]!r} is not one of {', '.join(_FIELDS)}")
        for name, value in node.items():
            if value and name != "type" and name not in _FIELDS[kind]:
                grammar.refuse(f"`{name[:40]}` is not supported in the format {kind!r}")
        if kind == "any_text":
            return self._free_text(then)
        if kind == "sequence":
            return self._sequence(self.field(node, "elements", list), then)
        if kind == "or":
            return grammar.either(self.build(e, then) for e in self.field(node, "elements", list))
        if kind == "triggered_tags":
            return self._triggered_tags(node, then)
        return grammar.rule(f"{self._bounded(kind, node)} {self._closing(then)}")

    def _bounded(self, kind: str, node: dict[str, Any]) -> str:
        """The formats that end by themselves."""
        grammar = self._grammar
        if kind == "const_string":
            return grammar.choice([self.field(node, "value", str)])
        if kind == "regex":
            return grammar.regex(self.field(node, "pattern", str))
        if kind == "grammar":
            return grammar.nested(self.field(node, "grammar", str))
        if kind == "json_schema":
            if node.get("style", "json") != "json":
                grammar.refuse("the only supported `style` is 'json'")
            return grammar.json(self.field(node, "json_schema", dict | bool))
        if kind == "tag":
            return self._tag(node)
        tag = grammar.either(map(self._tag, self.field(node, "tags", list)))
        separator = grammar.choice([self.field(node, "separator", str)])
        tags = tag if node.get("stop_after_first") else f"{tag} ({separator} {tag})*"
        return tags if node.get("at_least_one") else f"({tags})?"

    def _closing(self, then: _Then) -> str:
        return self._grammar.choice(then or [])

    def _free_text(self, then: _Then) -> str:
        if then is None:
            self._grammar.refuse("free text must end the output, or be followed by fixed text")
        return self._grammar.text_until(*then) if then else ANY_TEXT

    def _sequence(self, elements: list[Any], then: _Then) -> str:
        terms = []
        for element in reversed(elements):
            if self.field(element, "type", str) == "const_string" and not then:
                then = [value] if (value := self.field(element, "value", str)) else then
            else:
                terms.append(self.build(element, then))
                then = None
        return self._grammar.rule(" ".join([self._closing(then), *reversed(terms)]))

    def _tag(self, tag: Any, written: int = 0) -> str:
        """The tag, but for the first `written` characters."""
        begin = self.field(tag, "begin", str)[written:]
        ends = self._strings(tag, "end")
        content = self.build(self.field(tag, "content", dict), ends if all(ends) else None)
        return self._grammar.rule(f"{self._grammar.choice([begin])} {content}")

    def _strings(self, node: Any, name: str) -> list[str]:
        value = self.field(node, name, str | list)
        values = [value] if isinstance(value, str) else value
        if not all(isinstance(text, str) for text in values):
            self._grammar.refuse(f"`{name}` must hold strings")
        return list(values)

    def _triggered_tags(self, node: dict[str, Any], then: _Then) -> str:
        grammar = self._grammar
        tags = self.field(node, "tags", list)
        by_trigger: dict[str, list[str]] = {text: [] for text in self._strings(node, "triggers")}
        lengths = sorted({len(trigger) for trigger in by_trigger if trigger})
        for tag in tags:
            begin = self.field(tag, "begin", str)
            trigger = next((begin[:n] for n in lengths if begin[:n] in by_trigger), "")
            if not trigger:
                grammar.refuse(f"no trigger begins the tag {begin[:40]!r}")
            by_trigger[trigger].append(self._tag(tag, len(trigger)))
        triggered = grammar.either(
            f"{grammar.text_until(trigger)} {grammar.either(rests)}"
            for trigger, rests in by_trigger.items()
            if rests
        )
        first = grammar.either(map(self._tag, tags)) if node.get("at_least_one") else ""
        if not node.get("stop_after_first"):
            return grammar.rule(f"{first} {triggered}* {self._free_text(then)}")
        if first:
            return grammar.rule(f"{first} {self._closing(then)}")
        return grammar.rule(f"{triggered} {self._closing(then)} | {self._free_text(then)}")
