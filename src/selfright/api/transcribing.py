"""Transcribes recordings for LLM and the command line. Short ones run side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from selfright.api.progress_bar import UseTqdm, open_bar
from selfright.frontend.transcription.job import ROUND_SIZE, Transcription
from selfright.frontend.transcription.options import TranscriptionOptions
from selfright.outputs import Transcript

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine
    from selfright.frontend.requests.request import Request


def transcribe(
    engine: Engine,
    recordings: Sequence[tuple[str, Any]],
    options: TranscriptionOptions,
    use_tqdm: UseTqdm,
) -> list[Transcript]:
    """Each recording comes with its name for errors, and is decoded when its turn comes."""
    waiting = iter(enumerate(recordings))
    results: dict[int, Transcript] = {}
    jobs: dict[Transcription, int] = {}
    with (
        open_bar(use_tqdm, total=0, desc="Transcribed", unit="s") as bar,
        engine.series() as series,
    ):
        passed = 0.0  # seconds, in the recordings that are done

        def show() -> None:
            if bar is not None:
                bar.total = round(passed + sum(job.duration for job in jobs))
                bar.update(round(passed + sum(job.seconds_done for job in jobs)) - bar.n)

        while len(results) < len(recordings):
            running: dict[str, tuple[Transcription, Request]] = {}
            begun = (
                (Transcription(engine, audio, options, "", name), index)
                for index, (name, audio) in waiting
            )
            for job, index in itertools.chain(list(jobs.items()), begun):
                jobs[job] = index
                if not (requests := job.next_round()):
                    results[jobs.pop(job)] = job.result()
                    passed += job.duration
                for request in requests:
                    request.request_id = f"audio-{index}-{len(running)}"
                    running[request.request_id] = job, request
                if len(running) >= ROUND_SIZE:
                    break
            show()
            with closing(engine.run([each for _, each in running.values()], series)) as outputs:
                for output in outputs:
                    job, request = running[output.request_id]
                    job.accept(request)
                    show()
    return [results[index] for index in range(len(recordings))]
