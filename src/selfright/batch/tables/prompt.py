"""A prompt with `{column}` in it. It is filled in once, so a cell's own braces are only text."""

from __future__ import annotations

import re
from collections.abc import Mapping

from selfright.protocol.errors import ConfigError

_PIECE = re.compile(r'\{\{|\}\}|\{([^{}"\n]+)\}|[{}]')


class Prompt:
    def __init__(self, template: str) -> None:
        self._template = template
        pieces = list(_PIECE.finditer(template))
        for piece in pieces:
            if len(piece[0]) == 1:
                raise ConfigError(
                    f"--prompt has a {piece[0]} at character {piece.start() + 1} that is not part "
                    "of a {column}. For a brace as text, write it twice."
                )
        self.columns: list[str] = list(dict.fromkeys(piece[1] for piece in pieces if piece[1]))
        if not self.columns:
            raise ConfigError(
                "--prompt names no column, so every row would be asked the same. Put one in single "
                'braces, as in "Classify: {text}".'
            )

    def fill(self, cells: Mapping[str, str]) -> str:
        return _PIECE.sub(
            lambda piece: cells[piece[1]] if piece[1] else piece[0][0], self._template
        )
