"""`selfright map`: asks a model about each row of a table, and adds the replies to it."""

from __future__ import annotations

import codecs
import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from selfright.arguments import values
from selfright.arguments.flags import Flag, spelled
from selfright.batch.output_file import OutputFile
from selfright.batch.runner import Runner, report
from selfright.batch.settings import job_key
from selfright.batch.tables.csv_table import CsvOptions
from selfright.batch.tables.files import FORMATS, InputTable, format_of, write_table
from selfright.batch.tables.prompt import Prompt
from selfright.batch.tables.table_job import VERSION, TableJob
from selfright.batch.tables.tasks import DEFAULT_MAX_TOKENS, Embed, Generate, Task
from selfright.cli.jobs import OVERWRITE, parse_job, saying_how_to_go_on
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.server.batches.input_file import is_pipe
from selfright.system import log

logger = log.get_logger(__name__)


def _schema(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and os.path.isfile(path := values.path.read(value)):
        value = json.loads(Path(path).read_bytes())
    schema: dict[str, Any] = values.json_object.read(value)
    return schema


def _separator(value: Any) -> str:
    separator: str = "\t" if value in ("tab", r"\t") else values.text.read(value)
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError
    return separator


def _encoding(value: Any) -> str:
    try:
        "".encode(value)
    except LookupError:
        raise ValueError from None
    return codecs.lookup(value).name


_SCHEMA = values.Kind(_schema, "a JSON schema, or a file that holds one", "SCHEMA")
_SEPARATOR = values.Kind(_separator, "one character, or tab", "CHARACTER")
_ENCODING = values.Kind(_encoding, "an encoding, such as cp1252", "NAME")
_FORMAT = values.choice(*FORMATS)
_FOR_PROMPT = [
    Flag("system", values.text, None, "the system prompt, the same for every row"),
    Flag("choice", values.texts, None, "the reply must be one of these"),
    Flag("json_schema", _SCHEMA, None, "the reply must meet it, and its fields become columns"),
    Flag("temperature", values.number.between(0), 0.0, "0 takes the likeliest token"),
    Flag("max_tokens", values.size.between(1), None, f"per reply (default: {DEFAULT_MAX_TOKENS})"),
]
_FOR_EMBED = [Flag("truncate", values.switch, False, "embed as much of a long text as fits")]
_FOR_CSV = [
    Flag("separator", _SEPARATOR, None, "a CSV input's (default: found from its header)"),
    Flag("skip_lines", values.integer.between(0), None, "lines above a CSV input's header"),
]
_FOR_TEXT = [Flag("encoding", _ENCODING, None, "of an input with no byte-order mark, if not UTF-8")]
FLAGS = [
    Flag("input_file", values.path, None, "a .csv, .tsv, .jsonl or .parquet, or .gz, or -", "-i"),
    Flag("output_file", values.path, None, "the same rows with the results, in any of those", "-o"),
    Flag("prompt", values.text, None, "what to ask about a row, with {column} for a cell"),
    *_FOR_PROMPT,
    Flag("embed", replace(values.text, metavar="COLUMN"), None, "embed it, in place of a prompt"),
    *_FOR_EMBED,
    Flag("request", values.json_object, None, "more fields for each row's request, such as stop"),
    Flag("column_prefix", values.text, "", "goes before each new column's name"),
    Flag("error_column", values.text, "error", "the name of the column of errors"),
    Flag("input_format", _FORMAT, None, "if its name does not say (default for a pipe: csv)"),
    Flag("output_format", _FORMAT, None, "likewise (default for a pipe: the input's, as text)"),
    *_FOR_CSV,
    *_FOR_TEXT,
    OVERWRITE,
]
# --max-tokens and --truncate may change between runs, so that the rows which need it can be mended.
_RECORDED = ("prompt", "system", "choice", "json_schema", "temperature", "embed", "request")
_IDLE_TOKENS = 4096


def main(argv: list[str]) -> int:
    purpose = (
        "Add a model's replies to a table. Run again, it does what is left, failed or changed."
    )
    runner, given = parse_job(argv, "map", purpose, FLAGS)
    if given["output_file"] == "/dev/stdout":  # no progress file can go beside it
        given["output_file"] = "-"
    chosen = {flag.name for flag in FLAGS if given[flag.name] != flag.default}
    settings = {"map": VERSION} | {name: given[name] for name in _RECORDED if name in chosen}
    runner = replace(runner, config=_with_steady_memory(runner.config), own_settings=settings)
    task = _task(given)
    reads = format_of(given["input_file"], given["input_format"], "--input-format", "csv")
    as_text = "jsonl" if reads == "parquet" else reads
    writes = format_of(given["output_file"], given["output_format"], "--output-format", as_text)
    if reads not in ("csv", "tsv"):
        unused = _FOR_CSV + _FOR_TEXT if reads == "parquet" else _FOR_CSV
        _refuse_given(unused, given, f"a {reads} input")
    separator = given["separator"] or ("\t" if reads == "tsv" else None)
    options = CsvOptions(separator, given["encoding"], given["skip_lines"])
    with tempfile.TemporaryDirectory(prefix="selfright-map-") as scratch:
        max_bytes = runner.options.max_body_bytes
        source = InputTable(given["input_file"], reads, task.needed, options, max_bytes, scratch)
        _map(runner, source, task, given, writes, scratch)
    return 0


def _map(
    runner: Runner, source: InputTable, task: Task, given: dict[str, Any], writes: str, scratch: str
) -> None:
    target, overwrite = given["output_file"], given["overwrite"]
    job = TableJob(source, task, given["column_prefix"], given["error_column"])
    for name in source.table.columns:
        if f"{{{name}}}" in (given["system"] or ""):
            raise ConfigError(f"--system is the same for every row. Put {{{name}}} in --prompt.")
    # Whatever cannot be read is found now, and not after a night's work.
    total = sum(1 for _ in (job.lines() if writes == "parquet" else source.table.rows()))
    progress = os.path.join(scratch, "progress") if is_pipe(target) else f"{target}.progress"
    with OutputFile(progress, job_key(runner.config, runner.options), overwrite) as output:
        output.name = "Standard output" if target == "-" else target
        output.can_resume = not is_pipe(target)
        lines = output.skip_finished(job.lines(), job.still_holds, may_end_sooner=True)
        if not (is_pipe(target) or overwrite or output.first_answer) and os.path.exists(target):
            raise output.refusal(f"it exists, and no earlier run has left answers in {progress}")
        with saying_how_to_go_on(output, total, overwrite):
            runner.run(lines, total, output, partial(job.answerer, output))
            tally = output.tally
            if tally.rows and tally.errors == tally.rows:
                raise ConfigError(
                    f"All {tally.rows} rows failed, so no table is written.{tally.commonest_cause}"
                )
            if not output.awaits_replacement:
                write_table(source, job.results(progress), target, writes)
    if job.cut_replies:
        logger.warning("%d replies were cut off by --max-tokens.", job.cut_replies)
    report(output)


def _with_steady_memory(config: EngineConfig) -> EngineConfig:
    """Rows seldom share more than their opening, so caching them all would only fill memory."""
    if config.kv_cache_memory_bytes or config.num_gpu_blocks_override:
        return config
    return msgspec.structs.replace(config, most_idle_pages=_IDLE_TOKENS // config.block_size)


def _task(given: dict[str, Any]) -> Task:
    if (given["prompt"] is None) == (given["embed"] is None):
        raise ConfigError('map needs one of --prompt "... {column} ..." and --embed COLUMN.')
    request = given["request"] or {}
    if given["embed"] is not None:
        _refuse_given(_FOR_PROMPT, given, "--embed")
        return Embed(given["embed"], given["truncate"], request)
    _refuse_given(_FOR_EMBED, given, "--prompt")
    choices, schema = given["choice"], given["json_schema"]
    if choices is not None and schema is not None:
        raise ConfigError("--choice and --json-schema each constrain the reply. Give one.")
    if choices is not None and len(choices) < 2:
        raise ConfigError("--choice takes two or more words, as in --choice positive negative.")
    sampling = given["temperature"], given["max_tokens"]
    return Generate(Prompt(given["prompt"]), given["system"], choices, schema, *sampling, request)


def _refuse_given(flags: list[Flag], given: dict[str, Any], what: str) -> None:
    for flag in flags:
        if given[flag.name] != flag.default:
            raise ConfigError(f"{spelled(flag.name)} does not apply to {what}.")
