"""A `response_template`, as transformers defines it: how a checkpoint marks a reply's parts."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from selfright.text.parsers.delimiter import NEVER, any_of, literally

Kind = Literal["text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list"]
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=16384)]
_Texts = _Text | Annotated[list[_Text], msgspec.Meta(min_length=1, max_length=64)]
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")


class _Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    pass


class ContentOptions(_Strict, frozen=True):
    strip: bool = True
    string_delims: tuple[tuple[_Text, _Text], ...] = ()
    unquoted_keys: bool = False  # bare keys are always read
    allow_non_json: bool = False
    tag_pattern: _Text | None = None
    value_parser: ValueParser | None = None
    value_parser_by: ParserChoice | None = None
    merge_duplicates: bool = False
    line_sep: _Text = "\n"
    kv_sep: _Text = ":"

    def parser_for(self, groups: dict[str, Any]) -> ValueParser:
        """Of a value that `tag_pattern` found beside these groups."""
        by = self.value_parser_by
        chosen = by.parsers.get(groups.get(by.group, "")) if by else None
        return chosen or self.value_parser or ValueParser(args=ContentOptions(strip=False))


class ValueParser(_Strict, frozen=True):
    name: Kind = "text"
    args: ContentOptions = ContentOptions()


class ParserChoice(_Strict, frozen=True):
    group: str
    parsers: dict[str, ValueParser]


class Field(_Strict, frozen=True):
    open: _Texts | None = None
    open_pattern: _Text | None = None
    close: _Texts | None = None
    close_pattern: _Text | None = None
    content: Kind = "text"
    content_args: ContentOptions = ContentOptions()
    repeats: bool = False  # what was sent cannot be replaced, so any field may repeat
    join: str = "\n"
    optional: bool = True  # a limit may cut any reply short, so any field may be missing
    transform: Any = None
    transform_each: bool = False

    def __post_init__(self) -> None:
        any_of(self.opening, self.closing)
        groups = any_of(self.content_args.tag_pattern or NEVER).groups
        if self.content == "xml-inline" and not {"key", "value"} <= groups:
            raise ValueError("xml-inline needs a tag_pattern with the groups key and value")

    @property
    def opening(self) -> str:
        return _pattern("open", self.open, self.open_pattern)

    @property
    def closing(self) -> str:
        return _pattern("close", self.close, self.close_pattern)


class ResponseTemplate(_Strict, frozen=True):
    fields: dict[str, Field]
    version: Literal[1] = 1
    defaults: dict[str, Any] = {}  # the wire formats have their own
    start_anchor: _Texts | None = None
    start_anchor_pattern: _Text | None = None

    def __post_init__(self) -> None:
        if any_of(self.anchor) and self.anchor == NEVER:
            raise ValueError("it needs a start_anchor or a start_anchor_pattern")
        if sum(name in self.fields for name in _THOUGHT_FIELDS) > 1:
            raise ValueError("it has several fields for reasoning")
        for name, field in self.fields.items():
            if name not in (*_THOUGHT_FIELDS, "content", "tool_calls"):
                raise ValueError(f"a reply has no place for the field {name[:40]!r}")
            if name != "tool_calls" and (field.content != "text" or field.transform is not None):
                raise ValueError(f"the field {name} must be text, with no transform")
            if name != "content" and field.opening == NEVER:
                raise ValueError(f"the field {name} needs an open or an open_pattern")

    @property
    def anchor(self) -> str:
        """What precedes an assistant's message."""
        return _pattern("start_anchor", self.start_anchor, self.start_anchor_pattern)

    @property
    def thought(self) -> Field | None:
        return next((self.fields[name] for name in _THOUGHT_FIELDS if name in self.fields), None)

    @property
    def answer(self) -> Field | None:
        """Only if it has an opening. Otherwise the answer is all that no other field takes."""
        field = self.fields.get("content")
        return field if field and field.opening != NEVER else None


def _pattern(key: str, texts: str | list[str] | None, pattern: str | None) -> str:
    if texts and pattern:
        raise ValueError(f"it has both {key} and {key}_pattern")
    return pattern or literally([texts] if isinstance(texts, str) else texts or ()) or NEVER
