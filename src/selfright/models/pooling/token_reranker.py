"""vLLM's way to make a reranker of a language model: `classifier_from_token` in its config."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

from selfright.models.pooling.sentence_inputs import InputFormat, TemplateUse
from selfright.models.pooling.sentence_transformers import SentenceFiles
from selfright.models.settings import Settings
from selfright.weights.files.layout import read_json

_KEY = "classifier_from_token"


def read_token_reranker(folder: Path, settings: Settings, templated: bool) -> SentenceFiles:
    """The score is how much likelier the second token is than the first, after the pair."""
    settings.only("method", "from_2_way_softmax")
    names = tuple(settings.items(_KEY, str))
    tokens = _token_ids(folder / "tokenizer.json", names) if len(names) == 2 else ()
    if len(tokens) != 2:
        raise settings.error(
            _KEY, 'it must name two tokens of tokenizer.json, as ["no", "yes"] does'
        )
    template = TemplateUse("flat", None, False, False, True, {}) if templated else None
    return SentenceFiles(
        InputFormat(template=template), ("lasttoken",), gives_scores=True, score_tokens=tokens[::-1]
    )


@lru_cache(maxsize=1)  # the file is large, and a start asks several times
def _token_ids(file: Path, names: tuple[str, ...]) -> tuple[int, ...]:
    vocabulary = Settings(read_json(file), file=file.name).section("model").section("vocab")
    return tuple(vocabulary.token_id(name) for name in names if vocabulary.has(name))
