"""Why a worker died, in words that say what happened and what to do."""

from __future__ import annotations

import signal
import textwrap
import time
from dataclasses import dataclass

from selfright import host
from selfright.errors import CheckpointError, ConfigError, EngineDeadError, SelfrightError
from selfright.frontend.launcher import WorkerProcess
from selfright.messages import Fault

# What a process brings upon itself. Any other signal was sent to it.
_CRASH_SIGNALS = frozenset(
    {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}
)
_EXIT_SECONDS = 2.0  # from its hanging up, or its last words, to its exit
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
    last_output: list[str]
    fault: Fault | None
    suspects: list[int]  # the sequences that it was working on; none if it was killed from outside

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
        if self.fault and self.fault.type in _REFUSALS:  # its message is already the whole story
            return _REFUSALS[self.fault.type](self.fault.message)
        return EngineDeadError(f"The engine could not start.\n{self.report}")


def examine_exit(worker: WorkerProcess, fault: Fault | None) -> Death:
    """For a worker that has hung up, or has sent `fault` as its last words."""
    status = worker.end(_EXIT_SECONDS)
    if fault:
        advice = _USE_LESS_MEMORY if fault.type == "MemoryError" else _BUG
        if fault.type in _REFUSALS:
            advice = "Its files or its host have changed since the engine started."
        detail = f": {textwrap.shorten(fault.message, 600)}" if fault.message.strip() else ""
        return _death(worker, f"raised {fault.type}", advice, detail, fault)
    if status is None:
        return _death(worker, "closed its socket", _BUG)
    if status >= 0:
        return _death(worker, f"exited with status {status}", _BUG)
    return _examine_signal(worker, -status)


def examine_freeze(worker: WorkerProcess, still_seconds: float) -> Death:
    stopped = worker.is_stopped
    worker.end()
    detail = f": it made no progress for {still_seconds:.1f} s"
    if stopped:
        how = "was frozen by a stop signal (SIGSTOP)"
        return _death(worker, how, _FIND_THE_SENDER, detail, from_outside=True)
    advice = (
        "If this host swaps or its disk stalls, raise SELFRIGHT_FREEZE_TIMEOUT. "
        f"Otherwise {_REPORT}"
    )
    return _death(worker, "froze", advice, detail)


def _examine_signal(worker: WorkerProcess, number: int) -> Death:
    if number == signal.SIGKILL and worker.oom_killer_struck:
        limit = host.memory_limit()
        detail = f": the limit is {host.format_bytes(limit.value)}, set by {limit.source}"
        how = "ran out of memory and was killed by the kernel's OOM killer (SIGKILL)"
        return _death(worker, how, _USE_LESS_MEMORY, detail)
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    if sender := worker.progress.signal_sender:
        how = f"was killed by {name} from " + (f"pid {sender}" if sender > 0 else "another process")
        return _death(worker, how, _FIND_THE_SENDER, from_outside=True)
    from_outside = number not in _CRASH_SIGNALS
    advice = _SIGNAL_ADVICE.get(number, _FIND_THE_SENDER if from_outside else _BUG)
    return _death(worker, f"was killed by {name}", advice, from_outside=from_outside)


def _death(
    worker: WorkerProcess,
    how: str,
    advice: str,
    detail: str = "",
    fault: Fault | None = None,
    from_outside: bool = False,
) -> Death:
    page = worker.progress
    place = f"while {page.phase or 'starting'}"
    if page.operation:
        place += f", in operation {page.operation}"
    age = time.monotonic() - worker.started_at
    summary = f"The worker (pid {worker.pid}, {age:.1f} s old) {how} {place}{detail}"
    return Death(
        summary.rstrip(".") + ".",
        advice,
        list(worker.last_output),
        fault,
        [] if from_outside else page.running,
    )
