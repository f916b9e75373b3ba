"""Reads the files in which sentence-transformers says what follows a model's last layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import msgspec

from selfright.models.pooling.sentence_inputs import InputFormat, read_inputs, transformer_task
from selfright.models.settings import Settings
from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import TRANSFORMER_CONFIGS, read_json

Method = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "LeakyReLU", "GELU", "SiLU", "Sigmoid", "Softmax")
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")

_OLDER_FLAGS: dict[str, Method] = {  # in the order in which their results are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLED = "sentence_embedding"
_FEATURES = ("module_input_name", "module_output_name")
# The keys of each module's config.json. Any other is refused.
MODULE_KEYS = {
    "Pooling": (
        *("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"),
        *_OLDER_FLAGS,
    ),
    "LogitScore": ("true_token_id", "false_token_id", "module_input_name"),
    "Dense": (
        *("in_features", "out_features", "bias", "activation_function", "use_residual"),
        *_FEATURES,
    ),
    "LayerNorm": ("dimension",),
    "Normalize": _FEATURES,
    "Dropout": ("dropout",),
}
# Of config_sentence_transformers.json. sentence-transformers ignores any other.
MODEL_KEYS = (
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name"),
    *("activation_fn", "keep_in_fp32_modules", "__version__", "requirements"),
)
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")


@dataclass(frozen=True)
class HeadModule:
    """One step between pooling and the result."""

    kind: str  # Dense, LayerNorm or Normalize
    folder: Path
    outputs: int | None = None  # this and the rest are a Dense module's
    bias: bool = True
    activation: str = "Identity"
    residual: bool = False


@dataclass(frozen=True)
class SentenceFiles:
    inputs: InputFormat = field(default_factory=InputFormat)
    methods: tuple[Method, ...] = ()  # their results are joined
    pools_prompt: bool = True
    head: tuple[HeadModule, ...] = ()  # but for a last Normalize
    normalize: bool = False
    kept_dimensions: int | None = None
    similarity: str = "cosine"
    gives_scores: bool = False  # the head does, or `score_tokens`
    score_tokens: tuple[int, ...] = ()  # the score is the first's logit, less the second's
    score_activation: str | None = None
    ignored_keys: tuple[str, ...] = ()


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Another package's class is that package's code, whatever its name."""
        own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if own else self.type


def read_sentence_files(folder: Path, pooling_expected: bool) -> SentenceFiles:
    """Unless pooling is expected, files that describe no pooling are left alone."""
    modules = _modules(folder / "modules.json")
    kinds = [module.kind for module in modules]
    if not modules or not (pooling_expected or {"Pooling", "LogitScore"} & set(kinds)):
        return SentenceFiles()
    model = _optional(folder / "config_sentence_transformers.json")
    model.only("model_type", "SentenceTransformer", "CrossEncoder")
    files = (_optional(folder / name) for name in TRANSFORMER_CONFIGS)
    transformer = next((file for file in files if file.values), Settings({}))
    _check_order(folder, modules, transformer_task(transformer))

    settings = [_module_settings(folder, module) for module in modules[1:]]
    pooling = settings[0] if "Pooling" in kinds else None
    after = [
        pair for pair in zip(modules[2:], settings[1:], strict=True) if pair[0].kind != "Dropout"
    ]
    head = [_head_module(folder, *pair, last=pair is after[-1]) for pair in after]
    normalize = bool(head) and head[-1].kind == "Normalize"
    tokens = _score_tokens(settings[0]) if "LogitScore" in kinds else ()
    similarity = model.text("similarity_fn_name", "")
    return SentenceFiles(
        inputs=read_inputs(transformer, model, _optional(folder / "tokenizer_config.json")),
        methods=_methods(pooling) if pooling else ("lasttoken",) if tokens else (),
        pools_prompt=pooling is None or pooling.flag("include_prompt", True),
        head=tuple(head[:-1] if normalize else head),
        normalize=normalize,
        kept_dimensions=model.optional_size("truncate_dim"),
        similarity=similarity if similarity in _SIMILARITIES else "cosine",
        gives_scores=bool(tokens or (after and after[-1][1].values.get(_FEATURES[1]) == "scores")),
        score_tokens=tokens,
        score_activation=model.text("activation_fn", "") or None,
        ignored_keys=tuple(
            key for key, value in model.values.items() if value and key not in MODEL_KEYS
        ),
    )


