"""Put on PYTHONPATH by the fault tests. It makes a worker's back end misbehave.

A request asks for a fault with its prompt: MARK three times, then the fault's place in KINDS. The
JSON file that FAULT_FILE names, which is read afresh each time, may ask for more:

    load, run      a kind of fault or "hold", while loading or in every step (the warm-up too)
    serve          a kind of fault in every step after the warm-up
    hold_at        a position at which a step lasts, making progress, until the file changes
    spare_leader   only the other ranks of a group heed a prompt's fault
    on_arrival     a prompt's fault strikes as the worker takes it in, between steps
    step_seconds   time added to every step

With FORBID_CALLS set, both processes run under a seccomp filter like a strict container's.
With SHARE_ONE_GPU set, all ranks run on the first GPU.
"""

import ctypes
import json
import os
import platform
import resource
import struct
import sys
import time

MARK = 499
KINDS = ("segfault", "abort", "exception", "exit", "hang", "slow", "fail_decode", "refuse_memory")
SLOW_SECONDS = 4
# madvise, sched_setaffinity, sched_getaffinity, mbind, set_mempolicy, get_mempolicy, migrate_pages
OPTIONAL_CALLS = {
    "x86_64": (28, 203, 204, 237, 238, 239, 256),
    "aarch64": (233, 122, 123, 235, 237, 236, 238),
}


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
        if self._progress.phase == "running a step":
            misbehave_at("serve", self._progress)
        hold("hold_at", lambda at: at is not None and batch.computed.max() >= at, self._progress)
        time.sleep(setting("step_seconds", 0))
        if self._doomed_pages & set(batch.pages[:, :1].ravel().tolist()):
            misbehave("segfault", self._progress)
        spared = setting("spare_leader") and self._progress.running  # only a leader lists them
        tokens = [] if spared else batch.tokens.tolist()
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


def misbehave_on_arrival(loop_class):
    submit = loop_class.submit

    def faulty_submit(loop, specs):
        for spec in specs:
            if spec.prompt[1:4] == [MARK] * 3:
                misbehave(KINDS[spec.prompt[4]], loop._progress)
        submit(loop, specs)

    loop_class.submit = faulty_submit


def forbid(numbers):
    """From here on, these system calls fail with EPERM in this process and its children."""
    program = [(0x20, 0, 0, 0)]  # load the call's number
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50001)]  # if it is this one, EPERM
    program.append((0x06, 0, 0, 0x7FFF0000))  # allow
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    prctl = ctypes.CDLL(None).prctl
    no_new_privileges, set_seccomp = 38, 22
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(code))) == 0


if "FORBID_CALLS" in os.environ:
    forbid(OPTIONAL_CALLS[platform.machine()])

if "selfright.worker.main" in sys.orig_argv:
    from selfright import backends

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    create_real = backends.create_backend
    backends.create_backend = lambda name, options: Faulty(
        create_real(name, options), options.progress
    )
    if "SHARE_ONE_GPU" in os.environ:
        from selfright.backends import device

        # NCCL refuses two ranks on one GPU, unless it takes them to be on two hosts.
        os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_IB_DISABLE="1")
        use_gpu = device.use_gpu
        device.use_gpu = lambda *_: use_gpu()
    if setting("on_arrival"):
        from selfright.worker.loop import StepLoop

        misbehave_on_arrival(StepLoop)
