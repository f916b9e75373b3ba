"""An encoder pauses inside its kernels, and other programs run meanwhile."""

import threading
from concurrent.futures import CancelledError

import pytest

from selfright.backends import create_backend
from selfright.backends.interface import BackendOptions
from selfright.ops import Attention
from selfright.worker.execution import slices
from selfright.worker.execution.slices import SlicedJob
from tests.backends.cpu.support import assert_same_bits, linear, normal, one_sequence

ROWS = 6000  # its one attention takes many slices
LONG, SHORT = one_sequence(normal(ROWS, 64)), one_sequence(normal(40, 64, seed=1))


def forward(ops):
    x = ops.linear(ops.input("x", 64), linear(64, 64))
    return ops.dense_attention(x, x, x, Attention(4, 4, 16, 0.25))


def programs(backend, **options):
    device = create_backend(backend, BackendOptions(**options))
    both = device.record(forward, ROWS, ROWS), device.record(forward, 40, 40)
    device.load()
    return both


def result_of(program, run, batch):
    run(batch)
    return program.result().copy()


@pytest.mark.parametrize("threads", [1, 3])
def test_steps_between_slices_change_no_bit(threads, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_SECONDS", 0.002)
    encoder, other = programs("cpu", threads=threads, quantization="int8")
    whole, step = result_of(encoder, encoder.run, LONG), result_of(other, other.run, SHORT)

    given_up = SlicedJob(encoder, lambda run: run(LONG))
    assert not given_up.advance() and not given_up.advance()
    given_up.cancel()
    while not given_up.advance():
        pass
    with pytest.raises(CancelledError):
        given_up.result()

    job, pauses = SlicedJob(encoder, lambda run: result_of(encoder, run, LONG)), 0
    while not job.advance():
        assert_same_bits(result_of(other, other.run, SHORT), step)
        pauses += 1
    assert pauses > 3  # more than it has operations to pause between
    assert_same_bits(job.result(), whole)


def test_slow_work_on_the_host_holds_no_step_back():
    encoder, _ = programs("cpu")
    prepared = threading.Event()
    job = SlicedJob(encoder, lambda run: prepared.wait(60) and 1 / 0)
    assert not job.advance()
    prepared.set()
    while not job.advance():
        pass
    with pytest.raises(ZeroDivisionError):
        job.result()


def test_a_back_end_that_cannot_pause_does_it_all_at_once():
    encoder, _ = programs("torch")
    job = SlicedJob(encoder, lambda run: result_of(encoder, run, SHORT))
    assert job.advance() and job.result().shape == (40, 64)
