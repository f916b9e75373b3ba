"""`selfright run-batch`: answers an OpenAI batch file, and resumes if it is run again."""

from __future__ import annotations

import asyncio
import itertools
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from selfright.arguments import values
from selfright.arguments.flags import Flag, spelled
from selfright.arguments.parser import parse_command_line
from selfright.batch.job import answer_in_order
from selfright.batch.output_file import OutputFile
from selfright.batch.record import JobRecord
from selfright.batch.resuming import check_context, check_settings
from selfright.batch.settings import HTTP_ONLY, job_key, job_settings
from selfright.frontend.engine import Engine
from selfright.protocol.errors import ConfigError, SelfrightError
from selfright.server.batches.input_file import Line, count_lines, read_lines
from selfright.server.options import FLAGS, ServerOptions
from selfright.system import log

logger = log.get_logger(__name__)

_OWN = [
    Flag("input_file", values.path, None, "the requests, one JSON object to a line", "-i"),
    Flag("output_file", values.path, None, "the replies; one that exists is resumed", "-o"),
    Flag("overwrite", values.switch, False, "start afresh: the first reply replaces the output"),
]
# vLLM's own, and the server's: one config file may serve both commands.
_UNUSED = [
    Flag("output_tmp_dir", values.path),
    Flag("enable_metrics", values.switch),
    Flag("url", values.text),
]


def main(argv: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    server_flags = [replace(f, help=None) if f.name.startswith(HTTP_ONLY) else f for f in FLAGS]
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

    with OutputFile(target, job_key(config, options), given["overwrite"]) as output:
        lines = output.skip_finished(read_lines(source, options.max_body_bytes))
        settings: Mapping[str, str] = {}
        if done := output.tally.rows:
            settings = job_settings(config, options)
            check_settings(output, settings, config)
        first = list(itertools.islice(lines, 1))
        if first and done:
            logger.info("Resuming at line %d: %d rows are done.", first[0].number, done)
        if first or (output.record and output.record.context_may_differ(settings)):
            engine = Engine(config, log_requests=args.enable_log_requests)
            try:
                settings = settings or job_settings(config, options)  # while the worker loads
                lines = itertools.chain(first, lines)
                asyncio.run(_run(engine, options, settings, lines, output, total))
            finally:
                engine.shutdown()
    _report(output)
    return 0


def _report(output: OutputFile) -> None:
    tally = output.tally
    if output.awaits_replacement:
        what = f"All {tally.rows} lines failed" if tally.rows else "The input holds no request"
        raise SelfrightError(f"{what}, so {output.path} is left as it was.{tally.commonest_cause}")
    summary = f"{output.path} has {tally.rows} rows, of which {tally.errors} are errors."
    if tally.rows and tally.errors == tally.rows:
        raise SelfrightError(summary + tally.commonest_cause)
    logger.info("%s%s", summary, tally.commonest_cause)


async def _run(
    engine: Engine,
    options: ServerOptions,
    settings: Mapping[str, str],
    lines: Iterator[Line],
    output: OutputFile,
    total: int | None,
) -> None:
    # Imported while the worker loads.
    from tqdm import tqdm

    from selfright.batch.answers import Answerer
    from selfright.server.service import Service

    with closing(Service(engine, options)) as service:
        await service.load()
        check_context(output, engine.max_model_len)
        if output.record is None:
            output.keep_record(JobRecord(output.key, engine.max_model_len, settings))
        pause = 0.1 if sys.stderr.isatty() else 10  # a log should not fill up with the bar
        with tqdm(total=total, initial=output.tally.rows, unit="row", mininterval=pause) as bar:

            def write(row: bytes) -> None:
                output.append(row)
                bar.update()

            width = 2 * engine.config.max_num_seqs * engine.config.data_parallel_size
            answer = Answerer(service, output).row
            await answer_in_order(lines, answer, write, width, options.max_bytes_in_flight)
