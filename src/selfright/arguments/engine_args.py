"""vLLM's EngineArgs: the engine's options, as keywords or a command line give them."""

from __future__ import annotations

import argparse
import copy
from dataclasses import fields
from functools import partial
from typing import Any

from selfright.arguments import vllm_only
from selfright.arguments.engine_config import build_config
from selfright.arguments.engine_options import FLAGS, EngineOptions
from selfright.arguments.flags import Flag, unknown_option
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError

_SCRIPTS_MODEL = "Qwen/Qwen3-0.6B"  # vLLM's default, on which scripts that name no model rely
_BY_SPELLING = {
    flag.short[2:].replace("-", "_"): name
    for name, flag in FLAGS.items()
    if flag.short and flag.short.startswith("--")
}


class EngineArgs(EngineOptions):
    """Takes vLLM's other options too, and passes over or refuses each by name."""

    __slots__ = ("ignored",)  # out of vars(), which scripts pass on as keywords

    def __init__(self, model: Any = None, **options: Any) -> None:
        options["model"] = model
        options = {_BY_SPELLING.get(name, name): value for name, value in options.items()}
        unseeded = options.get("seed", 0) is None
        for flag in FLAGS.values():
            setattr(self, flag.name, flag.read(options.pop(flag.name, None)))
        if unseeded:
            self.seed = None
        self.ignored: list[str] = []  # the log's lines about vLLM's own options
        for name, value in options.items():
            if name not in vllm_only.FLAGS:
                raise unknown_option(name, [*FLAGS, *vllm_only.ENGINE_FLAGS])
            if name == "tokenizer_revision" and value == self._tokenizers_revision():
                continue
            if value is not None:
                self.ignored.append(vllm_only.ignore_or_refuse(name, value))

    def _tokenizers_revision(self) -> str:
        return (self.revision if self.tokenizer in (None, self.model) else None) or "main"

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """For a script, which reads the values itself: they have their types and defaults."""
        defaults = vars(cls(_SCRIPTS_MODEL))
        for action in cls.add_flags(parser)._actions:
            if (flag := FLAGS.get(action.dest)) is not None:
                if action.default is None:  # else the script has set its own
                    action.default = defaults[action.dest]
                if flag.kind.arity == "one":
                    action.type = partial(_read_word, flag)
        return parser

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Each parses as the text that was given, or as None."""
        titles = {option.name: option.metadata["group"] for option in fields(EngineArgs)}
        groups = {
            title: parser.add_argument_group(title) for title in dict.fromkeys(titles.values())
        }
        for name, flag in FLAGS.items():
            flag.add_to(groups[titles[name]])
        for flag in vllm_only.ENGINE_FLAGS.values():
            flag.add_to(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> EngineArgs:
        known = FLAGS | vllm_only.ENGINE_FLAGS
        return cls(**{k: v for k, v in vars(args).items() if k in known and v is not None})

    def create_engine_config(self) -> EngineConfig:
        """Adds what the environment says, and logs each option that is not taken literally."""
        checked = copy.copy(self)  # fields may have been assigned since it was made
        for name, flag in FLAGS.items():
            if name != "seed" or self.seed is not None:
                setattr(checked, name, flag.read(getattr(self, name)))
        return build_config(checked, self.ignored)


def _read_word(flag: Flag, word: str) -> Any:
    try:
        return flag.read(word)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class AsyncEngineArgs(EngineArgs):
    """For an engine that serves. Given no seed, or -1, it does not repeat itself when restarted."""

    def __init__(self, model: Any = None, **options: Any) -> None:
        super().__init__(model, **{"seed": None, **options})
        if self.seed == -1:
            self.seed = None
