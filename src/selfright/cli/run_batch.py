"""`selfright run-batch`: answers an OpenAI batch file, and resumes if it is run again."""

from __future__ import annotations

import asyncio
import itertools
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import msgspec

from selfright import log
from selfright.arguments import values
from selfright.arguments.flags import Flag, spelled
from selfright.arguments.parser import parse_command_line
from selfright.batch.input_file import Line, count_lines, read_lines
from selfright.batch.job import answer_in_order
from selfright.batch.output_file import OutputFile
from selfright.config import EngineConfig
from selfright.errors import ConfigError
from selfright.frontend.engine import Engine
from selfright.server.options import FLAGS, ServerOptions

logger = log.get_logger(__name__)

_OWN = [
    Flag("input_file", values.path, None, "the requests, one JSON object to a line", "-i"),
    Flag("output_file", values.path, None, "the replies; one that exists is resumed", "-o"),
    Flag("overwrite", values.switch, False, "start afresh, whatever the output file holds"),
]
# vLLM's own, and the server's: one config file may serve both commands.
_UNUSED = [
    Flag("output_tmp_dir", values.path),
    Flag("enable_metrics", values.switch),
    Flag("url", values.text),
]
_HTTP_ONLY = ("host", "port", "api_key", "root_path", "allow", "ssl_", "uvicorn", "disable_uvicorn")
# The options that can change a reply. Those of capacity may differ when a job is resumed.
_DECISIVE = (
    *("tokenizer", "revision", "load_format", "hf_overrides", "generation_config", "seed"),
    *("override_generation_config", "chat_template", "dtype", "quantization", "kv_cache_dtype"),
    *("runner", "convert", "pooler"),
)


def main(argv: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    server_flags = [replace(f, help=None) if f.name.startswith(_HTTP_ONLY) else f for f in FLAGS]
    purpose = "Answer an OpenAI batch file. Run again, an interrupted job resumes."
    flags = [*_OWN, *server_flags, *_UNUSED]
    args, given = parse_command_line(argv, "selfright run-batch", purpose, flags)
    for flag in flags:
        if flag.help is None and given[flag.name] != flag.default:
            logger.info("%s has no effect in a batch job.", spelled(flag.name))
    source, target = given["input_file"], given["output_file"]
    if not source or not target:
        raise ConfigError("run-batch needs both -i INPUT_FILE and -o OUTPUT_FILE.")
    if os.path.isfile(source) and os.path.exists(target) and os.path.samefile(source, target):
        raise ConfigError(f"{target} is both the input and the output. Name another --output-file.")
    # The job paces itself, so the server's queue must not refuse it.
    options = replace(
        ServerOptions(**{flag.name: given[flag.name] for flag in FLAGS}), max_num_queued_reqs=2**62
    )
    config = args.create_engine_config()
    total = count_lines(source, options.max_body_bytes)

    with closing(OutputFile(target, _job(config, options), given["overwrite"])) as output:
        lines = output.skip_finished(read_lines(source, options.max_body_bytes))
        if first := next(lines, None):
            if output.rows:
                logger.info("Resuming at line %d: %d rows are done.", first.number, output.rows)
            engine = Engine(config)
            try:
                lines = itertools.chain([first], lines)
                asyncio.run(_run(engine, options, args.enable_log_requests, lines, output, total))
            finally:
                engine.shutdown()
    logger.info("%s has %d rows, of which %d are errors.", target, output.rows, output.errors)
    return 0


def _job(config: EngineConfig, options: ServerOptions) -> bytes:
    model = os.path.basename(os.path.abspath(config.model))  # the job may resume on another host
    chat = options.default_chat_template_kwargs, options.tool_call_parser, options.reasoning_parser
    chosen = [getattr(config, name) for name in _DECISIVE]
    return msgspec.json.encode([model, chosen, chat], order="sorted")


async def _run(
    engine: Engine,
    options: ServerOptions,
    log_requests: bool,
    lines: Iterator[Line],
    output: OutputFile,
    total: int | None,
) -> None:
    # Imported while the worker loads.
    from tqdm import tqdm

    from selfright.batch.answers import Answerer
    from selfright.frontend.async_llm import AsyncLLM
    from selfright.server.service import Service

    with closing(Service(AsyncLLM(engine, log_requests), options)) as service:
        await service.load()
        pause = 0.1 if sys.stderr.isatty() else 10  # a log should not fill up with the bar
        with tqdm(total=total, initial=output.rows, unit="row", mininterval=pause) as bar:

            def write(row: bytes) -> None:
                output.append(row)
                bar.update()

            width = 2 * engine.config.max_num_seqs * engine.config.data_parallel_size
            answer = Answerer(service, output).row
            await answer_in_order(lines, answer, write, width, options.max_bytes_in_flight)
