"""The bytes that each token adds to a text. Detokenizing, logprobs and grammars all agree on it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible byte as itself, and the rest from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_OF = _byte_alphabet()


class Spelling(dict[int, bytes]):
    """Maps ids to bytes, and fills itself as it is asked. Raises KeyError on an unknown id."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._byte_level = self._join(["a", "Ġa"]) == "a a"
        self._byte_fallback = self._join(["<0x41>"]) == "A"

    def __missing__(self, token_id: int) -> bytes:
        piece = self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if piece is None:
            raise KeyError(f"the token id {token_id} is not in the tokenizer's vocabulary")
        spelled = self[token_id] = self._spell(piece)
        return spelled

    def _spell(self, piece: str) -> bytes:
        if self._byte_level:
            try:
                return bytes([BYTE_OF[character] for character in piece])
            except KeyError:  # an added token, written as plain text
                return piece.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token apart (they drop its space), so put one before it.
        return self._join(["a", piece])[1:].encode()

    def _join(self, pieces: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(pieces))
