"""Assembles one llguidance grammar from schemas, patterns and text. Methods return Lark terms."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from selfright.protocol.errors import RequestError
from selfright.text.grammar.cycles import circular_reference
from selfright.text.grammar.flatten import READABLE_DEPTH, flatten
from selfright.text.grammar.limits import SCHEMA_LIMITS, is_over_a_limit

# Enough for compact and for indented JSON. Unbounded, a small model writes blanks for ever.
BOUNDED_WHITESPACE = r" |\n[ \t]{0,32}"
ANY_TEXT = "/(?s:.*)/"

_JSON = "%json "
_MAX_FORCED = 4096  # characters
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.M)
_LARK_RULE = re.compile(r"^[ \t]*[?!]?(\w+)(?:\[[^\]\n]*\])?[ \t]*:", re.M)
_PLAINER_REASONS = {
    "failed to compile JSON schema: ": "",
    "is not present in a registry and retrieving it failed: Default retriever does not fetch "
    "resources": "lies outside the schema, and a $ref or $schema is never fetched",
    "patternProperty regexes": "the patternProperties",
    "Unimplemented keys:": "these keywords are not supported:",
    "oneOf constraints are not supported. Enable 'coerce_one_of' option to approximate oneOf with "
    "anyOf": "oneOf is supported only where its branches exclude each other; use anyOf",
    "anyOf is empty": "an enum or anyOf is empty, or nothing in it is allowed",
}


class CheckedGrammar(str):
    """Source that has compiled. Only this package makes one, so no request can pose as one."""


class Grammar:
    """`param` is the request field that errors name.

    `special` has the ids of the special tokens that its texts may hold, by their spelling.
    """

    def __init__(self, param: str, special: Mapping[str, int] | None = None) -> None:
        self.param = param
        self._special = dict(special or {})
        self._limits = replace(SCHEMA_LIMITS)  # they go with it to a child process
        self._rules: dict[tuple[str, bool], str] = {}
        self._nested: dict[str, str] = {}  # Lark, by name
        self._rewritten: dict[str, str] = {}  # bodies of rules that give way to others
        self._bytes = 0
        self._repeats = False  # a short pattern or grammar can spell out a text of any length

    def refuse(self, reason: str) -> NoReturn:
        raise RequestError(f"{self.param} cannot be enforced: {reason.rstrip('.')}.", self.param)

    def bounded(self, add: Callable[[Grammar, Any], str], given: Any) -> str:
        """`add(self, given)`, run in a child process, since `given` is the client's to choose."""
        from selfright.text.grammar.check import OverLimit, within_limits

        try:
            grown, term = within_limits(self._limits.bytes // 4, _add, self, add, given)
        except OverLimit as error:
            self.refuse(str(error))
        except RecursionError:  # too deep even to be sent
            self._refuse_depth()
        vars(self).update(vars(grown))
        return term

    def text(self, text: str) -> str:
        terms = (
            f"<[{self._special[piece]}]>" if at % 2 else _quoted(piece)
            for at, piece in enumerate(self._around_special(text))
            if piece or not text
        )
        return " ".join(terms)

    def prefix(self, text: str) -> str:
        """Where the output may also be free text, this wins."""
        return self.rule(self.text(text), lazy=len(self._around_special(text)) == 1)

    def _around_special(self, text: str) -> list[str]:
        """Plain texts, with a special token between each two."""
        longest_first = map(re.escape, sorted(self._special, key=len, reverse=True))
        return re.split(f"({'|'.join(longest_first)})", text) if self._special else [text]

    def rule(self, body: str, lazy: bool = False) -> str:
        """A name for the body. A lazy one holds only text and patterns, and ends at first match."""
        return self._rules.setdefault((body, lazy), f"rule_{len(self._rules)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def choice(self, texts: Sequence[str]) -> str:
        self._count("".join(texts))
        if any(spelling in text for spelling in self._special for text in texts):
            return self.either(map(self.text, texts))
        return f"/{'|'.join(map(_escaped, texts))}/" if any(texts) else '""'

    def text_until(self, *markers: str) -> str:
        """Any text, up to and with the first marker."""
        self._count("".join(markers))
        # A parser reads text, so a marker counts even if ordinary tokens spell its special ones.
        terms = [self.rule(f"{ANY_TEXT} ({' | '.join(map(_quoted, markers))})", lazy=True)]
        for head, *rest in map(self._around_special, markers):
            terms += [f"/(?s:.*){_escaped(head)}/ {self.text(''.join(rest))}"] if rest else []
        return self.either(terms) if len(terms) > 1 else terms[0]

    def members(self, members: Sequence[tuple[str, bool]], separator: str = "") -> str:
        """(term, required) pairs in order, with the separator between those that appear."""
        first = rest = '""'
        for term, required in reversed(members):
            present = f"{term} {rest}"
            first = self.rule(present if required else f"{present} | {first}")
            present = f"{self.text(separator)} {present}"
            rest = self.rule(present if required else f"{present} | {rest}")
        return first

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        self._count(pattern)
        self._repeats = True
        # The whole text must match anyway, and llguidance takes no anchors.
        pattern = re.sub(r"\A(?:\^|\\A)|(?<!\\)((?:\\\\)*)(?:\$|\\[Zz])\Z", r"\1", pattern)
        return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'

    def regex_until(self, pattern: str, end: str) -> str:
        """A match that does not hold `end`, and then `end`, in one terminal: those are greedy."""
        head, *rest = self._around_special(end)
        body = f"({self.regex(pattern)} & ~/(?s:.*){_escaped(end.strip())}(?s:.*)/) {_quoted(head)}"
        terminal = self._rules.setdefault((body, False), f"TERMINAL_{len(self._rules)}")
        return f"{terminal} {self.text(''.join(rest))}"

    def json(self, schema: Any, whitespace: str | None = BOUNDED_WHITESPACE) -> str:
        """A JSON value that the schema admits. With `whitespace` None, it has no blanks."""
        schema, depth = self.parse(schema)
        if not isinstance(schema, dict | bool):
            self.refuse(f"a JSON schema is an object, not {type(schema).__name__}")
        spacing = (
            {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
        )
        schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
        if depth > READABLE_DEPTH:
            schema = flatten(schema)
        # Ours replace any options that the schema brings: those could switch keywords off.
        text = self._dump(schema | {"x-guidance": spacing})
        if '"$ref"' in text and (reference := circular_reference(schema)):
            self.refuse(f"the $ref {reference[:200]!r} leads round in a circle, to no value")
        self._repeats |= whitespace != BOUNDED_WHITESPACE or '"pattern' in text
        return self.rule(_JSON + text)

    def nested(self, grammar: str) -> str:
        """A whole grammar: GBNF, Lark, or the list of Lark grammars that `compile` makes."""
        from selfright.text.grammar.gbnf import gbnf_to_lark

        self._count(grammar)
        self._repeats = True
        name = f"grammar_{hashlib.sha256(grammar.encode()).hexdigest()[:16]}"
        if grammar.lstrip().startswith("{"):
            grammar = self._unpack(grammar)
        elif _GBNF_RULE.search(grammar):
            try:
                grammar = gbnf_to_lark(grammar)
            except ValueError as error:
                self.refuse(str(error))
        elif (rules := _LARK_RULE.findall(grammar)) and "start" not in rules:
            grammar = f"{grammar}\nstart: {rules[0]}"
        self._nested[name] = grammar
        return f"@{name}"

    def parse(self, document: Any) -> tuple[Any, int]:
        """A JSON document, given as text or already parsed, and its depth, within the limit."""
        if isinstance(document, str):
            self._check_size(len(document))
            try:
                document = json.loads(document)
            except RecursionError:
                self._refuse_depth()
            except ValueError as error:
                self.refuse(f"it is not valid JSON: {error}")
        level = [document]
        for depth in range(self._limits.depth + 1):
            containers = [node for node in level if isinstance(node, dict | list | tuple)]
            if not containers:
                return document, depth
            level = [c for n in containers for c in (n.values() if isinstance(n, dict) else n)]
            self._check_size(len(level))
        self._refuse_depth()

    def compile(self, start: str) -> CheckedGrammar:
        from selfright.text.grammar.check import find_problem

        problem = find_problem(source := self._source(start))
        if problem and not is_over_a_limit(problem) and self._rewrite_schemas():
            problem = find_problem(source := self._source(start))
        if problem:
            self.refuse(plain_reason(problem))
        return CheckedGrammar(source)

    def _rewrite_schemas(self) -> bool:
        """Restates those that llguidance cannot enforce as written. False if none changed."""
        from selfright.text.grammar.check import OverLimit, within_limits
        from selfright.text.grammar.rewriting.sources import rewritten_schemas

        texts = [body.removeprefix(_JSON) for body, _ in self._rules if body.startswith(_JSON)]
        try:
            changed = within_limits(self._bytes, rewritten_schemas, texts) if texts else {}
        except OverLimit as error:
            self.refuse(str(error))
        for old, new in changed.items():
            self._check_size(self._bytes + len(new) - len(old))
            self._bytes += len(new) - len(old)
            self._repeats |= '"pattern' in new
            self._rewritten[_JSON + old] = _JSON + new
        return bool(changed)

    def _source(self, start: str) -> str:
        rules = (
            f"{n}{'[lazy]' * lazy}: {self._rewritten.get(body, body)}"
            for (body, lazy), n in self._rules.items()
        )
        lark = "\n".join([f"start: {start}", *rules])
        # Where only one text can follow, llguidance tokenizes all of it at every step, to offer its
        # usual tokens. That suits the model, but on "a{1000000000}" it would never end.
        options = {"no_forcing": self._repeats or len(lark) > _MAX_FORCED}
        main = {"lark_grammar": f"%llguidance {json.dumps(options)}\n{lark}"}
        nested = ({"name": name, "lark_grammar": text} for name, text in self._nested.items())
        return json.dumps({"grammars": [main, *nested]})

    def _unpack(self, source: str) -> str:
        """The main grammar of the list. It refers to the others by name."""
        document, _ = self.parse(source)
        try:
            main, *others = document["grammars"]
            self._nested |= {str(other["name"]): str(other["lark_grammar"]) for other in others}
            return str(main["lark_grammar"])
        except (KeyError, TypeError, ValueError):
            self.refuse("a grammar is written in GBNF or Lark; a JSON schema belongs in `json`")

    def _dump(self, schema: dict[str, Any]) -> str:
        try:
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            self.refuse(f"it is not valid JSON: {error}")
        self._count(text)
        return text

    def _count(self, text: str) -> None:
        try:
            self._bytes += len(text.encode())
        except UnicodeEncodeError:
            self.refuse("it holds a lone surrogate, which is not valid Unicode")
        self._check_size(self._bytes)

    def _check_size(self, size: int) -> None:
        if size > self._limits.bytes:
            self.refuse(
                f"it is larger than the limit of {self._limits.bytes} bytes (--max-schema-bytes)"
            )

    def _refuse_depth(self) -> NoReturn:
        self.refuse(
            f"it is nested deeper than the limit of {self._limits.depth} (--max-schema-depth)"
        )


def _add(grammar: Grammar, add: Callable[[Grammar, Any], str], given: Any) -> tuple[Grammar, str]:
    return grammar, add(grammar, given)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _escaped(text: str) -> str:
    return re.sub(r"[\x00-/:-@\[-`{-\x7f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def plain_reason(problem: str) -> str:
    """Without llguidance's quotation of our own source, and in a user's terms."""
    lines = [line for line in problem.splitlines() if not re.match(r"\s*(\d+ \||\^+\s*$)", line)]
    reason = re.sub(r"\s+", " ", " ".join(lines)).strip()
    reason = re.sub(r"^at \d+\(\d+\): (?=failed to compile JSON|.*%json)", "", reason)
    for theirs, ours in _PLAINER_REASONS.items():
        reason = reason.replace(theirs, ours)
    return reason
