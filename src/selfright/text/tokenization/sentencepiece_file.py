"""Reads a SentencePiece model. It is a protocol buffer, of which a dozen fields matter."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # by wire type


class Piece(NamedTuple):
    text: str
    score: float
    kind: int


@dataclass(frozen=True)
class PieceModel:
    pieces: list[Piece]
    is_unigram: bool
    byte_fallback: bool
    tokens: dict[str, str]  # bos_token and its kin
    character_map: bytes
    adds_space: bool
    trims_spaces: bool
    escapes_spaces: bool


def parse_piece_model(data: bytes) -> PieceModel:
    """Numbers and defaults are those of sentencepiece_model.proto."""
    pieces, sections = [], {}
    for number, value in _fields(data):
        if number == 1:
            piece = dict(_fields(value))
            score = struct.unpack("<f", piece[2])[0] if 2 in piece else 0.0
            pieces.append(Piece(piece[1].decode(), score, piece.get(3, NORMAL)))
        elif number in (2, 3):
            sections[number] = dict(_fields(value))
    if not pieces or len(sections) < 2:
        raise ValueError("it is cut short")
    trainer, normalizer = sections[2], sections[3]
    if trainer.get(3, _UNIGRAM) not in (_UNIGRAM, _BPE):
        raise ValueError("its model is neither unigram nor BPE")
    roles = (("unk", 40, 45, b"<unk>"), ("bos", 41, 46, b"<s>"), ("eos", 42, 47, b"</s>"))
    return PieceModel(
        pieces,
        is_unigram=trainer.get(3, _UNIGRAM) == _UNIGRAM,
        byte_fallback=bool(trainer.get(35)),
        tokens={
            f"{role}_token": trainer.get(text_field, usual).decode()
            for role, id_field, text_field, usual in roles
            if trainer.get(id_field, 0) < len(pieces)  # -1, for none, reads as 2**64 - 1
        },
        character_map=normalizer.get(2, b""),
        adds_space=bool(normalizer.get(3, True)),
        trims_spaces=bool(normalizer.get(4, True)),
        escapes_spaces=bool(normalizer.get(5, True)),
    )


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        wire = key & 7
        if wire in _FIXED_SIZES:
            size = _FIXED_SIZES[wire]
        elif wire in (_VARINT, _DELIMITED):
            size, at = _varint(data, at)
        else:
            raise ValueError("it is not a SentencePiece model")
        if wire == _VARINT:
            yield key >> 3, size
            continue
        if at + size > len(data):
            raise ValueError("it is cut short")
        yield key >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("it is cut short")
