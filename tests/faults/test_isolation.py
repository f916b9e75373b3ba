"""One request's trouble is its own: the others end as they would have, and the cause is named."""

import asyncio
import json
import os
import signal
import struct

import pytest
from msgspec.structs import replace

from selfright.api.async_llm import AsyncLLM
from selfright.pooling_params import PoolingParams
from selfright.protocol.errors import EngineDeadError, RequestFailedError
from selfright.sampling_params import RequestOutputKind, SamplingParams
from tests.faults.support import (
    DEADLINE,
    SHORT_FREEZE,
    Faults,
    count,
    in_background,
    last_five_lines,
    poison,
    running_engine,
    stream_all,
    tiny_config,
    varied_jobs,
    worker_of,
)
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.server import wait_until
from tests.support.wide import wide_only

TEN_TOKENS = SamplingParams(max_tokens=10, ignore_eos=True, temperature=0)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("faults"))
    with running_engine(tiny_config(), faults.environment | SHORT_FREEZE) as engine:
        yield engine, faults, stream_all(engine, varied_jobs())


def beside_others(engine, undisturbed, *prompts):
    """Runs the prompts among innocent requests, and returns how each of them finished."""
    innocent = varied_jobs()
    replies = stream_all(engine, innocent + [(prompt, TEN_TOKENS) for prompt in prompts])
    finishes = [replies.pop((len(innocent) + job, 0)).finish for job in range(len(prompts))]
    assert replies == undisturbed
    return finishes


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("segfault", "was killed by SIGSEGV while running a step, in operation layers.1.faulty"),
        *wide_only(("abort", "was killed by SIGABRT"), ("exit", "exited with status 7")),
        ("hang", "froze while running a step, in operation layers.1.faulty"),
        ("fail_decode", "was killed by SIGSEGV"),
    ],
)
@pytest.mark.wide(sample=1)
def test_a_request_that_crashes_the_worker_is_found_and_fails_alone(rig, engine_log, kind, cause):
    engine, _, undisturbed = rig
    restarts, blamed = count(engine, "worker_restarts"), count(engine, "blamed_requests")
    [(reason, message)] = beside_others(engine, undisturbed, poison(kind))
    assert reason == "error"
    assert "This request crashed the worker twice while running alone" in message
    assert cause in message
    assert count(engine, "blamed_requests") == blamed + 1
    assert count(engine, "worker_restarts") == restarts + 3  # once in company, and twice alone
    assert any("last output" in m and "about to inject" in m for m in engine_log)


def test_an_exception_in_the_worker_arrives_whole(rig, engine_log):
    engine, _, undisturbed = rig
    [(reason, message)] = beside_others(engine, undisturbed, poison("exception"))
    assert reason == "error"
    assert "KernelMissingError" in message
    assert "causal_conv has no kernel for this device" in message
    report = next(m for m in engine_log if "Traceback" in m)
    assert "KeyError: 'causal_conv'" in report  # its cause
    assert "in misbehave" in report


@pytest.mark.wide
def test_crashing_requests_cannot_use_up_the_restarts(faults):
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "1"}
    with running_engine(tiny_config(), environment) as engine:
        replies = stream_all(engine, [([n, *poison("exit")], TEN_TOKENS) for n in (20, 21)])
        assert [reply.finish[0] for reply in replies.values()] == ["error"] * 2
        wait_until(lambda: count(engine, "worker_restarts") == 5)
        for restarts in (6, 7):  # a client that gives up before the verdict, and asks again
            wait_until(lambda: engine.ready)  # or its warm-up would be what is held
            request = engine.prepare(poison("exit"), TEN_TOKENS, "impatient")
            faults.set(hold_at=0)
            outputs = in_background(list, engine.run([request]))
            faults.wait_held()
            engine.abort("impatient")
            assert outputs.result(DEADLINE)[-1].outputs[0].finish_reason == "abort"
            faults.set()
            wait_until(lambda: count(engine, "worker_restarts") == restarts)  # noqa: B023
        assert stream_all(engine, [([5], TEN_TOKENS)])[0, 0].finish == ("length", None)


@pytest.mark.wide
def test_a_request_that_crashes_the_worker_between_steps_is_found_among_others(faults):
    faults.set(on_arrival=True)
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "1"}
    with running_engine(tiny_config(), environment) as engine:
        undisturbed = stream_all(engine, varied_jobs())
        [(_, message)] = beside_others(engine, undisturbed, poison("exit"))
        assert "crashed the worker twice while running alone" in message
        assert count(engine, "worker_restarts") == 3


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGSTOP", "SIGSEGV"])
@pytest.mark.wide(sample=1)
def test_a_signal_from_outside_never_counts_against_a_request(rig, engine_log, name):
    engine, faults, undisturbed = rig
    wait_until(lambda: engine.ready)
    faults.set(hold_at=36)
    replies = in_background(stream_all, engine, varied_jobs()[:1])
    for _ in range(2):  # enough to blame it, were they its own crashes
        faults.wait_held()
        worker = worker_of(engine)
        os.kill(worker, signal.Signals[name])
        wait_until(lambda: worker_of(engine) not in (worker, None))  # noqa: B023
        faults.set(hold_at=36)  # it is recomputed from 0, makes one token, and is held again
    faults.set()
    assert replies.result(DEADLINE) == {(0, 0): undisturbed[0, 0]}
    assert sum(name in m and "came from outside" in m for m in engine_log) == 2


