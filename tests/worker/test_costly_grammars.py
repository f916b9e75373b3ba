"""A grammar that is costly to follow runs in a process of its own, and holds up nobody."""

import json
import time

import psutil
import pytest

from selfright.protocol.messages import Sibling
from selfright.sampling_params import StructuredOutputsParams
from selfright.text.grammar import compile_grammar
from selfright.worker.overlap import OverlappedLoop
from selfright.worker.sampling import grammar
from selfright.worker.scheduling import grammar_compiler
from tests.support.checkpoints import random_checkpoint
from tests.support.costly import AMBIGUOUS, DOUBLING
from tests.support.server import wait_until
from tests.support.step_loop import Client, sequence, start_loop

PROMPT = [100, 200, 300]
ENDLESS = {"logit_bias": {2: -100.0}}


@pytest.fixture(scope="module")
def client():
    folder = random_checkpoint("llama", tokenizer=True)
    client = Client(start_loop(folder, num_gpu_blocks_override=64))
    yield client
    client.loop.grammars._close_idle()


def source(**constraint):
    return compile_grammar(StructuredOutputsParams(**constraint))


def step_until(client, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        client.loop.collect_grammars()
        client.step() if client.loop.runnable else time.sleep(0.005)


@pytest.mark.parametrize("overlapped", [False, True])
def test_moving_to_a_process_changes_no_bit(client, monkeypatch, overlapped):
    def run():
        siblings = {"siblings": [Sibling(number, number) for number in range(1, 10)]}
        rule = source(regex=r"([a-z]{1,9} ){4}\d{3}")
        return client.run(sequence(0, PROMPT, 60, siblings, grammar=rule, logprobs=2))

    in_the_loop = run()
    assert {reply.finish for reply in in_the_loop} == {"stop"}
    if overlapped:
        program = client.loop.runner.sampler._program
        monkeypatch.setattr(client.loop, "__class__", OverlappedLoop)
        monkeypatch.setattr(client.loop.runner.sampler, "_program", Deferring(program))
        monkeypatch.setattr(client.loop.runner, "_program", client.loop.runner.sampler._program)
    made, masks = client.loop.grammars.masks_made, iter(range(25))
    with monkeypatch.context() as patch:  # costly from the middle of the replies on
        patch.setattr(grammar.Compiled, "is_costly", property(lambda _: next(masks, None) is None))
        assert run() == in_the_loop
    assert client.loop.grammars.masks_made > made


def test_a_grammar_that_is_only_costly_to_compile_runs_many_sequences(client, monkeypatch):
    monkeypatch.setattr(grammar_compiler.GrammarCompiler, "_compile", lambda *_: None)
    vocabulary = client.loop.grammars._vocabulary_source().load()
    monkeypatch.setattr(client.loop.grammars, "_vocabulary", vocabulary)
    siblings = {"siblings": [Sibling(number, number) for number in range(1, 12)]}
    client.submit(sequence(0, PROMPT, 60, siblings, grammar=source(regex=r"\d+"), **ENDLESS))
    step_until(client, lambda: len(client.loop.scheduler.running) == 12)
    client.loop.abort(range(12))


class Deferring:
    """A CPU program with a GPU's manners: a negative token stands for an earlier draw."""

    def __init__(self, program):
        self._program = program

    def __getattr__(self, name):
        return getattr(self._program, name)

    def start_sample(self, draws):
        self._drawn = drawn = self._program.sample(draws)
        return lambda: drawn

    def run(self, batch):
        batch.tokens[:] = [t if t >= 0 else self._drawn[-1 - t].token for t in batch.tokens]
        self._program.run(batch)


@pytest.mark.wide
def test_slow_masks_delay_nobody_and_meet_one_limit_for_all_choices(client):
    siblings = {"siblings": [Sibling(number, number) for number in range(1, 40)]}
    rule = source(grammar=AMBIGUOUS)
    slow = sequence(0, PROMPT, 500, siblings, grammar=rule, grammar_seconds=0.5, **ENDLESS)
    client.submit(slow)
    step_until(client, lambda: any(c.active for c in client.loop.grammars._costly.values()))
    client.submit(sequence(100, PROMPT, 50))
    started = time.thread_time()
    step_until(client, lambda: client.replies[100].finish)
    assert time.thread_time() - started < 2  # in the loop, these steps' masks would take minutes
    client.loop.abort(range(2, 40))
    client.run()
    for reply in (client.replies[0], client.replies[1]):
        assert "has used up 0.5 s (--schema-compile-timeout)" in reply.fault.message


def test_a_grammar_that_the_front_end_missed_is_stopped_at_its_limit(client):
    bomb = json.dumps({"grammars": [{"lark_grammar": DOUBLING}]})
    [reply] = client.run(sequence(1, PROMPT, grammar=bomb, grammar_seconds=0.3))
    assert "did not compile within 0.3 s" in reply.fault.message


def test_the_process_is_replaced_if_killed_and_ends_when_its_client_leaves(client, monkeypatch):
    def its_child():
        helpers = (c for c in psutil.Process().children() if c not in others and c.is_running())
        return next((c for c in helpers if c.nice() == min(psutil.Process().nice() + 5, 19)), None)

    monkeypatch.setattr(grammar_compiler, "_TRIAL_SECONDS", 0.01)
    others = psutil.Process().children()
    bomb = json.dumps({"grammars": [{"lark_grammar": DOUBLING}]})
    client.submit(sequence(1, PROMPT, grammar=bomb, grammar_seconds=1000))
    step_until(client, its_child)
    others.append(its_child())
    others[-1].kill()
    second = wait_until(its_child)
    second.suspend()  # so that no limit ends it
    client.loop.abort([1])
    wait_until(lambda: not second.is_running(), 10)
    assert not client.loop.busy
