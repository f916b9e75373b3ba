"""The requests that a benchmark sends: random tokens, or a file of real prompts."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from selfright.arguments import values
from selfright.arguments.flags import Flag
from selfright.protocol.errors import ConfigError

if TYPE_CHECKING:
    from selfright.text.tokenization.tokenizer import Tokenizer

POSITIVE = values.size.between(1, 10_000_000)
COUNT = values.size.between(0, 10_000_000)
FLAGS = (
    Flag("num_prompts", POSITIVE, 1000, "how many requests to send"),
    Flag("dataset_name", values.choice("random", "sharegpt", "custom"), "random", "the prompts"),
    Flag("dataset_path", values.path, None, 'ShareGPT\'s JSON, or lines of {"prompt": ...}'),
    Flag("input_len", POSITIVE, 1024, "tokens in a random prompt", "--random-input-len"),
    Flag("output_len", POSITIVE, None, "tokens to generate (default: 128, or as the dataset has)"),
    *(Flag(f"{name}_output_len", POSITIVE) for name in ("random", "sharegpt", "custom")),
    Flag("random_range_ratio", values.number.between(0, 0.999), 0, "lengths vary by this share"),
    Flag("random_prefix_len", COUNT, 0, "more tokens, which all prompts share", "--prefix-len"),
)


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: list[int]
    output_len: int


def make_samples(options: SimpleNamespace, tokenizer: Tokenizer, seed: int) -> list[Sample]:
    name, chance = options.dataset_name, random.Random(seed)
    output_len = getattr(options, f"{name}_output_len") or options.output_len
    if (name == "random") == bool(options.dataset_path):
        raise ConfigError("--dataset-path goes with --dataset-name sharegpt or custom. Give both.")
    if name == "random":
        samples = _random(options, tokenizer, chance, output_len or 128)
    else:
        pairs = _read(Path(options.dataset_path), name)
        chance.shuffle(pairs)
        samples = itertools.cycle(_from_text(pairs, tokenizer, output_len))
    if chosen := list(itertools.islice(samples, options.num_prompts)):
        return chosen
    raise ConfigError(f"{options.dataset_path} holds no usable prompt. Check --dataset-name.")


def _random(
    options: SimpleNamespace, tokenizer: Tokenizer, chance: random.Random, output_len: int
) -> Iterator[Sample]:
    special = set(tokenizer.all_special_ids)
    usable = [token for token in range(tokenizer.vocab_limit) if token not in special]

    def varied(length: int) -> int:
        spread = int(length * options.random_range_ratio)
        return chance.randint(length - spread, length + spread)

    def extended(tokens: list[int], length: int) -> list[int]:
        """A server is sent text, so the tokens are redrawn until they survive the round trip."""
        for _ in range(10):
            tokens = [*tokens, *chance.choices(usable, k=max(length - len(tokens), 0))][:length]
            tokens = tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False)
            if len(tokens) == length:
                break
        return tokens

    prefix = extended([], options.random_prefix_len)
    while True:
        tokens = extended(prefix, len(prefix) + varied(options.input_len))
        yield Sample(tokenizer.decode(tokens), tokens, varied(output_len))


def _read(path: Path, name: str) -> list[tuple[str, str | None]]:
    """Prompts, each with its recorded reply if it has one."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if name == "custom":
            lines = filter(str.strip, text.split("\n"))
            return [(json.loads(line)["prompt"] + "", None) for line in lines]
        talks = (entry["conversations"] for entry in json.loads(text))
        return [(talk[0]["value"] + "", talk[1]["value"] + "") for talk in talks if len(talk) > 1]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read as a {name} dataset: {error!r}.") from None


def _from_text(
    pairs: list[tuple[str, str | None]], tokenizer: Tokenizer, output_len: int | None
) -> Iterator[Sample]:
    for prompt, reply in pairs:
        tokens = tokenizer.encode(prompt)
        length = output_len or (128 if reply is None else len(tokenizer.encode(reply)))
        # vLLM leaves out ShareGPT's shortest and longest turns; figures compare only if we do too.
        typical = 4 <= len(tokens) <= min(1024, 2048 - length) and (output_len or length >= 4)
        if typical or (tokens and reply is None):
            yield Sample(prompt, tokens, length)
