"""What a config needs and what fits on this host. It loads no weight, so `doctor` uses it too."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from selfright import host
from selfright.backends.interface import BackendOptions
from selfright.config import EngineConfig
from selfright.engine.memory import SHORTEST_CONTEXT, Fit, Needs, fit
from selfright.engine.recording import Recording, record
from selfright.engine.scheduler import StepLimits
from selfright.errors import CheckpointError, ConfigError
from selfright.host import Limit, format_bytes
from selfright.messages import Settled
from selfright.models.registry import context_limit, default_context
from selfright.progress import MAX_RUNNING, ProgressPage
from selfright.weights.checkpoint import Checkpoint

_LEAST_OUTPUTS = 64  # room for drafts and prompt logprobs, however few sequences may run
_VOCABULARY_PADDING = 1024


@dataclass
class Plan:
    config: EngineConfig
    checkpoint: Checkpoint
    recordings: list[Recording]  # the model's, then any draft model's
    context: int  # the one asked for, before it is fitted to memory
    memory: Limit
    cpus: Limit
    settled: Settled | None = None  # None if it does not fit, and then `refusal` says why
    refusal: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def isa(self) -> str:
        return self.target.backend.isa

    @property
    def target(self) -> Recording:
        return self.recordings[0]

    @property
    def draft(self) -> Recording | None:
        return self.recordings[1] if len(self.recordings) > 1 else None

    @property
    def needs(self) -> Needs:
        return _needs(self.config, self.recordings)


def step_limits(config: EngineConfig) -> StepLimits:
    rows = config.max_num_batched_tokens
    sequences = min(config.max_num_seqs, rows, MAX_RUNNING)
    return StepLimits(sequences, min(max(sequences, _LEAST_OUTPUTS), rows), rows)


def make_plan(
    config: EngineConfig, settled: Settled | None = None, progress: ProgressPage | None = None
) -> Plan:
    """`settled`, from an earlier worker, is taken as it is. Want of memory raises nothing."""
    checkpoint = Checkpoint(config.model, config.load_format, config.hf_overrides)
    memory, cpus = host.memory_limit(), _threads(config)
    if settled and settled.fingerprint != checkpoint.fingerprint:
        raise CheckpointError(
            f"The weights in {config.model} have changed since the engine started, so a new "
            "worker would not continue its streams faithfully. Restart the engine."
        )
    context = settled.max_model_len if settled else _wanted_context(config, checkpoint)
    threads, isa = (settled.threads, settled.isa) if settled else (cpus.value, None)
    options = _options(config, threads, isa, progress)
    recordings = _record(config, checkpoint, options, context)
    plan = Plan(config, checkpoint, recordings, context, memory, cpus, settled)
    if settled:
        return plan

    plan.notes.append(
        f"Running {threads} thread{'s' if threads > 1 else ''}, set by {cpus.source}, "
        f"with the {plan.isa} kernels."
    )
    try:
        fitted = _fit(plan, options)
    except ConfigError as error:
        plan.refusal = str(error) + _advice(plan, options)
        return plan
    plan.settled = Settled(
        isa=plan.isa,
        threads=threads,
        max_model_len=fitted.context,
        pages=fitted.pages,
        states=fitted.states,
        fingerprint=checkpoint.fingerprint,
    )
    plan.notes += _memory_notes(plan, plan.settled)
    return plan


def end_token_ids(checkpoint: Checkpoint) -> list[int]:
    sources: list[dict[str, Any]] = [checkpoint.generation_config, checkpoint.config]
    ids: list[object] = []
    for source in (*sources, checkpoint.config.get("text_config") or {}):
        listed = source.get("eos_token_id")
        ids += listed if isinstance(listed, list) else [listed]
    return [token for token in dict.fromkeys(ids) if isinstance(token, int)]


def _threads(config: EngineConfig) -> Limit:
    return Limit(config.threads, config.threads_source) if config.threads else host.cpu_budget()


def _wanted_context(config: EngineConfig, checkpoint: Checkpoint) -> int:
    if config.max_model_len is None:
        return default_context(checkpoint)
    limit = context_limit(checkpoint)
    if config.max_model_len > limit and not config.allow_long_max_model_len:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is more than the {limit} tokens that this "
            f"model was made for. Pass {limit} or less, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 "
            "and expect poor output past that length."
        )
    return config.max_model_len


def _options(
    config: EngineConfig, threads: int, isa: str | None, progress: ProgressPage | None
) -> BackendOptions:
    exact = config.dtype == "float32"
    return BackendOptions(
        threads=threads,
        isa=isa,
        exact=exact,
        cache_dtype="int8"
        if config.kv_cache_dtype == "int8"
        else "float32"
        if exact
        else "float16",
        page_size=config.block_size,
        quantization=config.quantization,
        pack_weights=config.pack_weights,
        progress=progress,
    )


def _record(
    config: EngineConfig, checkpoint: Checkpoint, options: BackendOptions, context: int
) -> list[Recording]:
    limits = step_limits(config)
    target = record(checkpoint, config, options, context, limits.rows, limits.outputs)
    speculative = config.speculative
    if speculative is None or speculative.method != "draft_model" or speculative.model is None:
        return [target]
    small = Checkpoint(speculative.model, "dummy" if config.load_format == "dummy" else "auto")
    text_only = replace(config, language_model_only=True)
    context = min(context, default_context(small))
    draft = record(small, text_only, options, context, limits.rows, limits.sequences)
    if abs(draft.model.vocab_size - target.model.vocab_size) > _VOCABULARY_PADDING:
        raise ConfigError(
            f"The draft model {speculative.model} has a vocabulary of {draft.model.vocab_size} "
            f"tokens, and the model one of {target.model.vocab_size}. Give --speculative-config a "
            "draft model with the same tokenizer."
        )
    return [target, draft]


def _needs(config: EngineConfig, recordings: list[Recording]) -> Needs:
    footprints = [recording.backend.footprint() for recording in recordings]
    return Needs(
        weight_bytes=sum(footprint.weight_bytes for footprint in footprints),
        activation_bytes=sum(footprint.activation_bytes for footprint in footprints),
        page_bytes=sum(footprint.page_bytes for footprint in footprints),
        state_bytes=sum(footprint.state_bytes for footprint in footprints),
        page_size=config.block_size,
    )


def _fit(plan: Plan, options: BackendOptions) -> Fit:
    """Leaves the plan recorded for the fitted context, as a replacement worker's will be."""
    config, context, recordings = plan.config, plan.context, plan.recordings
    # A vision tower's activations grow with the context, so a shorter one may leave more room.
    while plan.target.vision_program and not config.max_model_len and context > SHORTEST_CONTEXT:
        with suppress(ConfigError):
            if fit(_needs(config, recordings), config, context, plan.memory).context > context // 2:
                break
        context //= 2
        recordings = _record(config, plan.checkpoint, options, context)
    fitted = fit(_needs(config, recordings), config, context, plan.memory)
    if fitted.context != context:
        recordings = _record(config, plan.checkpoint, options, fitted.context)
    plan.recordings = recordings
    return fitted


