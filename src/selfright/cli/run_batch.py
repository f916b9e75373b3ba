"""`selfright run-batch`: answers an OpenAI batch file, and resumes if it is run again."""

from __future__ import annotations

from typing import TYPE_CHECKING

from selfright.arguments import values
from selfright.arguments.flags import Flag
from selfright.batch.output_file import OutputFile
from selfright.batch.runner import Answer, report
from selfright.batch.settings import job_key
from selfright.cli.jobs import OVERWRITE, parse_job, saying_how_to_go_on
from selfright.server.batches.input_file import count_lines, read_lines

if TYPE_CHECKING:
    from selfright.server.service import Service

FLAGS = [
    Flag("input_file", values.path, None, "the requests, one to a line; - is standard input", "-i"),
    Flag("output_file", values.path, None, "the replies, or -; a file is resumed", "-o"),
    OVERWRITE,
    # vLLM's own.
    Flag("output_tmp_dir", values.path),
    Flag("enable_metrics", values.switch),
    Flag("url", values.text),
]


def main(argv: list[str]) -> int:
    purpose = (
        "Answer an OpenAI batch file. Run again, it does only what is left, failed or changed."
    )
    runner, given = parse_job(argv, "run-batch", purpose, FLAGS)
    source, max_bytes = given["input_file"], runner.options.max_body_bytes
    total, key = count_lines(source, max_bytes), job_key(runner.config, runner.options)

    async def make_answer(service: Service) -> Answer:
        from selfright.batch.answers import Answerer

        return Answerer(service, output).row

    with OutputFile(given["output_file"], key, given["overwrite"]) as output:
        lines = output.skip_finished(read_lines(source, max_bytes))
        with saying_how_to_go_on(output, total, given["overwrite"]):
            runner.run(lines, total, output, make_answer)
    report(output)
    return 0
