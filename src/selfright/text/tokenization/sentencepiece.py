"""Builds a tokenizer from a SentencePiece model, as each of transformers' classes does."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from selfright.text.tokenization.classes import GENERIC, SPACE, usual_tokens
from selfright.text.tokenization.sentencepiece_file import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    PieceModel,
    parse_piece_model,
)

CLASSES = ("Llama", "Gemma", "XLMRoberta", GENERIC)
_LONGEST_PIECE = 512  # characters; it bounds the work of finding a piece's merges

Settings = dict[str, Any]  # as in tokenizer_config.json


def from_sentencepiece(data: bytes, kind: str | None, settings: Settings) -> tokenizers.Tokenizer:
    """Adds the model's own special tokens to `settings`."""
    model = parse_piece_model(data)
    if kind in (None, GENERIC):
        backend, whole = _as_trained(model, settings), {CONTROL}
        settings |= model.tokens | settings
    else:
        is_xlm = kind == "XLMRoberta"
        backend = _xlm_roberta(model) if is_xlm else _llama_or_gemma(model, kind == "Gemma")
        whole = {CONTROL} if is_xlm else {CONTROL, USER_DEFINED}
        settings |= usual_tokens(kind) | settings
    # A list in the settings takes the place of the model's own.
    lists = (settings.get(f"{key}_special_tokens") for key in ("extra", "additional"))
    if not any(isinstance(tokens, list) for tokens in lists):
        backend.add_tokens(
            [
                AddedToken(piece.text, special=piece.kind == CONTROL, normalized=False)
                for piece in model.pieces
                if piece.kind in whole and backend.token_to_id(piece.text) is not None
            ]
        )
    return backend


def halves(pieces: Iterable[str], known: Collection[str]) -> list[tuple[str, str]]:
    """Every pair of known pieces that makes one of these, in their order: BPE's merges."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        if len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]


def _llama_or_gemma(model: PieceModel, is_gemma: bool) -> tokenizers.Tokenizer:
    """These go by the pieces' order, and read none of the model's settings."""
    ids = {piece.text: index for index, piece in enumerate(model.pieces)}
    unknown = model.tokens.get("unk_token") if is_gemma else None
    pieces = models.BPE(ids, halves(ids, ids), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(pieces)
    if is_gemma:  # Llama's spaces follow its settings: see `apply_settings`
        backend.normalizer = normalizers.Replace(" ", SPACE)
        backend.decoder = _decoder(strip=False)
    return backend


def _xlm_roberta(model: PieceModel) -> tokenizers.Tokenizer:
    """fairseq put four tokens of its own where the model has three."""
    scored = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    scored += [*(piece[:2] for piece in model.pieces[3:]), ("<mask>", 0.0)]
    backend = tokenizers.Tokenizer(models.Unigram(scored, 3, False))
    if model.character_map:
        backend.normalizer = normalizers.Precompiled(model.character_map)
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(words)
    backend.decoder = decoders.Metaspace(SPACE)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return backend


def _as_trained(model: PieceModel, settings: Settings) -> tokenizers.Tokenizer:
    """With the model's own settings, so it encodes as the sentencepiece library does."""
    listed = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    texts = [piece.text for piece in model.pieces]
    if not model.is_unigram:  # a fine-tune may give a spare piece a new name
        kept = {text for index, text in enumerate(texts) if index not in listed}
        for index, token in listed.items():
            if index < len(texts) and token["content"] not in kept:
                texts[index] = token["content"]
    pieces = [piece._replace(text=text) for piece, text in zip(model.pieces, texts, strict=True)]
    unmerged = [piece.text for piece in pieces if piece.kind == USER_DEFINED]
    unknown = [piece.kind for piece in pieces].index(UNKNOWN)
    if model.is_unigram:
        built = models.Unigram([piece[:2] for piece in pieces], unknown, model.byte_fallback)
    else:
        best_first = sorted(pieces, key=lambda piece: -piece.score)
        normal = dict.fromkeys(piece.text for piece in best_first if piece.kind == NORMAL)
        built = models.BPE(
            {text: index for index, text in enumerate(texts)},
            halves(normal, normal),
            unk_token=texts[unknown],
            fuse_unk=True,
            byte_fallback=model.byte_fallback,
            ignore_merges=bool(unmerged),
        )
    backend = tokenizers.Tokenizer(built)

    legacy, cuts = settings.get("legacy", True), []
    backend.normalizer = _normalizer(model, bool(legacy))
    if model.adds_space:
        cuts.append(pre_tokenizers.Metaspace(SPACE, "always" if legacy else "first", split=False))
        for token in listed.values():
            token["normalized"] = False
    if unmerged:
        longest_first = "|".join(map(re.escape, sorted(unmerged, key=len, reverse=True)))
        cuts.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    backend.decoder = _decoder(strip=model.adds_space)
    return backend


def _normalizer(model: PieceModel, legacy: bool) -> Any:
    steps = [normalizers.Precompiled(model.character_map)] if model.character_map else []
    if model.trims_spaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z"), ""))
        steps.append(normalizers.Replace(Regex("  +"), " "))
    if model.escapes_spaces:
        steps.append(normalizers.Replace(" ", SPACE))
    if model.adds_space and legacy:  # Metaspace adds none before a text's own
        steps.append(normalizers.Replace(Regex(rf"\A{SPACE}"), SPACE * 2))
    return normalizers.Sequence(steps)


def _decoder(strip: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strip)
