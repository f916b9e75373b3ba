"""Tries a grammar before any worker sees it.

llguidance releases the GIL but cannot be interrupted, so a large grammar is tried in a child
process, which runs this module and is killed when it has used its time.
"""

from __future__ import annotations

import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from selfright.children import child_environment, module_command
from selfright.text.grammar.gbnf import gbnf_to_lark
from selfright.text.grammar.limits import SCHEMA_LIMITS

# Wide enough for 2,048 tools or an enum that fills the largest schema. The worker uses the same.
LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=10_000_000,
    step_max_items=500_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)
_SMALL = 16 << 10  # characters; llguidance's own budgets end the work on such a grammar quickly
_REMEMBERED = 4096
# The limit counts the child's CPU time: it yields to the streams, so on a busy server it gets about
# a tenth of a core, and a valid schema must not be refused for that. This bounds the wait.
_WALL_TIME_FACTOR = 12
_REFUSED = 3  # the child's exit status when its output is a reason, not a result

_verdicts: OrderedDict[bytes, str] = OrderedDict()
_verdicts_lock = threading.Lock()


def find_problem(source: str) -> str:
    """Why llguidance cannot enforce this source, or the empty string."""
    key = hashlib.sha256(source.encode()).digest()
    with _verdicts_lock:
        if key in _verdicts:
            _verdicts.move_to_end(key)
            return _verdicts[key]
    try:
        problem = _run("problem", source)
    except ValueError as error:  # not remembered: it may have run out of time on a busy host
        return str(error)
    with _verdicts_lock:
        _verdicts[key] = problem
        if len(_verdicts) > _REMEMBERED:
            _verdicts.popitem(last=False)
    return problem


def convert_gbnf(grammar: str) -> str:
    """Lark for a GBNF grammar. Raises ValueError."""
    return _run("gbnf", grammar)


def problem_with(vocabulary: LLTokenizer, source: str) -> str:
    """Compiles the source as a worker will, and asks it for a first token."""
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LIMITS)
    if matcher.is_error():
        return matcher.get_error()[:1000]
    # A warning means that something would not be enforced, so it counts as much as an error.
    if warnings := matcher.get_grammar_warnings():
        return " ".join(warnings)[:1000]
    matcher.compute_bitmask()
    if not matcher.is_error():
        return ""
    reason = matcher.get_error().strip().partition("\n")[0]
    return "no text satisfies it" if "NoExtension" in reason else reason[:1000]


def _problem(source: str) -> str:
    problem = problem_with(_single_bytes(), source)
    if not problem:
        return ""
    _, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
    if not messages:
        return problem
    # Special tokens cannot be judged without the model's vocabulary: see compiler.py.
    return " ".join(text for text in messages if "no tokenizer" not in text)[:1000]


@cache
def _single_bytes() -> LLTokenizer:
    return LLTokenizer("byte")


_JOBS: dict[str, Callable[[str], str]] = {"problem": _problem, "gbnf": gbnf_to_lark}


def _run(job: str, text: str) -> str:
    if len(text) <= _SMALL:
        return _JOBS[job](text)
    seconds = SCHEMA_LIMITS.seconds
    too_slow = ValueError(f"it did not compile within {seconds:g} s (--schema-compile-timeout)")
    try:
        child = subprocess.run(
            module_command(__name__, job, os.getpid(), seconds),
            env=child_environment(),
            input=text.encode(),
            capture_output=True,
            timeout=_WALL_TIME_FACTOR * seconds,
        )
    except subprocess.TimeoutExpired:
        raise too_slow from None
    if child.returncode == -signal.SIGPROF:
        raise too_slow
    if child.returncode == 0:
        return child.stdout.decode()
    if child.returncode == _REFUSED:
        raise ValueError(child.stdout.decode())
    last_words = child.stderr.decode(errors="replace").strip()[-300:]
    raise ValueError(f"its compiler died with status {child.returncode}: {last_words}")


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _main(job: str, parent: str, seconds: str) -> int:
    os.nice(10)  # streams come first
    signal.setitimer(signal.ITIMER_PROF, float(seconds))  # unhandled, its signal ends the process
    threading.Thread(target=_exit_with, args=(int(parent),), daemon=True).start()
    try:
        result, status = _JOBS[job](sys.stdin.buffer.read().decode()), 0
    except ValueError as error:
        result, status = str(error), _REFUSED
    sys.stdout.buffer.write(result.encode())
    return status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
