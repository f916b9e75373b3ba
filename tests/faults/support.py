"""Real engines on tiny models, whose workers can be made to misbehave."""

import json
import os
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Thread
from unittest.mock import patch

import psutil

from selfright.frontend.engine import Engine
from selfright.protocol.config import EngineConfig
from selfright.sampling_params import RequestOutputKind, SamplingParams
from tests.faults.injected.sitecustomize import KINDS, MARK
from tests.support.backend import on_the_backend
from tests.support.checkpoints import random_checkpoint
from tests.support.server import wait_until

DEADLINE = 60
SHORT_FREEZE = {"SELFRIGHT_FREEZE_TIMEOUT": "1.5"}


class Faults:
    """The settings that injected/sitecustomize.py reads."""

    def __init__(self, folder):
        self._file = folder / "faults.json"
        self._held = folder / "faults.json.held"
        injected = str(Path(__file__).parent / "injected")
        self.environment = {
            "FAULT_FILE": str(self._file),
            "PYTHONPATH": os.pathsep.join(filter(None, [injected, os.environ.get("PYTHONPATH")])),
        }
        self.set()

    def set(self, **settings):
        if settings:
            self._held.unlink(missing_ok=True)
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(settings))
        draft.replace(self._file)

    def wait_held(self):
        wait_until(self._held.exists)


def poison(kind):
    """A prompt that brings about a fault in any worker that runs it."""
    return [10, MARK, MARK, MARK, KINDS.index(kind), 11]


def is_gone(process):
    """A zombie holds nothing, and in a container there may be no init to reap it."""
    try:
        zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return zombie or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def in_background(function, *arguments):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return future


def tiny_config(family="llama", tokenizer=False, **options):
    model = str(random_checkpoint(family, tokenizer))
    return EngineConfig(model=model, skip_tokenizer_init=not tokenizer, **on_the_backend(options))


@contextmanager
def running_engine(config, environment, wait=True):
    with patch.dict(os.environ, environment):
        engine = Engine(config)
    try:
        if wait:
            engine.wait_ready()
        yield engine
    finally:
        engine.shutdown()


def worker_of(engine):
    """The pid of a lone worker, or None while there is none."""
    return next(iter(engine.worker_pids[0]), None)


def count(engine, name):
    return engine.metrics.totals()[f"selfright:{name}"]


@dataclass
class Reply:
    """All that a streaming caller saw of one choice."""

    text: str = ""
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish: tuple = ()


def stream_all(engine, jobs):
    """Streams (prompt, params[, adapter]) together. Returns the Reply for each (job, choice)."""
    prepare = partial(engine.prepare, output_kind=RequestOutputKind.DELTA)
    requests = [
        prepare(prompt, params, str(job), lora_request=next(iter(adapter), None))
        for job, (prompt, params, *adapter) in enumerate(jobs)
    ]
    replies = {}
    for output in engine.run(requests):
        for choice in output.outputs:
            reply = replies.setdefault((int(output.request_id), choice.index), Reply())
            assert not reply.finish, "output came after the end"
            reply.text += choice.text
            reply.tokens += choice.token_ids
            reply.logprobs += choice.logprobs or []
            if choice.index == 0 and output.prompt_logprobs:
                reply.prompt_logprobs = output.prompt_logprobs
            if choice.finish_reason:
                reply.finish = (choice.finish_reason, choice.stop_reason)
    return replies


def varied_jobs():
    """Prompts of under 30 tokens that each run past position 45, by every way of sampling."""
    common = {"max_tokens": 40, "ignore_eos": True, "logprobs": 2}
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
    return [
        (list(range(20, 48)), SamplingParams(temperature=0, prompt_logprobs=1, **common)),
        (list(range(100, 109)), SamplingParams(seed=1, n=2, top_p=0.9, **penalties, **common)),
        ([7, 8, 9] * 6, SamplingParams(seed=2, top_k=20, **common)),
    ]


def interrupted(engine, faults, jobs, signal_number, position=36, pid=None):
    """The replies when the worker gets a signal in the step that reaches `position`."""
    engine.reset_prefix_cache()
    faults.set(hold_at=position)
    replies = in_background(stream_all, engine, jobs)
    faults.wait_held()
    os.kill(pid or worker_of(engine), signal_number)
    faults.set()
    return replies.result(DEADLINE)


def stream_over_http(server, **fields):
    """Streams a completion. Returns each choice's Reply, which must have reached its end."""
    replies = {}
    body = {"model": server.model, "stream": True, "return_token_ids": True, **fields}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        *events, last = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
    for event in map(json.loads, events):
        assert "error" not in event, event
        for choice in event["choices"]:
            reply = replies.setdefault(choice["index"], Reply())
            reply.text += choice["text"]
            reply.tokens += choice.get("token_ids") or []
            if found := choice.get("logprobs"):
                reply.logprobs += zip(found["token_logprobs"], found["top_logprobs"], strict=True)
            if choice["finish_reason"]:
                reply.finish = (choice["finish_reason"], choice.get("stop_reason"))
    assert last == "[DONE]"
    assert all(reply.finish for reply in replies.values())
    return replies


def last_five_lines(text):
    return "\n".join(text.rstrip().splitlines()[-5:])