def _advice(plan: Plan, options: BackendOptions) -> str:
    """Names the mildest way to a smaller model that fits, having measured it."""
    choices = {
        "--language-model-only": replace(plan.config, language_model_only=True),
        "--quantization int8": replace(plan.config, quantization="int8"),
        "--quantization int4": replace(plan.config, quantization="int4"),
    }
    if not plan.target.vision_program:
        del choices["--language-model-only"]
    for flag, config in choices.items():
        with suppress(ConfigError):
            smaller = _options(config, 1, options.isa, None)
            needs = _needs(config, _record(config, plan.checkpoint, smaller, plan.context))
            fit(needs, config, plan.context, plan.memory)
            return f" It also fits with {flag}: {format_bytes(needs.weight_bytes)} of weights."
    return ""


def _memory_notes(plan: Plan, settled: Settled) -> list[str]:
    needs, tokens = plan.needs, settled.pages * plan.config.block_size
    states = f" and {settled.states:,} states" if settled.states else ""
    context = f"The context is {settled.max_model_len:,} tokens"
    if settled.max_model_len < plan.context:
        context += (
            f", fitted to memory: the model's {plan.context:,} would need "
            f"{format_bytes(needs.cache_bytes(plan.context))} of cache"
        )
    return [
        f"Weights take {format_bytes(needs.weight_bytes)}, and the cache up to "
        f"{format_bytes(needs.cache_bytes(tokens, settled.states))} for {tokens:,} tokens{states}. "
        f"The memory limit is {format_bytes(plan.memory.value)}, set by {plan.memory.source}.",
        f"{context}.",
    ]
