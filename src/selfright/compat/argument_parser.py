"""vLLM's FlexibleArgumentParser, for a script's own command line."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from typing import Any

from selfright.arguments import values
from selfright.arguments.flags import Flag, spelled
from selfright.arguments.parser import take_dotted, with_dashes, with_key
from selfright.protocol.errors import ConfigError


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes underscores for dashes, dotted keys of JSON options, and `--config FILE`."""

    def __init__(self, *arguments: Any, add_json_tip: bool = True, **options: Any) -> None:
        # A script's own flag may have the name of one that only Selfright's engine has.
        super().__init__(*arguments, **{"conflict_handler": "resolve", **options})

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        try:
            options = self._with_file(self._with_dotted_joined(words[:end]))
        except ConfigError as error:
            self.error(str(error))
        return super().parse_known_args([*map(self._as_declared, options), *words[end:]], namespace)

    def _flags(self) -> dict[str, Flag]:
        flags = {}
        for action in self._actions:
            long = [option for option in action.option_strings if option.startswith("--")]
            short = [option for option in action.option_strings if option not in long]
            if long:
                name = long[0][2:].replace("-", "_")
                kind = values.switch if action.nargs == 0 else values.anything
                flags[name] = Flag(name, kind, short=next(iter(short), None))
        return flags

    def _as_declared(self, word: str) -> str:
        option, equals, value = word.partition("=")
        if option.startswith("--") and option not in self._option_string_actions:
            declared = {with_dashes(name): name for name in self._option_string_actions}
            option = declared.get(with_dashes(option), option)
        return option + equals + value

    def _with_dotted_joined(self, words: list[str]) -> list[str]:
        plain, nested = take_dotted(words, self._flags())
        joined: dict[str, Any] = {}
        for name, keys, value in nested:
            joined[name] = with_key(joined.get(name), keys, value)
        return [*plain, *(f"{spelled(name)}={json.dumps(keys)}" for name, keys in joined.items())]

    def _with_file(self, words: list[str]) -> list[str]:
        """The file's options go first, so that the command line wins."""
        if "--config" in self._option_string_actions or self._subparsers:
            return words
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, words = finder.parse_known_args(words)
        if found.config is None:
            return words
        from selfright.arguments.config_file import read_config_file

        flags, lists, others = self._flags(), [], []
        for name, value in read_config_file(found.config, flags).items():
            if flags[name].kind is values.switch:
                negation = self._as_declared(spelled(f"no_{name}"))
                if value or negation in self._option_string_actions:
                    others.append(spelled(name) if value else negation)
            elif isinstance(value, list):
                if spelled(name) not in (with_dashes(word).partition("=")[0] for word in words):
                    lists += [spelled(name), *map(str, value)]
            else:
                text = value if isinstance(value, str) else json.dumps(value)
                others.append(f"{spelled(name)}={text}")
        return [*others, *words, *lists]  # a list would swallow positional words after it
