"""What each of transformers' tokenizer classes makes of tokenizer_config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

GENERIC = "TokenizersBackend"
# Classes that tokenize as another does.
_ALIASES: dict[str | None, str] = {
    **dict.fromkeys(("DistilBert", "Electra", "MobileBert", "MPNet", "ConvBert"), "Bert"),
    **dict.fromkeys(("SqueezeBert", "LayoutLM", "Lxmert"), "Bert"),
    **dict.fromkeys(("Bart", "Longformer", "LED"), "Roberta"),
    "CodeGen": "GPT2",
    "PreTrained": GENERIC,
}
# For these model types, transformers goes by the type and not by the class that the files name.
_FIXED_CLASSES = {
    **dict.fromkeys(("granite", "granitemoehybrid", "mistral", "mixtral", "phi3"), GENERIC),
    **dict.fromkeys(
        ("ministral", "ministral3", "mistral3", "minimax_m2", "mimo_v2_flash"), GENERIC
    ),
    **dict.fromkeys(("glm", "glm4", "glm4_moe", "glm4_moe_lite", "olmo2", "olmo3"), GENERIC),
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
}
_USUAL_CLASSES = {
    "bart": "Roberta",
    "t5": "T5",
    **dict.fromkeys(("gpt2", "opt"), "GPT2"),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    "qwen3_5_text": "Qwen3_5",
    **dict.fromkeys(("gemma3", "gemma3_text"), "Gemma"),
    **dict.fromkeys(("bert", "distilbert", "nomic_bert"), "Bert"),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "Qwen2"),
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
_MISTRALS = ("mistral", "mistral3", "ministral")
_END_OF_TEXT = "<|endoftext|>"
_USUAL_TOKENS: dict[tuple[str | None, ...], dict[str, str]] = {
    (None, "GPT2"): dict.fromkeys(("bos", "eos", "unk"), _END_OF_TEXT),
    ("Qwen2", "Qwen3_5"): dict.fromkeys(("eos", "unk", "pad"), _END_OF_TEXT),
    ("Bert",): {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    ("T5",): {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    ("Llama",): {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    ("Gemma",): {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    ("Roberta", "XLMRoberta"): {
        **dict.fromkeys(("bos", "cls"), "<s>"),
        **dict.fromkeys(("eos", "sep"), "</s>"),
        **{role: f"<{role}>" for role in ("unk", "pad", "mask")},
    },
}
SPACE = "\u2581"  # SentencePiece's


def tokenizer_class(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> str | None:
    """Its name, less "Tokenizer" and "Fast"."""
    model_type = str(model_config.get("model_type"))
    named = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    stem = named and str(named).removesuffix("Fast").removesuffix("Tokenizer")
    kind = _FIXED_CLASSES.get(model_type) or stem or _USUAL_CLASSES.get(model_type)
    return _ALIASES.get(kind, kind)


def usual_tokens(kind: str | None) -> dict[str, str]:
    """A class's special tokens where the files name no others, as GPT-2's and BERT's do not."""
    roles = next((roles for kinds, roles in _USUAL_TOKENS.items() if kind in kinds), {})
    return {f"{role}_token": token for role, token in roles.items()}


def gives_token_types(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> bool:
    """If not, a model sees both texts of a pair as of the first type."""
    if isinstance(inputs := settings.get("model_input_names"), list):
        return "token_type_ids" in inputs
    return tokenizer_class(settings, model_config) != GENERIC


def apply_settings(
    backend: tokenizers.Tokenizer, kind: str | None, settings: Mapping[str, Any]
) -> None:
    """Where the two files disagree, the settings win. A class ignores those of other classes."""
    prefix = settings.get("add_prefix_space")
    if kind == "Bert" and isinstance(backend.model, models.WordPiece):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    elif kind in ("GPT2", "Roberta", "Qwen2", "Qwen3_5"):
        for step in _steps(backend, pre_tokenizers.ByteLevel):
            step.add_prefix_space = bool(prefix)
    elif kind == "XLMRoberta" and prefix is False:
        for step in _steps(backend, pre_tokenizers.Metaspace):
            step.prepend_scheme = "never"
        backend.decoder = decoders.Metaspace(SPACE, "never")
    elif kind == "T5" and isinstance(backend.model, models.Unigram):
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, "always")]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif kind == "Llama" and getattr(backend.model, "byte_fallback", False):
        _space_as_llama(backend, prefix is not False, bool(settings.get("legacy")))


def fix_mistral_pattern(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], model_config: Mapping[str, Any]
) -> None:
    """transformers 4 saved Mistral's larger vocabulary with the wrong rule for splitting words."""
    saved_by = str(model_config.get("transformers_version") or 4).partition(".")[0]
    is_affected = model_config.get("model_type") in _MISTRALS and saved_by == "4"
    if settings.get("fix_mistral_regex") and is_affected and backend.get_vocab_size() > 100_000:
        from selfright.weights.gguf.tokenizer import TEKKEN

        steps = backend.pre_tokenizer
        later = list(steps)[1:] if isinstance(steps, pre_tokenizers.Sequence) else [steps]
        words = pre_tokenizers.Split(tokenizers.Regex(TEKKEN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, *later])


def lower_case(backend: tokenizers.Tokenizer) -> None:
    """Special tokens keep their capitals."""
    steps = [step for step in (normalizers.Lowercase(), backend.normalizer) if step is not None]
    backend.normalizer = normalizers.Sequence(steps)


def _space_as_llama(backend: tokenizers.Tokenizer, prefix: bool, legacy: bool) -> None:
    """A space leads the text, and under `legacy` also whatever follows a special token."""
    scheme = "never" if not prefix else "always" if legacy else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix)


def _steps(backend: tokenizers.Tokenizer, kind: type) -> list[Any]:
    whole = backend.pre_tokenizer
    steps = list(whole) if isinstance(whole, pre_tokenizers.Sequence) else [whole]
    return [step for step in steps if isinstance(step, kind)]
