"""The rules of the watchdog, the journal and the logs, without a worker."""

import logging
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from selfright.frontend.metrics import Metrics
from selfright.frontend.requests.preparation import Preparer
from selfright.frontend.requests.request import Choice
from selfright.frontend.supervision.journal import Journal
from selfright.frontend.supervision.router import Assignment
from selfright.frontend.supervision.status_log import StatusLog
from selfright.frontend.supervision.watchdog import Watchdog
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.protocol.framing import frame
from selfright.protocol.messages import Ready, Settled, Update
from selfright.sampling_params import SamplingParams
from selfright.system import log

CONFIG = EngineConfig(model="none")
SETTLED = Settled(isa="portable", threads=1, max_model_len=8192, pages=512, states=0)


def new_share():
    return Assignment(max_running=64, cache_tokens=8192)


def add(journal, *prompts, **fields):
    preparer = Preparer(CONFIG, Ready(SETTLED, 500), None)
    checked = preparer.check(SamplingParams(**fields), None)
    common = {"request_id": "id", "adapter": None, "priority": 0, "arrived_at": 0}
    requests = [preparer.prepare(prompt, checked, True, **common) for prompt in prompts]
    for request in requests:
        journal.add(request)
    return requests


@pytest.fixture
def journal():
    return Journal(by_priority=False, metrics=Metrics("m"), seats=64)


@pytest.fixture
def assignment():
    return new_share()


def test_a_repeated_token_is_dropped_and_a_gap_fails_its_request(journal, assignment):
    request, other = add(journal, [1], [2])
    journal.dispatch([assignment])
    assert journal.apply(assignment, Update(1, 0, [10, 11]), 1, 2)
    assert not journal.apply(assignment, Update(1, 1, [11]), 1, 2)
    assert journal.apply(assignment, Update(1, 1, [11, 12]), 1, 2)
    assert request.take().outputs[0].token_ids == [10, 11, 12]
    assert not journal.apply(assignment, Update(1, 4, [14]), 1, 2)
    assert "token 4 arrived while token 3 was due" in str(request.error)
    assert (journal.requests(), assignment.aborted) == ([other], [1])


def test_many_choices_cross_a_window_at_a_time_with_one_copy_of_the_prompt(journal, assignment):
    add(journal, [7] * 8000, n=16384)
    submit = journal.dispatch([assignment])[assignment]
    assert 1 + len(submit.sequences[0].siblings) == 128
    assert len(frame(submit)) < 2 * 8000
    assert journal.dispatch([assignment]) == {}
    journal.apply(assignment, Update(1, 0, [3], finish="length"), 1, 2)
    assert [spec.choice for spec in journal.dispatch([assignment])[assignment].sequences] == [128]


def resumed(journal, assignment):
    journal.take_back(assignment)
    assert assignment.load == 0
    return journal.dispatch([assignment])[assignment].sequences


def test_those_that_had_begun_resume_cheapest_first_and_before_the_rest(journal, assignment):
    add(journal, [1] * 50, [1] * 5, [1] * 10, [1] * 2, [1])
    journal.dispatch([assignment])
    for id_, tokens in ((1, [4]), (2, [4] * 9), (3, [])):
        journal.apply(assignment, Update(id_, 0, tokens), 1, 2)
    specs = resumed(journal, assignment)
    assert [spec.id for spec in specs] == [3, 2, 1, 4, 5]
    assert [len(spec.output) for spec in specs] == [0, 9, 1, 0, 0]


def test_blame_takes_two_crashes_alone_and_a_cleared_suspect_starts_afresh(journal, assignment):
    first, _ = add(journal, [1], [2])
    journal.dispatch([assignment])
    for running in ((1, 2), (1, 2), (1, 99), (1,)):  # 99 has been aborted since
        assert journal.isolator.note_crash(assignment, running) is None
    assert [spec.alone_until for spec in resumed(journal, assignment)] == [4, 4]
    journal.apply(assignment, Update(1, 0, [5] * 4), 1, 2)
    assert journal.isolator.note_crash(assignment, (1,)) is None
    assert journal.isolator.note_crash(assignment, (1,)) is first


def held_by(journal, assignment):
    journal.dispatch([assignment])
    return [sequence.request for sequence in assignment.sequences.values()]


def crash(journal, assignment, *ids):
    culprit = journal.isolator.note_crash(assignment, ids)
    journal.take_back(assignment)
    return culprit


def test_after_a_crash_between_steps_requests_start_one_at_a_time(journal, assignment):
    first, faulty, last = add(journal, [1], [2], [3])
    journal.dispatch([assignment])
    assert crash(journal, assignment) is None
    [newcomer] = add(journal, [4])
    assert held_by(journal, assignment) == [last]
    journal.apply(assignment, Update(3, 0, [5] * 4), 1, 2)
    assert held_by(journal, assignment) == [last, faulty]
    for reason in (None, None, faulty):  # once beside a cleared request, and then twice alone
        assert crash(journal, assignment) is reason
        assert held_by(journal, assignment) == [faulty]
    journal.end(faulty, None, 1)
    assert held_by(journal, assignment) == [last]
    journal.apply(assignment, Update(3, 4, [5] * 4), 1, 2)
    assert held_by(journal, assignment) == [last, first]
    journal.apply(assignment, Update(1, 0, [5], finish="stop"), 1, 2)
    assert held_by(journal, assignment) == [last, newcomer]


