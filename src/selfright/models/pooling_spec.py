"""Whether a checkpoint pools instead of generating, and how. No tensor is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from selfright.config import EngineConfig
from selfright.errors import CheckpointError, ConfigError
from selfright.models.architectures import ENCODERS, architecture_names, split_architecture
from selfright.models.sentence_transformers import (
    DenseModule,
    Method,
    SentenceFiles,
    read_sentence_files,
)
from selfright.models.settings import Settings, text_settings

if TYPE_CHECKING:
    from selfright.weights.checkpoint import Checkpoint

Ending = Literal["normalize", "sigmoid", "softmax"]
_METHODS: dict[str | None, Method] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}


@dataclass(frozen=True)
class PoolingSpec:
    encoder: bool  # every token sees every other, so nothing is cached
    method: Method
    hidden: int  # the width of what is pooled
    width: int  # of a result
    ending: Ending
    use_ending: bool  # unless a request says otherwise
    labels: tuple[str, ...] = ()  # a classifier's
    dense: tuple[DenseModule, ...] = ()
    max_length: int | None = None  # the longest text that it was trained on, if that is stated
    lower_case: bool = False  # whether text must be lowered before it is tokenized
    dimensions: Sequence[int] = ()  # the sizes that an embedding may be cut to
    default_dimensions: int | None = None

    @property
    def tasks(self) -> tuple[str, ...]:
        if not self.labels:
            return ("embed", "token_embed")
        return ("classify", "score") if len(self.labels) == 1 else ("classify",)


def pooling_spec(checkpoint: Checkpoint, config: EngineConfig) -> PoolingSpec | None:
    """None if the model is to generate."""
    name = next(iter(architecture_names(checkpoint.config)), "")
    stem, suffix = split_architecture(name)
    encoder, classifier = stem in ENCODERS, suffix == "ForSequenceClassification"
    must_pool = encoder or classifier or suffix == "Model"
    if config.runner == "generate":
        if encoder or classifier:
            raise ConfigError(f"{name} cannot generate text. Leave out --runner generate.")
        return None
    asked = config.runner == "pooling" or config.convert != "auto"
    files = read_sentence_files(checkpoint.path, pooling_expected=asked or must_pool)
    if not (asked or must_pool or files.method):
        return None
    if config.convert == "classify" and not classifier:
        raise ConfigError(f"--convert classify needs a classification head, and {name} has none.")

    text = text_settings(checkpoint.config, {})
    key = next(filter(text.has, ("word_embed_proj_dim", "n_embd")), "hidden_size")
    hidden = text.size(key)
    method = _METHODS.get(config.pooler.pooling_type) or files.method
    method = method or ("cls" if encoder else "lasttoken")
    settings = Settings(checkpoint.config)
    labels = _labels(settings) if classifier and config.convert != "embed" else ()
    dense = () if labels else files.dense
    width = len(labels) or (dense[-1].outputs if dense else hidden)
    ending, use_ending = _ending(settings, files, labels)
    if config.pooler.use_activation is not None:
        use_ending = config.pooler.use_activation
    dimensions = () if labels else _dimensions(settings, width)
    if config.pooler.dimensions and config.pooler.dimensions not in dimensions:
        raise ConfigError(
            f"--pooler-config asks for {config.pooler.dimensions} dimensions, but this model does "
            f"not list that size. If it was trained to be cut, and to no more than {width}, add "
            """--hf-overrides '{"is_matryoshka": true}'."""
        )
    return PoolingSpec(
        encoder=encoder,
        method=method,
        hidden=hidden,
        width=width,
        ending=ending,
        use_ending=use_ending,
        labels=labels,
        dense=dense,
        max_length=files.max_length,
        lower_case=files.lower_case,
        dimensions=dimensions,
        default_dimensions=config.pooler.dimensions,
    )


def _labels(settings: Settings) -> tuple[str, ...]:
    names = settings.section("id2label").values
    count = len(names) or settings.count("num_labels", 2)
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _ending(settings: Settings, files: SentenceFiles, labels: Sequence[str]) -> tuple[Ending, bool]:
    if not labels:
        return "normalize", files.normalize or files.method is None
    # A cross-encoder names its activation in one of three places, by the age of its files.
    named = (
        files.score_activation
        or settings.section("sentence_transformers").values.get("activation_fn")
        or settings.values.get("sbert_ce_default_activation_function")
    )
    kind = str(named).rpartition(".")[2] if named else None
    if kind not in (None, "Identity", "Sigmoid", "Softmax"):
        raise CheckpointError(
            f"The model's scores end in {named}; Selfright has Identity, Sigmoid and Softmax."
        )
    independent = settings.values.get("problem_type") == "multi_label_classification"
    ending: Ending = (
        "sigmoid" if kind == "Sigmoid" or independent or len(labels) == 1 else "softmax"
    )
    regression = kind is None and settings.values.get("problem_type") == "regression"
    return ending, kind != "Identity" and not regression


def _dimensions(settings: Settings, width: int) -> Sequence[int]:
    listed = settings.items("matryoshka_dimensions", int, [])
    if not all(0 < size <= width for size in listed):
        raise settings.error("matryoshka_dimensions", f"each must be from 1 to {width}")
    return tuple(listed) or (range(1, width + 1) if settings.flag("is_matryoshka", False) else ())
