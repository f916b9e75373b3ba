"""Why a worker died, in words that say what happened and what to do."""

from __future__ import annotations

import signal
import textwrap
from dataclasses import dataclass

from selfright.frontend.processes.interface import ExitReport
from selfright.protocol.errors import (
    CheckpointError,
    ConfigError,
    EngineDeadError,
    RankLostError,
    SelfrightError,
    UpgradedError,
)
from selfright.protocol.messages import Fault

# The signals that a process's own faults raise. Any other was sent to it.
_CRASH_SIGNALS = frozenset(
    {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}
)
_REFUSALS = {error.__name__: error for error in (ConfigError, CheckpointError)}

_REPORT = "report it with this log and the output of `selfright doctor MODEL --json`."
_BUG = f"This is probably a fault in Selfright or in a plugin: {_REPORT}"
_USE_LESS_MEMORY = (
    "Give it more memory, or use less: lower --kv-cache-memory-bytes, --max-model-len or "
    "--max-num-batched-tokens, or pass --quantization int8."
)
_FIND_THE_SENDER = (
    "The signal came from outside Selfright: look for an operator, a process manager or a "
    "memory watchdog such as systemd-oomd."
)
_CHECK_THE_NODES = "Check the cluster's nodes, and the network between them."
_EXCEPTION_ADVICE = {
    "MemoryError": _USE_LESS_MEMORY,
    "OutOfMemoryError": "The GPU's memory ran out: lower --gpu-memory-utilization or "
    "--max-num-batched-tokens, or stop whatever else uses that GPU.",
    RankLostError.__name__: "Check that rank's host and the network to it. If it is only slow, "
    "raise SELFRIGHT_RANK_TIMEOUT.",
    **dict.fromkeys(_REFUSALS, "Its files or its host have changed since the engine started."),
}
_SIGNAL_ADVICE: dict[int, str] = {
    signal.SIGILL: "This CPU may lack an instruction that it advertises: try SELFRIGHT_ISA=avx2 "
    f"or SELFRIGHT_ISA=portable, and {_REPORT}",
    signal.SIGBUS: "A mapped file may have been cut short or become unreadable: check the "
    "checkpoint's files and the disk that holds them.",
    signal.SIGSYS: "A seccomp filter forbade one of its system calls: have the filter return an "
    "error in place of killing the process.",
    signal.SIGXCPU: "It used up its CPU time: raise the limit (ulimit -t).",
}


@dataclass(frozen=True)
class Death:
    summary: str  # one sentence: how it died, in which phase and operation
    advice: str
    fault: Fault | None = None
    last_output: tuple[str, ...] = ()
    suspects: tuple[int, ...] | None = None  # those in its step; None if the cause was outside it
    out_of_memory: bool = False

    @property
    def evidence(self) -> str:
        lines = []
        if self.last_output:
            lines += ["The worker's last output:", *(f"  {line}" for line in self.last_output)]
        if self.fault and self.fault.traceback:
            lines.append(self.fault.traceback.rstrip())
        return "".join(f"{line}\n" for line in lines)

    @property
    def report(self) -> str:
        """The evidence comes first, because the end of a log is what gets read and pasted."""
        return f"{self.evidence}{self.summary}\n{self.advice}"

    def as_failed_start(self) -> SelfrightError:
        if self.fault and self.fault.type in _REFUSALS:  # its message needs no more context
            return _REFUSALS[self.fault.type](self.fault.message)
        return EngineDeadError(f"The engine could not start.\n{self.report}")


def exited(who: str, exit_report: ExitReport, fault: Fault | None) -> Death:
    """For a worker that has disconnected, or has sent `fault` before exiting."""
    if fault:
        detail = f": {textwrap.shorten(fault.message, 600)}" if fault.message.strip() else ""
        advice = _EXCEPTION_ADVICE.get(fault.type, _BUG)
        from_outside = fault.type == RankLostError.__name__
        return _death(who, exit_report, f"raised {fault.type}", advice, detail, fault, from_outside)
    if exit_report.lost:
        return Death(f"{who} was lost: {exit_report.lost.rstrip('.')}.", _CHECK_THE_NODES)
    if exit_report.status is None:
        return _death(who, exit_report, "closed its socket", _BUG)
    if exit_report.status >= 0:
        return _death(who, exit_report, f"exited with status {exit_report.status}", _BUG)
    return _signalled(who, exit_report, -exit_report.status)


def froze(who: str, exit_report: ExitReport, stopped: bool, still_seconds: float) -> Death:
    if exit_report.lost:
        return exited(who, exit_report, None)
    detail = f": it made no progress for {still_seconds:.1f} s"
    if stopped:
        how = "was frozen by a stop signal (SIGSTOP)"
        return _death(who, exit_report, how, _FIND_THE_SENDER, detail, from_outside=True)
    advice = (
        "If this host swaps or its disk stalls, raise SELFRIGHT_FREEZE_TIMEOUT. "
        f"Otherwise {_REPORT}"
    )
    return _death(who, exit_report, "froze", advice, detail)


def not_launched(who: str, error: BaseException) -> Death:
    advice = "Check the limits on memory, processes and open files."
    foreseen = isinstance(error, OSError | SelfrightError)
    fault = Fault(type(error).__name__, str(error)) if foreseen else Fault.of(error)
    summary = f"{who} could not be started: {str(error).rstrip('.')}."
    if isinstance(error, UpgradedError):
        return Death(summary, "After an upgrade, reload at once.", fault)
    return Death(summary, advice if isinstance(error, OSError) else _CHECK_THE_NODES, fault)


def _signalled(who: str, exit_report: ExitReport, number: int) -> Death:
    if exit_report.memory_limit:
        how = "ran out of memory and was killed by the kernel's OOM killer (SIGKILL)"
        return _death(
            who, exit_report, how, _USE_LESS_MEMORY, f": the limit is {exit_report.memory_limit}"
        )
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    if sender := exit_report.signal_sender:
        how = f"was killed by {name} from " + (f"pid {sender}" if sender > 0 else "another process")
        return _death(who, exit_report, how, _FIND_THE_SENDER, from_outside=True)
    from_outside = number not in _CRASH_SIGNALS
    advice = _SIGNAL_ADVICE.get(number, _FIND_THE_SENDER if from_outside else _BUG)
    return _death(who, exit_report, f"was killed by {name}", advice, from_outside=from_outside)


def _death(
    who: str,
    exit_report: ExitReport,
    how: str,
    advice: str,
    detail: str = "",
    fault: Fault | None = None,
    from_outside: bool = False,
) -> Death:
    place = f"while {exit_report.phase or 'starting'}"
    if exit_report.operation:
        place += f", in operation {exit_report.operation}"
    summary = f"{who} {how} {place}{detail}".rstrip(".") + "."
    return Death(
        summary,
        advice,
        fault,
        exit_report.last_output,
        None if from_outside else exit_report.running,
        advice is _USE_LESS_MEMORY,
    )
