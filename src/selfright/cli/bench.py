"""`selfright bench latency | throughput | serve`."""

from __future__ import annotations

from importlib import import_module

from selfright.protocol.errors import ConfigError

KINDS = {"latency": "offline", "throughput": "offline", "serve": "serving"}
_USAGE = """usage: selfright bench KIND [options]

  latency     time one batch of requests from end to end
  throughput  time many requests that all arrive at once
  serve       send requests to any running OpenAI-compatible server, and time its streams

`selfright bench KIND --help` lists its options."""


def main(argv: list[str]) -> int:
    kind, *rest = argv or ["--help"]
    if kind in ("-h", "--help"):
        print(_USAGE)
        return 0
    if kind not in KINDS:
        raise ConfigError(f"There is no benchmark {kind!r}. Choose {', '.join(KINDS)}.")
    return int(getattr(import_module(f"selfright.bench.{KINDS[kind]}"), kind)(rest))
