"""The rules of the watchdog, the journal and the logs, without a worker."""

import logging
from types import SimpleNamespace

import pytest

from selfright import log
from selfright.config import EngineConfig
from selfright.errors import ConfigError
from selfright.frontend.journal import Journal
from selfright.frontend.metrics import Metrics
from selfright.frontend.preparation import Preparer
from selfright.frontend.status_log import StatusLog
from selfright.frontend.watchdog import Watchdog
from selfright.messages import Ready, Settled, Update, frame
from selfright.sampling_params import SamplingParams

CONFIG = EngineConfig(model="none", max_num_seqs=64)
SETTLED = Settled(isa="portable", threads=1, max_model_len=8192, pages=512, states=0)


def journal_of(*prompts, **fields):
    preparer, journal = Preparer(CONFIG, Ready(SETTLED, 500), None), Journal(CONFIG, Metrics("m"))
    requests = [
        preparer.prepare(prompt, SamplingParams(**fields), "id", 0, True, None)
        for prompt in prompts
    ]
    for request in requests:
        journal.add(request)
    return journal, requests


def test_a_repeated_token_is_dropped_and_a_gap_fails_its_request():
    journal, [request, other] = journal_of([1], [2])
    journal.orders()
    assert journal.apply(Update(1, 0, [10, 11]), 1, 2)
    assert not journal.apply(Update(1, 1, [11]), 1, 2)
    assert journal.apply(Update(1, 1, [11, 12]), 1, 2)
    assert request.take().outputs[0].token_ids == [10, 11, 12]
    assert not journal.apply(Update(1, 4, [14]), 1, 2)
    assert "token 4 arrived while token 3 was due" in str(request.error)
    assert journal.requests() == [other]
    assert journal.orders()[0].ids == [1]


def test_many_choices_cross_a_window_at_a_time_with_one_copy_of_the_prompt():
    journal, _ = journal_of([7] * 8000, n=16384)
    [submit] = journal.orders()
    assert 1 + len(submit.sequences[0].siblings) == 2 * CONFIG.max_num_seqs
    assert len(frame(submit)) < 2 * 8000
    assert journal.orders() == []
    journal.apply(Update(1, 0, [3], finish="length"), 1, 2)
    assert [spec.choice for spec in journal.orders()[0].sequences] == [128]


def test_those_that_had_begun_resume_cheapest_first_and_before_the_rest():
    journal, _ = journal_of([1] * 50, [1] * 5, [1] * 10, [1] * 2, [1])
    journal.orders()
    for id_, tokens in ((1, [4]), (2, [4] * 9), (3, [])):
        journal.apply(Update(id_, 0, tokens), 1, 2)
    resumed = journal.resume().sequences
    assert [(spec.id, len(spec.output)) for spec in resumed] == [
        (3, 0),
        (2, 9),
        (1, 1),
        (4, 0),
        (5, 0),
    ]


def test_blame_takes_two_crashes_alone_and_a_cleared_suspect_starts_afresh():
    journal, [first, _] = journal_of([1], [2])
    journal.orders()
    for running in ([1, 2], [1, 2], [1, 99], [1]):  # 99 has been aborted since
        assert journal.suspect(running) is None
    assert [spec.alone_until for spec in journal.resume().sequences] == [4, 4]
    journal.apply(Update(1, 0, [5] * 4), 1, 2)
    assert journal.suspect([1]) is None
    assert journal.suspect([1]) is first


def test_the_watchdog_counts_only_watched_time_without_progress():
    watchdog = Watchdog(8)
    for now in range(15):
        watchdog.look(now / 2, counter=5)
    watchdog.look(7.5, counter=6)
    watchdog.look(3600, counter=6)  # the host slept
    assert not watchdog.overdue
    for now in range(14):
        watchdog.look(3600.5 + now / 2, counter=6)
    assert watchdog.overdue
    assert watchdog.excused(allowance=30)
    assert not watchdog.excused(allowance=0)
    watchdog.rest()
    watchdog.look(3608, counter=6)
    assert not watchdog.overdue


def test_the_status_line_comes_every_ten_busy_seconds(monkeypatch):
    lines = []
    recorder = SimpleNamespace(info=lambda text, *values: lines.append(text % values))
    monkeypatch.setattr("selfright.frontend.status_log.logger", recorder)
    metrics = Metrics("m")
    status = StatusLog(metrics)
    status.tick(100, busy=False)
    assert status.due_at is None
    status.tick(200, busy=True)
    metrics.count_tokens(SimpleNamespace(prompt_token_ids=[1] * 70, arrived_at=200), 25, 0, 201)
    metrics.set_levels(2, 3, 0.25)
    status.tick(209, busy=True)
    status.tick(210, busy=False)
    assert lines == [
        "Avg prompt throughput: 7.0 tokens/s, Avg generation throughput: 2.5 tokens/s, "
        "Running: 2 reqs, Waiting: 3 reqs, KV cache usage: 25.0%, Prefix cache hit rate: 0.0%"
    ]
    assert status.due_at is None


def test_logged_text_cannot_forge_a_line_or_drive_the_terminal(monkeypatch, capsys):
    logger = logging.getLogger("selfright")
    for name, value in (("handlers", []), ("propagate", False), ("level", logger.level)):
        monkeypatch.setattr(logger, name, value)
    log.configure()
    log.configure()
    log.get_logger("test").error("%s", "a\x1b[2J\r\nERROR forged")
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith(r"a\x1b[2J\r")
    assert second == "  ERROR forged"
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "loud")
    with pytest.raises(ConfigError, match="VLLM_LOGGING_LEVEL"):
        log.configure()
