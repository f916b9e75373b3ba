"""Takes a job to its last row: it starts the engine and shows the bar."""

from __future__ import annotations

import asyncio
import itertools
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from selfright.batch.job import answer_in_order
from selfright.batch.output_file import OutputFile
from selfright.batch.record import JobRecord
from selfright.batch.resuming import check_settings, check_settled
from selfright.batch.settings import job_settings
from selfright.frontend.engine import Engine
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import SelfrightError
from selfright.server.batches.input_file import Line
from selfright.server.options import ServerOptions
from selfright.system import log

if TYPE_CHECKING:
    from selfright.server.service import Service

logger = log.get_logger(__name__)

Answer = Callable[[Line], Awaitable[bytes]]


@dataclass(frozen=True)
class Runner:
    config: EngineConfig
    options: ServerOptions
    log_requests: bool
    # The command's, for the record.
    own_settings: Mapping[str, object] = field(default_factory=dict)

    def run(
        self,
        lines: Iterator[Line],
        total: int | None,
        output: OutputFile,
        make_answer: Callable[[Service], Awaitable[Answer]],
    ) -> None:
        """Gives a row to each of the lines that `output` left. With none, no engine starts."""
        settings: Mapping[str, str] = {}
        if output.first_answer:
            settings = self._settings()
            check_settings(output, settings, self.config)
        first, tally = list(itertools.islice(lines, 1)), output.tally
        if tally.dropped:
            logger.info(
                "%d earlier answers belong to rows that have changed or gone.", tally.dropped
            )
        if first and tally.rows:
            logger.info("Resuming: %d rows are done.", tally.rows)
        if first or (output.record and output.record.context_may_differ(settings)):
            engine = Engine(self.config, log_requests=self.log_requests)
            try:
                settings = settings or self._settings()  # while the worker loads
                lines = itertools.chain(first, lines)
                asyncio.run(self._answer(engine, settings, lines, total, output, make_answer))
            finally:
                engine.shutdown()
        output.finish()

    def _settings(self) -> dict[str, str]:
        return job_settings(self.config, self.options, self.own_settings)

    async def _answer(
        self,
        engine: Engine,
        settings: Mapping[str, str],
        lines: Iterator[Line],
        total: int | None,
        output: OutputFile,
        make_answer: Callable[[Service], Awaitable[Answer]],
    ) -> None:
        # Imported while the worker loads.
        from tqdm import tqdm

        from selfright.server.service import Service

        with closing(Service(engine, self.options)) as service:
            await service.load()
            check_settled(output, engine.settled)
            if output.record is None:
                output.keep_record(JobRecord.of(output.key, engine.settled, settings))
            answer = await make_answer(service)
            pause = 0.1 if sys.stderr.isatty() else 10  # a log should not fill up with the bar
            with tqdm(total=total, initial=output.tally.rows, unit="row", mininterval=pause) as bar:

                def write(row: bytes) -> None:
                    output.append(row)
                    bar.update()

                width = 2 * engine.config.max_num_seqs * engine.config.data_parallel_size
                await answer_in_order(lines, answer, write, width, self.options.max_bytes_in_flight)


def report(output: OutputFile) -> None:
    """The job's last words. It has failed if no row has an answer."""
    tally = output.tally
    if output.awaits_replacement:
        what = f"All {tally.rows} lines failed" if tally.rows else "The input holds no request"
        raise SelfrightError(f"{what}, so {output.name} is left as it was.{tally.commonest_cause}")
    summary = f"{output.name} has {tally.rows} rows, of which {tally.errors} are errors."
    if tally.rows and tally.errors == tally.rows:
        raise SelfrightError(summary + tally.commonest_cause)
    logger.info("%s%s", summary, tally.commonest_cause)
