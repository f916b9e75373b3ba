"""`selfright doctor`: what a start would find, without loading anything.

It takes the options of `selfright serve`, so a failing command can be checked as it stands.
"""

from __future__ import annotations

import json
import os
import platform
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from selfright import __version__
from selfright.arguments import values
from selfright.arguments.flags import Flag
from selfright.arguments.parser import parse_command_line
from selfright.backends import create_backend
from selfright.backends.device import why_not_cuda
from selfright.backends.interface import BackendOptions
from selfright.cli.serve import server_options
from selfright.cli.served_models import check_adapters
from selfright.frontend.requests.generation_config import check_options
from selfright.models.registry import check_architecture, read_checkpoint
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError, SelfrightError
from selfright.server.http.listener import listen, tls_context
from selfright.server.options import FLAGS, ServerOptions
from selfright.system import host
from selfright.system.host import format_bytes
from selfright.text.chat.reply import ChatFormat
from selfright.text.tokenization.tokenizer import Tokenizer
from selfright.weights.files.layout import weight_files
from selfright.weights.hub.resolution import resolve, resolve_model
from selfright.worker.start.plan import Plan, make_plan

_JSON = Flag("json", values.switch, False, "print the findings as JSON, for a bug report")


@dataclass
class Finding:
    name: str
    ok: bool = True
    detail: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


