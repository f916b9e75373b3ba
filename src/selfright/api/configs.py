"""What scripts read of an engine's settings: vLLM's `model_config` and `vllm_config`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from selfright.api.refused import refuse
from selfright.arguments.engine_args import EngineArgs

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine
    from selfright.protocol.config import EngineConfig


class CheckpointConfig(SimpleNamespace):
    """The keys of a config.json, as attributes. It has none that the file leaves out."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(**copy.deepcopy(keys))
        for name, value in keys.items():
            if name in ("text_config", "vision_config") and isinstance(value, Mapping):
                setattr(self, name, CheckpointConfig(**value))
        if keys.get("id2label"):  # JSON made text of its keys
            self.id2label = {int(index): label for index, label in keys["id2label"].items()}

    def get_text_config(self) -> CheckpointConfig:
        return getattr(self, "text_config", None) or self

    def to_dict(self) -> dict[str, Any]:
        return {
            name: value.to_dict() if isinstance(value, CheckpointConfig) else value
            for name, value in vars(self).items()
        }


class ModelConfig:
    """Describes a model without loading it. It takes every engine flag as a keyword.

    A running engine's has the context that was fitted to memory, which may be shorter.
    """

    def __init__(self, model: Any = None, **options: Any) -> None:
        self._read(EngineArgs(model, **options).create_engine_config())

    def get_vocab_size(self) -> int:
        return int(self.hf_text_config.vocab_size)

    def get_hidden_size(self) -> int:
        text = self.hf_text_config
        return int(getattr(text, "n_embd", None) or text.hidden_size)

    @classmethod
    def of(cls, engine: Engine) -> ModelConfig:
        described = cls.__new__(cls)
        described._describe(
            engine.given_config, engine.model_config, engine.max_model_len, engine.generates
        )
        return described

    def _read(self, config: EngineConfig) -> None:
        from selfright.models import registry
        from selfright.weights.hub.resolution import resolve

        pools = config.runner == "pooling" or config.convert != "auto"
        path = resolve(config.model, config.revision, config.download_dir, False, pools=pools)
        checkpoint = registry.read_checkpoint(path, config.load_format, config.hf_overrides)
        config = registry.ModelRegistry.attach(config)
        context = config.max_model_len or registry.default_context(checkpoint, config)
        generates = registry.pooling_of(checkpoint, config) is None
        self._describe(config, checkpoint.config, context, generates)

    def _describe(
        self, config: EngineConfig, keys: Mapping[str, Any], context: int, generates: bool
    ) -> None:
        self.model = config.model
        self.served_model_name = next(iter(config.served_model_names), config.model)
        self.tokenizer = config.tokenizer or config.model
        self.skip_tokenizer_init = config.skip_tokenizer_init
        self.revision = config.revision
        self.trust_remote_code = False
        self.seed = config.seed
        self.quantization = config.quantization or (keys.get("quantization_config") or {}).get(
            "quant_method"
        )
        self.max_logprobs = config.max_logprobs
        self.max_model_len = context
        self.runner_type = "generate" if generates else "pooling"
        self.architectures: list[str] = list(keys.get("architectures") or ())
        self.hf_config = CheckpointConfig(**keys)
        self.hf_text_config = self.hf_config.get_text_config()


class VllmConfig:
    """A running engine's settings, under vLLM's names. Changing them changes nothing."""

    def __init__(self, engine: Engine | None = None, **parts: Any) -> None:
        if engine is None or parts:
            refuse("Making a VllmConfig", "Give the settings to LLM or EngineArgs as keywords")
        config = engine.config
        self.model_config = ModelConfig.of(engine)
        self.cache_config = SimpleNamespace(
            block_size=config.block_size,
            num_gpu_blocks=engine.settled.pages,
            cache_dtype=config.kv_cache_dtype,
            enable_prefix_caching=config.enable_prefix_caching,
            gpu_memory_utilization=config.gpu_memory_utilization,
        )
        self.scheduler_config = SimpleNamespace(
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            policy=config.scheduling_policy,
        )
        self.parallel_config = SimpleNamespace(
            tensor_parallel_size=config.tensor_parallel_size,
            pipeline_parallel_size=config.pipeline_parallel_size,
            data_parallel_size=config.data_parallel_size,
            world_size=config.tensor_parallel_size * config.pipeline_parallel_size,
        )
        adapters = SimpleNamespace(max_loras=config.max_loras, max_lora_rank=config.max_lora_rank)
        self.lora_config = adapters if config.enable_lora else None
