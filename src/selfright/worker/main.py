"""The worker process: `python -m selfright.worker.main SOCKET_FD PROGRESS_FD [KEPT_FD ...]`.

It lives exactly as long as its socket. NumPy and the model code are imported only once a thread
is watching that socket, and while the front end is still working out what to send.
"""

from __future__ import annotations

import faulthandler
import gc
import logging
import signal
import sys
import time
from importlib.util import find_spec
from typing import TYPE_CHECKING, NoReturn

from selfright.protocol.messages import (
    Abort,
    Fault,
    LeaderAddress,
    Loading,
    Ready,
    ResetPrefixCache,
    Start,
    Stop,
    Submit,
    ToWorker,
    WeightsDigest,
)
from selfright.protocol.progress import ProgressPage
from selfright.system.installation import pin_modules
from selfright.worker.link import Link, exit_now

if TYPE_CHECKING:
    from selfright.worker.loop import StepLoop

# How long phases that cannot advance the progress counter may take, on a cold, slow disk.
_IMPORT_SECONDS = 120.0
_PLAN_SECONDS = 300.0
_READ_SECONDS = 60.0  # between two reports of bytes loaded
_VOCABULARY_SECONDS = 60.0  # before the first grammar
_GRAMMAR_POLL_SECONDS = 0.002
_REPORT_SECONDS = 0.1
IDLE_SECONDS = 2.0  # after which scratch memory is given back


def _start(
    link: Link, progress: ProgressPage, kept_fds: tuple[int, ...]
) -> tuple[StepLoop, list[ToWorker]]:
    progress.enter("importing its modules", _IMPORT_SECONDS)
    from selfright.worker.execution.embeddings import supplied_width
    from selfright.worker.start import keeping, ranks, startup
    from selfright.worker.start.plan import make_plan

    # Whichever back end runs. A GPU host may run from the sources, with no C++ build.
    if find_spec("selfright.backends.cpu._native"):
        from selfright.backends.cpu import native

        native.module.note_signal_senders(progress.fd)
    progress.enter("waiting for its options", _IMPORT_SECONDS)
    start, *early = link.receive(None)
    if not isinstance(start, Start):
        raise TypeError(f"The first message to a worker must be Start, not {type(start).__name__}.")
    progress.enter("choosing its CPUs and device", _IMPORT_SECONDS)
    site, notes = ranks.bind_resources(start, progress, *kept_fds)

    def await_leader(seconds: float) -> LeaderAddress | None:
        received = [*early, *link.receive(0 if early else seconds)]
        early.clear()  # only a follower listens, and nothing else is ever sent to it
        return next((message for message in received if isinstance(message, LeaderAddress)), None)

    site, member = ranks.join(start, site, link.send, await_leader)
    progress.enter("checking the model and memory", _PLAN_SECONDS)
    plan = make_plan(start.config, start.settled, site)
    weight_files = plan.checkpoint.weight_files  # before they are read
    whole = plan.target.whole or plan.target.model
    width = supplied_width(whole) if start.config.enable_prompt_embeds else 0
    last_report = 0.0

    def report(done: int, total: int) -> None:
        nonlocal last_report
        progress.advance()
        if done == total or time.monotonic() - last_report > _REPORT_SECONDS:
            last_report = time.monotonic()
            link.send(Loading(done, total))

    if plan.settled:
        progress.enter("loading weights", _READ_SECONDS)
    loop = startup.load(plan, report, member)
    assert plan.settled is not None
    progress.enter("warming up")
    if fault := startup.warm_up(
        loop, briefly=bool(start.settled) and start.config.backend == "cpu"
    ):
        link.fail(fault)
    checkpoint, model = plan.checkpoint, plan.target.model
    link.send(
        Ready(
            plan.settled,
            loop.vocab_size,
            plan.notes + notes + keeping.notes(start.config, plan.target),
            checkpoint.config,
            checkpoint.generation_config,
            loop.pooling_tasks,
            encoder=bool(model.pooler and model.pooler.spec.encoder),
            image_geometry=plan.target.image_geometry,
            sound_geometry=plan.target.sound_geometry,
            supplied_width=width,
            weight_files=weight_files,
            encoder_limits=plan.target.encoder_limits,
        )
    )
    pin_modules()
    return loop, early


def _serve(
    loop: StepLoop, link: Link, progress: ProgressPage, messages: list[ToWorker]
) -> NoReturn:
    phase = "", 0.0

    def enter(name: str, allowance: float = 0.0) -> None:
        nonlocal phase
        if (name, allowance) != phase:
            phase = name, allowance
            progress.enter(name, allowance)

    while True:
        aborted = False
        for message in messages:
            if isinstance(message, Submit):
                loop.submit(message.sequences)
            elif isinstance(message, Abort):
                loop.abort(message.ids)
                aborted = True
            elif isinstance(message, ResetPrefixCache):
                loop.reset_prefix_cache(message.resets)
            elif isinstance(message, WeightsDigest) and loop.runner.adapters:
                loop.runner.adapters.note_weights(message.digest)
            elif isinstance(message, Stop):
                loop.close()
                exit_now(0)
        loop.collect_grammars()
        if loop.runnable or aborted:
            enter("running a step")
            link.send(loop.step())
        if loop.runnable:
            messages = link.receive(0)
        elif loop.busy:
            enter("compiling a grammar", _VOCABULARY_SECONDS + loop.grammars.longest_wait)
            messages = link.receive(_GRAMMAR_POLL_SECONDS)
        else:
            enter("idle")
            if not (messages := link.receive(IDLE_SECONDS)):
                _release_scratch(loop)
                messages = link.receive(None)


def _release_scratch(loop: StepLoop) -> None:
    if native := sys.modules.get("selfright.backends.cpu.native"):
        loop.step()  # it cancels any encoder's pass that a failed sequence has left paused
        native.module.release_scratch()


def _print_log() -> None:
    """Bare messages: the front end logs each line that a worker prints."""
    logger = logging.getLogger("selfright")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main(socket_fd: int, progress_fd: int, *kept_fds: int) -> NoReturn:
    faulthandler.enable()
    _print_log()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the front end's to handle
    sys.setswitchinterval(0.0005)  # a step that returns from the kernels must not queue for the GIL
    link, progress = Link(socket_fd), ProgressPage(progress_fd)
    try:
        loop, early = _start(link, progress, kept_fds)
        gc.freeze()  # what start-up made lives on, and no collection need walk it again
        _serve(loop, link, progress, early)
    except BaseException as error:
        link.fail(Fault.of(error))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
