"""Put on PYTHONPATH by the fault tests. It makes a worker's back end misbehave.

A request asks for a fault with its prompt: MARK three times, then the fault's place in KINDS. The
JSON file that FAULT_FILE names, which is read afresh each time, may ask for more:

    load, run      a kind of fault or "hold", while loading or in every step (the warm-up too)
    hold_at        a position at which a step lasts, making progress, until the file changes
    step_seconds   time added to every step
"""

import ctypes
import json
import os
import resource
import sys
import time

MARK = 499
KINDS = ("segfault", "abort", "exception", "exit", "hang", "slow", "fail_decode", "refuse_memory")
SLOW_SECONDS = 4


class KernelMissingError(RuntimeError):
    pass


def misbehave(kind, progress):
    progress.operation = "layers.1.faulty"
    print(f"about to inject: {kind}", flush=True)
    if kind == "segfault":
        ctypes.string_at(8)
    elif kind == "abort":
        os.abort()
    elif kind == "exception":
        try:
            {}["causal_conv"]
        except KeyError as error:
            raise KernelMissingError("causal_conv has no kernel for this device") from error
    elif kind == "exit":
        os._exit(7)
    elif kind == "hang":
        time.sleep(3600)
    elif kind == "slow":
        for _ in range(SLOW_SECONDS * 10):
            time.sleep(0.1)
            progress.advance()
    elif kind == "refuse_memory":
        bytearray(1 << 60)


def setting(name, default=None):
    with open(os.environ["FAULT_FILE"]) as file:
        return json.load(file).get(name, default)


def hold(name, reached, progress):
    """Leaves a file beside the settings to say that it is holding."""
    while reached(setting(name)):
        open(os.environ["FAULT_FILE"] + ".held", "w").close()
        time.sleep(0.02)
        progress.advance()


def misbehave_at(moment, progress):
    hold(moment, lambda kind: kind == "hold", progress)
    if kind := setting(moment):
        misbehave(kind, progress)


class Faulty:
    """Stands for a back end, or for one of its programs."""

    def __init__(self, real, progress):
        self._real = real
        self._progress = progress
        self._doomed_pages = set()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def record(self, *arguments, **options):
        return Faulty(self._real.record(*arguments, **options), self._progress)

    def load(self, *arguments, **options):
        misbehave_at("load", self._progress)
        return self._real.load(*arguments, **options)

    def run(self, batch):
        misbehave_at("run", self._progress)
        hold("hold_at", lambda at: at is not None and batch.computed.max() >= at, self._progress)
        time.sleep(setting("step_seconds", 0))
        if self._doomed_pages & set(batch.pages[:, 0].tolist()):
            misbehave("segfault", self._progress)
        tokens = batch.tokens.tolist()
        for at in range(3, len(tokens)):
            if tokens[at - 3 : at] == [MARK] * 3 and tokens[at] < len(KINDS):
                if (
                    KINDS[tokens[at]] == "fail_decode"
                ):  # its prompt gets through; its next step won't
                    owner = batch.row_starts.searchsorted(at, side="right") - 1
                    self._doomed_pages.add(int(batch.pages[owner, 0]))
                else:
                    misbehave(KINDS[tokens[at]], self._progress)
        return self._real.run(batch)


if "selfright.engine.worker" in sys.orig_argv:
    from selfright import backends

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    create_real = backends.create_backend
    backends.create_backend = lambda name, options: Faulty(
        create_real(name, options), options.progress
    )
