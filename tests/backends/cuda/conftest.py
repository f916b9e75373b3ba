"""Without a GPU, the kernels run under Triton's interpreter, which is chosen at its import."""

import os
from dataclasses import replace

import pytest

from selfright.backends.device import why_not_cuda
from tests.support.wide import WIDE


def spare_the_interpreter_idle_work():
    """Most of its time goes to two things that change no result."""
    from triton.runtime import interpreter

    # It checks integer sums for overflow, and then drops the verdict unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at each call of a helper. Once a launch for each module will do.
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


if why_not_cuda():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("TRITON_INTERPRET") == "1":
    spare_the_interpreter_idle_work()


@pytest.fixture(autouse=True)
def few_idle_programs(monkeypatch):
    """Attention launches enough programs to fill a GPU, and the interpreter starts each in turn."""
    if os.environ.get("TRITON_INTERPRET") == "1" and not WIDE:
        monkeypatch.setattr("selfright.backends.cuda.attention.ENOUGH_PROGRAMS", 32)