def read_older_cross_encoder(folder: Path) -> SentenceFiles:
    """One from before they had a modules.json, which keeps its length with its tokenizer."""
    tokenizer = _optional(folder / "tokenizer_config.json")
    return SentenceFiles(read_inputs(Settings({}), Settings({}), tokenizer))


def activation_named(path: str) -> str | None:
    """From a class's full name, if it is one of torch's that Selfright has."""
    name = path.rpartition(".")[2]
    return name if path.startswith("torch.") and name in ACTIVATIONS else None


def _check_order(folder: Path, modules: list[_Module], task: str) -> None:
    first, *rest = kinds = [module.kind for module in modules]
    if task == "feature-extraction":
        fits = not rest or (rest[0] == "Pooling" and set(rest[1:]) <= set(_AFTER_POOLING))
    else:
        fits = rest == ([] if task == "sequence-classification" else ["LogitScore"])
    if first != "Transformer" or modules[0].path or not fits:
        raise CheckpointError(
            f"{folder / 'modules.json'} lists {', '.join(kinds)}, for {task}. Selfright runs a "
            "Transformer in the model's own folder, then either LogitScore, or Pooling and any of "
            f"{', '.join(_AFTER_POOLING)}. Run this model with sentence-transformers."
        )


def _modules(file: Path) -> list[_Module]:
    if not file.is_file():
        return []
    try:
        modules = msgspec.json.decode(file.read_text("utf-8-sig"), type=list[_Module])
    except (ValueError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{file} is damaged: {error}.") from None
    for module in modules:
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise CheckpointError(f"{file} points outside its folder, at {module.path!r}.")
    return modules


def _optional(file: Path) -> Settings:
    return Settings(read_json(file) if file.is_file() else {}, file=file.name)


def _module_settings(folder: Path, module: _Module) -> Settings:
    file = Path(module.path) / "config.json"
    if module.kind in ("Normalize", "Dropout") and not (module.path and (folder / file).is_file()):
        return Settings({})
    settings = Settings(read_json(folder / file), file=str(file))
    if module.kind not in ("Dense", "Normalize"):  # these two skip a key that they do not know
        settings.only_keys(*MODULE_KEYS[module.kind])
    return settings


def _methods(settings: Settings) -> tuple[Method, ...]:
    named = settings.values.get("pooling_mode")
    if named is None:
        named = [method for flag, method in _OLDER_FLAGS.items() if settings.flag(flag, False)]
    methods = (named or ["mean"]) if isinstance(named, list) else [named]
    known = get_args(Method)
    if len(methods) > len(known) or any(method not in known for method in methods):
        raise settings.error("pooling_mode", f"the known kinds are {', '.join(known)}")
    return tuple(methods)


def _score_tokens(settings: Settings) -> tuple[int, ...]:
    settings.only("module_input_name", "causal_logits")
    keys = ["true_token_id", *filter(settings.has, ["false_token_id"])]
    return tuple(settings.token_id(key) for key in keys)


def _head_module(folder: Path, module: _Module, settings: Settings, last: bool) -> HeadModule:
    settings.only("module_input_name", _POOLED)
    settings.only("module_output_name", _POOLED, *["scores"] * (last and module.kind == "Dense"))
    if module.kind != "Dense":
        return HeadModule(module.kind, folder / module.path)
    activation = activation_named(settings.text("activation_function", "torch.nn.Tanh"))
    if activation is None:
        known = ", ".join(ACTIVATIONS)
        raise settings.error("activation_function", f"the known kinds are torch's {known}")
    return HeadModule(
        module.kind,
        folder / module.path,
        settings.size("out_features"),
        settings.flag("bias", True),
        activation,
        settings.flag("use_residual", False),
    )
