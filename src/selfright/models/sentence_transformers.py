"""Reads the files in which sentence-transformers says what follows a model's last layer."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import msgspec

from selfright.errors import CheckpointError
from selfright.models.settings import Settings
from selfright.weights.layout import read_json

Method = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
DenseActivation = Literal["Identity", "Tanh", "ReLU", "Sigmoid"]

_OLDER_FLAGS: dict[str, Method] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
_NO_LENGTH = 2**24  # tokenizers with no limit state a huge one


@dataclass(frozen=True)
class DenseModule:
    folder: Path
    outputs: int
    bias: bool
    activation: DenseActivation


@dataclass(frozen=True)
class SentenceFiles:
    method: Method | None = None
    dense: tuple[DenseModule, ...] = ()
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    score_activation: str | None = None


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def read_sentence_files(folder: Path, pooling_expected: bool) -> SentenceFiles:
    """Unless pooling is expected, files that describe no pooling are left alone."""
    modules = _modules(folder / "modules.json")
    kinds = [module.kind for module in modules]
    if not modules or not (pooling_expected or "Pooling" in kinds):
        return SentenceFiles()
    dense = [module for module in modules if module.kind == "Dense"]
    runnable = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"]
    if kinds != runnable[: len(kinds)] or modules[0].path:
        raise CheckpointError(
            f"{folder / 'modules.json'} lists {', '.join(kinds)}. Selfright runs a Transformer in "
            "the model's own folder, then Pooling, any Dense modules and Normalize, in that order."
        )
    text = _optional(folder / "sentence_bert_config.json")
    length = text.optional_size("max_seq_length")
    if length is None:  # newer releases keep it with the tokenizer
        stated = _optional(folder / "tokenizer_config.json").values.get("model_max_length")
        length = stated if isinstance(stated, int) and 0 < stated < _NO_LENGTH else None
    extras = _optional(folder / "config_sentence_transformers.json")
    return SentenceFiles(
        method=_method(_module_settings(folder, modules[1])) if len(modules) > 1 else None,
        dense=tuple(_dense(folder, module) for module in dense),
        normalize="Normalize" in kinds,
        max_length=length,
        lower_case=text.flag("do_lower_case", False),
        score_activation=extras.values.get("activation_fn"),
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
    return Settings(read_json(folder / file), file=str(file))


def _method(settings: Settings) -> Method:
    named = settings.values.get("pooling_mode")
    if named is None:
        named = [method for flag, method in _OLDER_FLAGS.items() if settings.flag(flag, False)]
    methods = (named or ["mean"]) if isinstance(named, list) else [named]
    if len(methods) > 1 or methods[0] not in get_args(Method):
        known = ", ".join(get_args(Method))
        raise settings.error("pooling_mode", f"it asks for {methods}, not one of {known}")
    method: Method = methods[0]
    return method


def _dense(folder: Path, module: _Module) -> DenseModule:
    settings = _module_settings(folder, module)
    settings.only("use_residual", False)
    settings.only("module_input_name", "sentence_embedding")
    activation = str(settings.values.get("activation_function", "Tanh")).rpartition(".")[2]
    known: tuple[DenseActivation, ...] = get_args(DenseActivation)
    for kind in known:
        if kind == activation:
            outputs, bias = settings.size("out_features"), settings.flag("bias", True)
            return DenseModule(folder / module.path, outputs, bias, kind)
    raise settings.error("activation_function", f"the known kinds are {', '.join(known)}")
