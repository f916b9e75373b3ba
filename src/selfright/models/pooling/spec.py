"""Whether a checkpoint pools instead of generating, and how. No tensor is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfright.models.pooling.sentence_inputs import InputFormat
from selfright.models.pooling.sentence_transformers import (
    ACTIVATIONS,
    HeadModule,
    Method,
    SentenceFiles,
    activation_named,
    read_older_cross_encoder,
    read_sentence_files,
)
from selfright.models.pooling.token_reranker import read_token_reranker
from selfright.models.settings import Settings, split_architecture, text_settings
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError

_METHODS: dict[str | None, Method] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}


@dataclass(frozen=True)
class PoolingSpec:
    encoder: bool  # every token sees every other, so nothing is cached
    inputs: InputFormat
    methods: tuple[Method, ...]  # their results are joined
    pools_prompt: bool
    padding: int | None  # a token that is not pooled at a text's end
    hidden: int  # the width of what is pooled
    head: tuple[HeadModule, ...]
    score_tokens: tuple[int, ...]  # in place of a head: the first's logit, less the second's
    width: int  # of a result
    ending: str  # "Normalize", or an activation
    use_ending: bool  # unless a request says otherwise
    labels: tuple[str, ...]  # a classifier's
    labels_tokens: bool  # and not the text as a whole
    dimensions: Sequence[int]  # the sizes that an embedding may be cut to, before its ending
    default_dimensions: int | None
    kept_dimensions: int | None  # after the ending, if it was not cut before
    similarity: str
    ignored_keys: tuple[str, ...]  # of config_sentence_transformers.json

    @property
    def tasks(self) -> tuple[str, ...]:
        if self.labels_tokens:
            return ("token_classify",)
        if self.labels:
            return ("classify", "score") if len(self.labels) == 1 else ("classify",)
        return ("embed",) if self.head and len(self.methods) > 1 else ("embed", "token_embed")


def pooling_spec(
    path: Path, model_config: Mapping[str, Any], config: EngineConfig, encoder: bool
) -> PoolingSpec | None:
    """None if the model is to generate."""
    settings = Settings(model_config)
    name = next(iter(settings.items("architectures", str, [])), "this model")
    _, suffix = split_architecture(name)
    classifier = suffix in ("ForSequenceClassification", "ForTokenClassification")
    must_pool = encoder or classifier or suffix == "Model"
    if config.runner == "generate":
        if encoder or classifier:
            raise ConfigError(f"{name} cannot generate text. Leave out --runner generate.")
        return None
    asked = config.runner == "pooling" or config.convert != "auto"
    files = read_sentence_files(path, pooling_expected=asked or must_pool)
    if not (asked or must_pool or files.methods):
        return None
    if classifier and files == SentenceFiles() and "sentence_transformers" in model_config:
        files = read_older_cross_encoder(path)
    if classifier and settings.has("classifier_from_token"):
        files = read_token_reranker(path, settings, config.chat_template is not None)
    if config.convert == "classify" and not (classifier or files.gives_scores):
        raise ConfigError(f"--convert classify needs a classification head, and {name} has none.")
    if config.convert == "embed" and files.gives_scores:
        files = SentenceFiles(files.inputs, files.methods)

    text = text_settings(model_config, {})
    chosen = _METHODS.get(config.pooler.pooling_type)
    usual: Method = "cls" if encoder else "lasttoken"
    if classifier and text.has("classifier_pooling"):
        usual = _METHODS[text.choice("classifier_pooling", {"cls": 0, "mean": 0}, "").upper()]
    methods = (chosen,) if chosen else files.methods or (usual,)
    key = next(filter(text.has, ("word_embed_proj_dim", "n_embd", "dim")), "hidden_size")
    hidden = text.size(key) * len(methods)
    width = next((module.outputs for module in files.head[::-1] if module.outputs), hidden)
    own_head = classifier and config.convert != "embed" and not files.gives_scores
    own_head = own_head and (config.convert == "classify" or not files.methods)
    labels = _labels(settings) if own_head else ()
    if files.gives_scores:
        labels = tuple(f"LABEL_{index}" for index in range(1 if files.score_tokens else width))
    ending, use_ending = _ending(settings, files, labels)
    if config.pooler.use_activation is not None:
        use_ending = config.pooler.use_activation
    dimensions = () if labels else _dimensions(settings, width, bool(files.kept_dimensions))
    labels_tokens = own_head and suffix == "ForTokenClassification"
    padding = (
        text.values.get("pad_token_id") if own_head and not (encoder or labels_tokens) else None
    )
    if config.pooler.dimensions and config.pooler.dimensions not in dimensions:
        raise ConfigError(
            f"--pooler-config asks for {config.pooler.dimensions} dimensions, but this model does "
            f"not list that size. If it was trained to be cut, and to no more than {width}, add "
            """--hf-overrides '{"is_matryoshka": true}'."""
        )
    return PoolingSpec(
        encoder=encoder,
        inputs=files.inputs,
        methods=methods,
        pools_prompt=files.pools_prompt,
        padding=padding if isinstance(padding, int) else None,
        hidden=hidden,
        head=() if own_head else files.head,
        score_tokens=files.score_tokens,
        width=len(labels) or width,
        ending=ending,
        use_ending=use_ending,
        labels=labels,
        labels_tokens=labels_tokens,
        dimensions=dimensions,
        default_dimensions=config.pooler.dimensions,
        kept_dimensions=None if labels else files.kept_dimensions,
        similarity=files.similarity,
        ignored_keys=files.ignored_keys,
    )


def _labels(settings: Settings) -> tuple[str, ...]:
    names = settings.section("id2label").values
    count = len(names) or settings.count("num_labels", 2)
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _ending(settings: Settings, files: SentenceFiles, labels: Sequence[str]) -> tuple[str, bool]:
    if not labels:
        return "Normalize", files.normalize or not files.methods
    # A cross-encoder names its activation in one of three places, by the age of its files.
    named = (
        files.score_activation
        or settings.section("sentence_transformers").values.get("activation_fn")
        or settings.values.get("sbert_ce_default_activation_function")
    )
    kind = activation_named(str(named)) if named else None
    if named and kind is None:
        raise CheckpointError(
            f"The model's scores end in {named}, and Selfright has torch's "
            f"{', '.join(ACTIVATIONS)}. Name torch.nn.Identity there, and apply it to the results."
        )
    if kind not in (None, "Identity"):
        return str(kind), True
    problem = settings.values.get("problem_type")
    independent = problem == "multi_label_classification" or len(labels) == 1
    return "Sigmoid" if independent else "Softmax", kind is None and problem != "regression"


def _dimensions(settings: Settings, width: int, is_cut: bool) -> Sequence[int]:
    listed = settings.items("matryoshka_dimensions", int, [])
    if not all(0 < size <= width for size in listed):
        raise settings.error("matryoshka_dimensions", f"each must be from 1 to {width}")
    return tuple(listed) or (range(1, width + 1) if settings.flag("is_matryoshka", is_cut) else ())