def test_a_worker_that_keeps_dying_is_given_up_with_the_first_cause(faults, engine_log):
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "3"}
    with running_engine(tiny_config(), environment) as engine:
        faults.set(hold_at=36, load="exit")
        replies = in_background(stream_all, engine, varied_jobs())
        faults.wait_held()
        os.kill(worker_of(engine), signal.SIGKILL)
        with pytest.raises(EngineDeadError) as raised:
            replies.result(DEADLINE)
        ending = last_five_lines(str(raised.value))
        assert "4 worker(s) in a row died" in ending
        assert "was killed by SIGKILL while running a step" in ending
        assert not engine.healthy
        with pytest.raises(EngineDeadError, match="SIGKILL"):
            stream_all(engine, varied_jobs())
    assert [m for m in engine_log if m.startswith("Starting")] == [
        "Starting a new worker.",
        "Starting a new worker in 0.25 s.",
        "Starting a new worker in 0.5 s.",
    ]


@pytest.mark.parametrize(
    ("runner", "params"), [("generate", TEN_TOKENS), ("pooling", PoolingParams())]
)
@pytest.mark.wide(sample=1)
def test_a_worker_that_crashes_on_every_request_is_given_up_and_none_is_blamed(
    faults, engine_log, runner, params
):
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "2"}
    with running_engine(tiny_config(runner=runner), environment) as engine:
        faults.set(serve="segfault")
        with pytest.raises(EngineDeadError) as raised:
            list(engine.run([engine.prepare([5, 6], params, "innocent")]))
        assert "was killed by SIGSEGV while running a step" in last_five_lines(str(raised.value))
        assert (engine.healthy, count(engine, "blamed_requests")) == (False, 0)
    assert [m for m in engine_log if m.startswith("Starting")] == [
        "Starting a new worker.",  # after a death that may have been the request's doing
        "Starting a new worker.",
        "Starting a new worker in 0.25 s.",
    ]


@pytest.mark.wide
def test_a_request_outlasts_a_spell_in_which_every_worker_crashes(rig):
    engine, faults, undisturbed = rig
    restarts = count(engine, "worker_restarts")
    faults.set(serve="exit")
    replies = in_background(stream_all, engine, varied_jobs()[:1])
    wait_until(lambda: count(engine, "worker_restarts") >= restarts + 3)
    assert not engine.ready
    faults.set()
    assert replies.result(DEADLINE) == {(0, 0): undisturbed[0, 0]}


@pytest.mark.wide
def test_a_new_token_resets_the_count_of_deaths(faults):
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "1"}
    with running_engine(tiny_config(), environment) as engine:
        for restarts in (1, 2, 3):
            os.kill(worker_of(engine), signal.SIGKILL)
            assert len(stream_all(engine, [([5], TEN_TOKENS)])[0, 0].tokens) == 10
            assert count(engine, "worker_restarts") == restarts


def test_non_finite_logits_fail_only_their_request(tmp_path):
    config = tiny_config("mistral")
    with running_engine(config, {}) as engine:
        undisturbed = stream_all(engine, varied_jobs())
    drawn = {token for reply in undisturbed.values() for token in reply.tokens}
    spoilt = max(set(range(499)) - drawn)
    folder = edited_copy(random_checkpoint("mistral"), tmp_path / "model")
    with open(folder / "model.safetensors", "r+b") as file:
        size = struct.unpack("<Q", file.read(8))[0]
        header = json.loads(file.read(size))
        assert "lm_head.weight" in header, "a tied table would spoil every request's logits"
        table = header["model.embed_tokens.weight"]
        file.seek(8 + size + table["data_offsets"][0] + 2 * spoilt * table["shape"][1])
        file.write(b"\xc0\x7f")  # that token's first value becomes a bfloat16 NaN
    with running_engine(replace(config, model=str(folder)), {}) as engine:
        [(reason, message)] = beside_others(engine, undisturbed, [20, 21, spoilt] + [22] * 30)
        assert reason == "error"
        assert "NaN" in message
        assert stream_all(engine, varied_jobs()) == undisturbed  # on the pages that it left
        assert count(engine, "worker_restarts") == 0


@pytest.mark.parametrize("kind", [OverflowError, BaseException])  # a Rust panic is no Exception
def test_an_id_that_cannot_be_decoded_fails_only_its_request(kind, monkeypatch):
    params = SamplingParams(
        max_tokens=30, ignore_eos=True, temperature=0, output_kind=RequestOutputKind.DELTA
    )

    async def read(stream, tokens):
        async for output in stream:
            tokens += output.outputs[0].token_ids

    async def scenario(llm):
        expected = {"one": [], "two": []}
        for prompt, tokens in expected.items():
            await read(llm.generate(prompt, params, prompt), tokens)
        bad = next(token for token in expected["one"][5:] if token not in expected["two"])
        token_bytes = llm.get_tokenizer().token_bytes

        def fail_on_one(token):
            if token == bad:
                raise kind("out of range integral type conversion attempted")
            return token_bytes(token)

        monkeypatch.setattr(llm.get_tokenizer(), "token_bytes", fail_on_one)
        got = {"one": [], "two": []}
        error, nothing = await asyncio.gather(
            *(read(llm.generate(prompt, params, prompt), got[prompt]) for prompt in got),
            return_exceptions=True,
        )
        assert isinstance(error, RequestFailedError)
        assert isinstance(error.__cause__, kind)
        assert got["one"] == expected["one"][: expected["one"].index(bad)]
        assert (nothing, got["two"]) == (None, expected["two"])

    with running_engine(tiny_config(tokenizer=True), {}) as engine:
        asyncio.run(scenario(AsyncLLM(engine)))
        assert count(engine, "worker_restarts") == 0
