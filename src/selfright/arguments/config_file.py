"""Reads the YAML file that --config names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from selfright.arguments.flags import Flag, flag_named
from selfright.protocol.errors import ConfigError

_MAX_BYTES = 2**20
_MAX_SIZE = 2 * _MAX_BYTES
_NODE_BYTES = 8  # what a value counts for besides its text, so that empty ones add up too


class _Loader(yaml.SafeLoader):
    def scan_plain(self) -> yaml.ScalarToken:
        """YAML takes a no-break space for a letter, so one that indents would move its key."""
        token = super().scan_plain()
        if "\xa0" in token.value:
            problem = "it has a no-break space outside quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token


# YAML 1.1 takes 1e-6 for text; JSON, and everyone who writes it, means a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config_file(name: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    """The checked values, by the flags' names."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The config file {name} cannot be read: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"The config file {name} is larger than the limit of 1 MiB.")
    try:
        return _options(_Loader(data), name, flags)
    except yaml.MarkedYAMLError as error:
        # The error's own text would quote the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = " Use spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(
            f"{name}, line {line}: this is not valid YAML: {error.problem}.{advice}"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{name} is not YAML text in UTF-8 or UTF-16: {error}.") from None


def _options(loader: _Loader, name: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    document = loader.get_single_node()
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{name} must hold one option to a line, such as `max-model-len: 8192`.")
    sizes: dict[yaml.Node, float] = {}
    size = 0.0
    options: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in document.value:
        line = key.start_mark.line + 1
        try:
            size += _expanded_size(key, sizes) + _expanded_size(node, sizes)
            if size > _MAX_SIZE:
                raise ConfigError("With its aliases written out, the file is over 2 MiB of values.")
            flag, negated = flag_named(str(key.value), flags)
            if flag.name in lines:
                raise ConfigError(f"{key.value} was already set on line {lines[flag.name]}.")
            lines[flag.name] = line
            value = _value(loader, node)
            if value is None and flag.kind.secret:
                value = ""
            if flag.name != "chat_template":
                _check_filled_in(key.value, value)
            if value is not None:
                options[flag.name] = not flag.read(value) if negated else flag.read(value)
        except ValueError as error:  # ours, or PyYAML's about an impossible date
            raise ConfigError(f"{name}, line {line}: {error}") from None
    return options


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, float]) -> float:
    """A node is measured once, however many aliases name it. One that holds itself is endless."""
    if node not in sizes:
        sizes[node] = math.inf
        if isinstance(node, yaml.ScalarNode):
            size: float = len(node.value)
        else:
            parts = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            size = sum(_expanded_size(part, sizes) for part in parts)
        sizes[node] = min(size + _NODE_BYTES, 2.0**60)
    return sizes[node]


def _check_filled_in(key: str, value: Any) -> None:
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and re.search(r"\$\{\w[^}]{0,200}\}", text):
            raise ConfigError(
                f"{key} names a variable, and none is filled in here. Write the value itself, or "
                "give it on the command line or in the environment."
            )


def _value(loader: _Loader, node: yaml.Node) -> Any:
    """Scalars stay text, as on a command line: YAML would make 83 of the key 0123."""
    if node.tag.startswith("!"):  # such as !ENV, which other programs fill in
        raise ConfigError(f"The tag {node.tag} is not supported. Write the value itself.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    return loader.construct_object(node, deep=True)
