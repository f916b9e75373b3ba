"""What `AsyncLLM` and `LLMEngine` have in common."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from selfright.api.configs import ModelConfig, VllmConfig
from selfright.api.refused import RefusedMethods, refuse_stat_loggers
from selfright.frontend.engine import Engine
from selfright.protocol.errors import RequestError

if TYPE_CHECKING:
    from selfright.arguments.engine_args import EngineArgs
    from selfright.frontend.training import Training
    from selfright.text.tokenization.tokenizer import Tokenizer

_Wrapper = TypeVar("_Wrapper", bound="EngineWrapper")


class EngineWrapper(RefusedMethods):
    def __init__(self, engine: Engine) -> None:
        """Returns once the model has loaded, or raises with the reason why it cannot."""
        engine.wait_ready()
        self.engine = engine

    @classmethod
    def from_engine_args(
        cls: type[_Wrapper],
        engine_args: EngineArgs,
        usage_context: object = None,
        stat_loggers: object = None,
        enable_multiprocessing: bool = False,
    ) -> _Wrapper:
        """Selfright sends no usage reports, and the model always has a process of its own."""
        refuse_stat_loggers(stat_loggers)
        config, log_stats = engine_args.create_engine_config(), not engine_args.disable_log_stats
        return cls(Engine(config, log_stats, engine_args.enable_log_requests))

    @property
    def _training(self) -> Training:
        return self.engine.training

    @cached_property
    def vllm_config(self) -> VllmConfig:
        return VllmConfig(self.engine)

    @property
    def model_config(self) -> ModelConfig:
        return self.vllm_config.model_config

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.engine.tokenizer

    def get_tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError("There is no tokenizer: skip_tokenizer_init is set.")
        return self.engine.tokenizer

    def shutdown(self) -> None:
        self.engine.shutdown()