def test_a_step_is_not_blamed_for_a_crash_while_anothers_grammar_compiles(journal, assignment):
    _, faulty = add(journal, [1], [2])
    faulty.sampling = replace(faulty.sampling, grammar="start: /a+/")
    journal.dispatch([assignment])
    assert crash(journal, assignment, 1) is None
    for reason in (None, faulty):
        assert held_by(journal, assignment) == [faulty]
        assert crash(journal, assignment) is reason


def test_the_router_follows_a_cached_prefix_until_the_load_outweighs_it(journal):
    assignments = [new_share(), new_share()]

    def place(prompt, max_tokens=100):
        add(journal, prompt, max_tokens=max_tokens)
        [(chosen, submit)] = journal.dispatch(assignments).items()
        journal.apply(chosen, Update(submit.sequences[0].id, 0, [9]), 1, 2)
        return assignments.index(chosen)

    assert [place([n] * 40) for n in range(4)] == [0, 1, 0, 1]
    system = list(range(320))
    assert [place([*system, n]) for n in range(6)] == [0, 0, 0, 0, 1, 1]
    # Another tenant's prefix is worth nothing, so only the load counts.
    assert place({"prompt_token_ids": system, "cache_salt": "other"}) == 1


def test_the_adapters_in_use_are_a_metric():
    metrics = Metrics("m", max_loras=4)

    def shown():
        [labels] = [m.labels for m in metrics.snapshot() if m.name == "vllm:lora_requests_info"]
        return labels["running_lora_adapters"], labels["waiting_lora_adapters"]

    metrics.count_adapter("sql", waiting=2)
    metrics.count_adapter("poems", waiting=1)
    metrics.count_adapter("sql", waiting=-1, running=1)
    assert shown() == ("sql", "sql,poems")
    metrics.count_adapter("sql", waiting=-1, running=-1)
    assert shown() == ("", "poems")


def test_the_watchdog_counts_only_watched_time_without_progress():
    watchdog = Watchdog(8)
    for now in range(15):
        watchdog.observe(now / 2, counter=5)
    watchdog.observe(7.5, counter=6)
    watchdog.observe(3600, counter=6)  # the host slept
    assert not watchdog.timed_out
    for now in range(14):
        watchdog.observe(3600.5 + now / 2, counter=6)
    assert watchdog.timed_out
    assert watchdog.within_allowance(allowance=30)
    assert not watchdog.within_allowance(allowance=0)
    watchdog.reset()
    watchdog.observe(3608, counter=6)
    assert not watchdog.timed_out


def test_each_gap_between_tokens_is_counted_once_in_its_bucket():
    metrics = Metrics("m")
    for gaps in ([0.25, 0.25, 0.5, 4096], [], [0.25]):
        for gap in gaps:
            metrics.count_tokens(None, Choice(0), 2, 1, 1 + gap)
        metrics.flush()
    [found] = [m for m in metrics.snapshot() if m.name == "vllm:inter_token_latency_seconds"]
    assert (found.count, found.sum) == (5, 4097.25)
    assert [found.buckets[bound] for bound in ("0.2", "0.25", "0.5", "2560.0")] == [0, 3, 4, 4]
    assert metrics.totals()["vllm:generation_tokens"] == 10


def test_the_status_line_comes_every_ten_busy_seconds(monkeypatch):
    lines = []
    recorder = SimpleNamespace(info=lambda text, *values: lines.append(text % values))
    monkeypatch.setattr("selfright.frontend.supervision.status_log.logger", recorder)
    metrics = Metrics("m")
    status = StatusLog(metrics)
    status.tick(100, busy=False)
    assert status.due_at is None
    status.tick(200, busy=True)
    metrics.count_tokens(SimpleNamespace(input_tokens=70, arrived_at=200), Choice(0), 25, 0, 201)
    metrics.flush()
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


def test_a_worker_gets_a_requests_prompt_and_lists_once(journal):
    assignment = Assignment(max_running=1, cache_tokens=8192)
    add(journal, [5] * 300, n=100, logit_bias=dict.fromkeys(range(400), 1.0))
    specs = []
    while len(journal):
        if submit := journal.dispatch([assignment]).get(assignment):
            specs += submit.sequences
        assert not assignment.aborted
        ended = Update(next(iter(assignment.sequences)), 0, [7], finish="length")
        journal.apply(assignment, ended, 1.0, 1.0)
    first, *later = specs
    assert len(first.prompt) == 300 and len(later) == 68
    assert all(len(frame(spec)) < 100 and spec.shared_as == first.shared_as for spec in later)
    assert assignment.aborted == [first.shared_as]