class Report:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    @contextmanager
    def check(self, name: str) -> Iterator[Finding]:
        """A refusal inside the block becomes its finding, and the other checks go on."""
        finding = Finding(name)
        self.findings.append(finding)
        try:
            yield finding
        except SelfrightError as error:
            finding.ok, finding.detail = False, str(error)

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings)

    def as_json(self) -> str:
        checks = {f.name: {"ok": f.ok, "detail": f.detail, **f.facts} for f in self.findings}
        return json.dumps({"ok": self.ok, "checks": checks}, indent=2)

    def as_text(self) -> str:
        """Problems come last, where they will be read."""
        return "\n".join(
            textwrap.fill(
                finding.detail,
                100,
                initial_indent=f"{'ok' if finding.ok else 'PROBLEM':8}{finding.name:14}",
                subsequent_indent=" " * 22,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for finding in sorted(self.findings, key=lambda finding: not finding.ok)
        )


def main(argv: list[str]) -> int:
    purpose = "Check this host, and whether a model fits it, without loading anything."
    args, given = parse_command_line(argv, "selfright doctor", purpose, [*FLAGS, _JSON])
    as_json = given.pop("json")
    has_model, args.model = bool(args.model), args.model or "none"
    report = Report()
    with report.check("selfright") as finding:
        python, system = platform.python_version(), platform.platform()
        finding.detail = f"{__version__} on Python {python}, {system}"
        finding.facts = {"version": __version__, "python": python, "platform": system}
        config = args.create_engine_config()
        options = server_options(given)
        check_adapters(config, options)
        if options.models or options.models_dir:
            raise ConfigError("doctor checks one model: name it, without --models or --models-dir.")
        check_options(config)
    if report.ok:
        _check_host(report, config, options)
        if has_model:
            _check_model(report, config, options)
    print(report.as_json() if as_json else report.as_text())
    return 0 if report.ok else 1


def _check_host(report: Report, config: EngineConfig, options: ServerOptions) -> None:
    with report.check("kernels") as finding:
        finding.detail = create_backend(config.backend, BackendOptions()).isa
        finding.facts = {"isa": finding.detail, "backend": config.backend}
        if config.backend != "cuda":
            finding.detail += f", on the CPU: {why_not_cuda() or 'the GPU was not chosen'}"
    with report.check("threads") as finding:
        budget = host.cpu_budget()
        threads = host.Limit(config.threads, config.threads_source) if config.threads else budget
        finding.detail = f"{threads.value}, set by {threads.source}"
        if threads.value > budget.value:
            finding.detail += f". Only {budget.value} can be kept busy, because of {budget.source}"
        finding.facts = {"count": threads.value, "source": threads.source}
    with report.check("memory") as finding:
        limit, available = host.memory_limit(), host.memory_available()
        finding.detail = f"{format_bytes(limit.value)}, set by {limit.source}"
        if available is not None and available < limit.value:
            finding.detail += f"; {format_bytes(available)} is free now"
        finding.facts = {
            "limit_bytes": limit.value,
            "source": limit.source,
            "free_bytes": available,
        }
    with report.check("port") as finding:
        tls_context(options)
        listen(options.host, options.port).close()
        finding.detail = f"{options.port} is free on {options.host}"


def _check_model(report: Report, config: EngineConfig, options: ServerOptions) -> None:
    checkpoint = None
    with report.check("files") as finding:
        path = resolve(config.model, config.revision, config.download_dir, weights=False)
        absent = _absent_weights(config, path)
        if not absent:  # nothing is downloaded, but a start asks more of a cached copy
            resolve_model(config)
        config = replace(config, model=str(path))
        checkpoint = read_checkpoint(
            path, "dummy" if absent else config.load_format, config.hf_overrides
        )
        finding.facts = {"path": str(path)}
        checkpoint.check_files()
        check_options(config)
        finding.detail = f"{path}: {absent or 'complete'}"
    if checkpoint is None:
        return
    if absent or not finding.ok:  # the config alone says how much memory the weights will need
        config = replace(config, load_format="dummy")

    if not config.skip_tokenizer_init and (config.tokenizer or path.suffix != ".json"):
        with report.check("tokenizer") as finding:
            source = resolve(config.tokenizer or path, None, config.download_dir, weights=False)
            tokenizer = Tokenizer.load(str(source), config.chat_template)
            chat = "a chat template" if tokenizer.chat_template else "no chat template"
            finding.detail = f"{tokenizer.vocab_limit:,} tokens, and {chat}"
            plugins = (options.tool_parser_plugin, options.reasoning_parser_plugin)
            parsers = ChatFormat(
                tokenizer, options.tool_call_parser, options.reasoning_parser, plugins
            )
            if tokenizer.chat_template:
                finding.detail += f". {parsers.description}"
    with report.check("architecture") as finding:
        family = check_architecture(checkpoint, config)
        named = checkpoint.config.get("architectures") or [checkpoint.config.get("model_type")]
        finding.detail = f"{named[0]}, run by {family}"
    if finding.ok:
        with report.check("fit") as finding:
            _describe(make_plan(_with_local_draft(config)), finding)


def _absent_weights(config: EngineConfig, path: Path) -> str | None:
    """Why there are no weights to check, where that is no fault."""
    if config.load_format == "dummy":
        return "the weights will be random"
    if path.suffix == ".json":
        return "only a config"
    if path.is_dir() and not os.path.exists(config.model):
        files = weight_files(path, config.load_format)
        if not files or not all(file.exists() for file in files):
            return "the weights are still to be downloaded"
    return None


def _with_local_draft(config: EngineConfig) -> EngineConfig:
    if config.speculative is None or config.speculative.model is None:
        return config
    weights = config.load_format != "dummy"
    draft = resolve(config.speculative.model, None, config.download_dir, weights)
    return replace(config, speculative=replace(config.speculative, model=str(draft)))


def _describe(plan: Plan, finding: Finding) -> None:
    needs, settled = plan.needs, plan.settled
    finding.facts = asdict(needs) | {
        "ranks": plan.site.slots,
        "threads_per_rank": plan.cpus.value,
        "context": plan.context,
        "cache_bytes_per_token": needs.page_bytes // needs.page_size,
        "need_bytes": needs.total(plan.context),
        "fitted_context": settled and settled.max_model_len,
        "cache_tokens": settled and settled.pages * needs.page_size,
    }
    need = (
        f"One sequence of {plan.context:,} tokens needs {format_bytes(needs.total(plan.context))} "
        "in all."
    )
    if plan.config.distributed_executor_backend == "ray":
        need += " That is with every rank on this host: the Ray cluster was not asked."
    if plan.refusal:
        raise ConfigError(f"{need} {plan.refusal}")
    finding.detail = " ".join([need, *plan.notes])
