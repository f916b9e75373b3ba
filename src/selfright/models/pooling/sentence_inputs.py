"""What sentence-transformers' files say of a model's inputs: prompts, template and lengths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from selfright.models.settings import Settings

# Of sentence_bert_config.json. Any other key is refused, as sentence-transformers refuses it.
TRANSFORMER_KEYS = (
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
    *("max_seq_length", "query_length", "document_length", "do_lower_case", "query_expansion"),
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "tokenizer_name_or_path", "unpad_inputs", "backend"),
)
# By task: what the model gives, and what the next module calls it.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
# Each text is run alone, so none is padded.
_BATCHING = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep")
_LOADING = (
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "device_map"),
    *("use_cache", "use_fast", "add_pooling_layer", "low_cpu_mem_usage", "use_safetensors"),
    *("subfolder", "token", "cache_dir", "revision", "local_files_only", *_BATCHING),
    *("attention_dropout", "attention_probs_dropout_prob", "hidden_dropout_prob"),
)
_SPARED = {"only_second": 0, "only_first": 1}
_NO_LENGTH = 2**24  # tokenizers with no limit state a huge one


@dataclass(frozen=True, eq=False)
class TemplateUse:
    """Inputs become messages, for the chat template."""

    format: str  # "flat": contents are strings. "structured": lists of parts. "auto": either
    source: str | None  # in place of the tokenizer's template
    add_generation_prompt: bool
    continue_final_message: bool
    keeps_ending: bool  # a text that is cut still ends as the template ends it
    variables: Mapping[str, Any]


@dataclass(frozen=True)
class InputFormat:
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    # The most tokens, for a "query", a "document" and None, if that is stated.
    lengths: Mapping[str | None, int] = field(default_factory=dict)
    lower_case: bool = False
    add_special_tokens: bool = True
    spared: int | None = None  # which of a pair's texts is not cut
    template: TemplateUse | None = None


def transformer_task(transformer: Settings) -> str:
    task = transformer.choice("transformer_task", _OUTPUTS, "feature-extraction")
    modalities = transformer.section("modality_config")
    if modalities.values:
        transformer.only("module_output_name", _OUTPUTS[task][1])
        used = modalities.section("message" if modalities.has("message") else "text")
        used.only("method", "forward")
        used.only("method_output_name", _OUTPUTS[task][0], [_OUTPUTS[task][0]])
    return task


def read_inputs(transformer: Settings, model: Settings, tokenizer: Settings) -> InputFormat:
    """From sentence_bert_config.json, config_sentence_transformers.json and the tokenizer's."""
    transformer.only_keys(*TRANSFORMER_KEYS)
    transformer.only("query_expansion")
    transformer.only("tokenizer_name_or_path")
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        transformer.section(key).only_keys(*_LOADING)
    loading = transformer.section(
        "tokenizer_args" if transformer.has("tokenizer_args") else "processor_kwargs"
    )
    loading.only_keys("model_max_length", *_LOADING)

    processing = transformer.section("processing_kwargs")
    calls = [processing.section(name) for name in ("common", "text")]
    for call in calls:
        call.only_keys("max_length", "truncation", "add_special_tokens", *_BATCHING)
    template = None
    if (modalities := transformer.section("modality_config")).has("message"):
        calls.insert(0, processing.section("chat_template"))
        template = _template_use(modalities.section("message"), calls[0])
    for call in calls:
        call.only("truncation", True, False, "longest_first", "do_not_truncate", *_SPARED)
    cut = next((call.values["truncation"] for call in calls if call.has("truncation")), None)

    prompts = _prompts(model)
    default = model.has("default_prompt_name") and model.choice("default_prompt_name", prompts, "")
    fixed = next((call.size("max_length") for call in calls if call.has("max_length")), None)
    return InputFormat(
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        lengths={None: fixed} if fixed else _lengths(transformer, loading, tokenizer),
        lower_case=transformer.flag("do_lower_case", False),
        add_special_tokens=all(call.flag("add_special_tokens", True) for call in calls),
        spared=_SPARED.get(str(cut)),
        template=template,
    )


def _prompts(model: Settings) -> dict[str, str]:
    stated = model.section("prompts")
    names = dict.fromkeys(["query", "document", *stated.values])
    return {name: stated.text(name, "") for name in names}


def _lengths(
    transformer: Settings, loading: Settings, tokenizer: Settings
) -> dict[str | None, int]:
    saved = tokenizer.values.get("model_max_length")  # newer releases keep it only there
    lengths = {
        None: loading.optional_size("model_max_length")
        or transformer.optional_size("max_seq_length")
        or (saved if isinstance(saved, int) and 0 < saved < _NO_LENGTH else None),
        "query": transformer.optional_size("query_length"),
        "document": transformer.optional_size("document_length"),
    }
    return {role: length for role, length in lengths.items() if length}


def _template_use(message: Settings, call: Settings) -> TemplateUse:
    for key in ("tools", "tokenizer_kwargs"):
        call.only(key)
    return TemplateUse(
        format=message.choice("format", dict.fromkeys(("flat", "structured", "auto")), "auto"),
        source=call.text("chat_template", "") or None,
        add_generation_prompt=call.flag("add_generation_prompt", False),
        continue_final_message=call.flag("continue_final_message", False),
        keeps_ending=call.flag("restore_suffix", True),
        variables={key: value for key, value in call.values.items() if key not in _NOT_VARIABLES},
    )


_NOT_VARIABLES = (
    *("chat_template", "add_generation_prompt", "continue_final_message", "restore_suffix"),
    *("max_length", "truncation", *_BATCHING),
)
