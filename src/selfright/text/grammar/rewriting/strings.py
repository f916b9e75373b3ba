"""Formats and patterns that llguidance lacks, in terms of those that it has."""

from __future__ import annotations

from typing import Any

from selfright.text.grammar.rewriting.document import Inexpressible

BUILT_IN_FORMATS = (
    *("date-time", "date", "time", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "uri", "uuid"),
)
_POINTER = r"(/([^/~]|~[01])*)*"
_URI_CHARACTER = r"[A-Za-z0-9._~!$&'()*+,;=@-]|%[0-9A-Fa-f]{2}"
_PATH = rf"({_URI_CHARACTER}|[:/])*"
_QUERY = rf"({_URI_CHARACTER}|[:/?])*"
_RELATIVE = (
    rf"^(({_URI_CHARACTER})+(/{_PATH})?|/(({_URI_CHARACTER}|:){_PATH})?)?(\?{_QUERY})?(#{_QUERY})?$"
)
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE}]}
_VARIABLE = r"[A-Za-z0-9_]+(\*|:[1-9][0-9]{0,3})?"
_TEMPLATE = (
    r"^([A-Za-z0-9._~!$&()*+,;=@:/?#-]|%[0-9A-Fa-f]{2}|"
    rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*$"
)


def _uuid(version: str, variant: str) -> str:
    digit = "[0-9a-fA-F]"
    return rf"^{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-{variant}{digit}{{3}}-{digit}{{12}}$"


# Each admits only strings of its format, though not all of them: the international ones are ASCII.
_FORMATS: dict[str, Any] = {
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "url": {"format": "uri"},
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": {"pattern": _TEMPLATE},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    **{f"uuid{version}": {"pattern": _uuid(str(version), "[89abAB]")} for version in range(1, 9)},
}
_ANY_TEXT_FORMATS = ("password", "binary", "path", "file-path", "directory-path", "string")
KEY_FORMATS = {
    "uuid": _uuid("[0-9a-fA-F]", "[0-9a-fA-F]"),
    **{name: form["pattern"] for name, form in _FORMATS.items() if "pattern" in form},
}

_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_DAYS = r"(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)"
_SECONDS = r"\d+([.,]\d+)?S"
_HOURS = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
# Patterns that libraries write with look-ahead, and the same without.
WITHOUT_LOOK_AHEAD = {
    # zod's email address
    rf"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]{_DOMAIN}": (
        rf"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]{_DOMAIN}"
    ),
    # zod's duration
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": rf"^P(\d+W|{_DAYS}({_HOURS})?|{_HOURS})$",
    # pydantic's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}


def format_constraint(name: str, has_pattern: bool) -> Any:
    """Beside a pattern, a format that we do not know is that pattern's name, as zod writes it."""
    if name in _FORMATS:
        return _FORMATS[name]
    if name in _ANY_TEXT_FORMATS or (has_pattern and name not in BUILT_IN_FORMATS):
        return True
    raise Inexpressible
