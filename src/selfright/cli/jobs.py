"""What `run-batch` and `map` share: the server's flags, their two files, and being stopped."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from selfright.arguments import values
from selfright.arguments.flags import Flag, spelled
from selfright.arguments.parser import parse_command_line
from selfright.batch.output_file import OutputFile
from selfright.batch.runner import Runner
from selfright.batch.settings import HTTP_ONLY
from selfright.protocol.errors import ConfigError
from selfright.server.options import FLAGS, ServerOptions
from selfright.system import log

logger = log.get_logger(__name__)

OVERWRITE = Flag("overwrite", values.switch, False, "start afresh, and replace the output")


def parse_job(
    argv: Sequence[str], command: str, purpose: str, own: Sequence[Flag]
) -> tuple[Runner, dict[str, Any]]:
    """`own` has `input_file` and `output_file`. Those of its flags with no help have no effect."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    # One config file may serve these commands and the server.
    server_flags = [replace(f, help=None) if f.name.startswith(HTTP_ONLY) else f for f in FLAGS]
    flags = [*own, *server_flags]
    args, given = parse_command_line(argv, f"selfright {command}", purpose, flags)
    for flag in flags:
        if flag.help is None and given[flag.name] != flag.default:
            logger.info("%s has no effect in a batch job.", spelled(flag.name))
    source, target = given["input_file"], given["output_file"]
    if not source or not target:
        raise ConfigError(f"{command} needs both -i INPUT_FILE and -o OUTPUT_FILE.")
    files = ["/dev/stdin" if source == "-" else source, "/dev/stdout" if target == "-" else target]
    if all(map(os.path.isfile, files)) and os.path.samefile(*files):
        raise ConfigError(f"{target} is both the input and the output. Name another --output-file.")
    # The job paces itself, so the server's queue must not refuse it.
    options = replace(
        ServerOptions(**{flag.name: given[flag.name] for flag in FLAGS}), max_num_queued_reqs=2**62
    )
    return Runner(args.create_engine_config(), options, args.enable_log_requests), given


@contextmanager
def saying_how_to_go_on(output: OutputFile, total: int | None, overwrite: bool) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        saved = output.tally.rows - output.tally.errors
        rows = f"{saved} rows" if total is None else f"{saved} of {total} rows"
        if not output.can_resume:
            said = f"Stopped after {rows}. Only a job whose output is a file can be resumed."
        elif output.awaits_replacement:
            said = f"Stopped before the first answer, so {output.name} is left as it was."
        else:
            change = " without --overwrite" if overwrite and saved else ""
            said = f"Stopped with {rows} saved. To go on, run the same command{change}."
        print(f"selfright: {said}", file=sys.stderr, flush=True)
        raise
