"""The output file and the job's loop, with no engine."""

import asyncio
import random
import threading

import pytest

from selfright.batch.job import answer_in_order
from selfright.batch.output_file import OutputFile
from selfright.batch.record import JobRecord
from selfright.protocol.errors import ConfigError, EngineDeadError, SelfrightError
from selfright.server.batches.input_file import Line

LINES = [Line(index + 1, index, b"{}") for index in range(3)]


def complete(path, lines=LINES, job=bytes(32), overwrite=False):
    """How many lines were still to do."""
    with OutputFile(str(path), job, overwrite) as output:
        left = list(output.skip_finished(iter(lines)))
        if output.record is None:
            output.keep_record(JobRecord(job, 64, {"weights": "dummy", "seed": "3"}))
        for line in left:
            output.append(output.row(line, "id", None, "bad" if line.index == 0 else None))
        output.finish()
        assert (output.tally.rows, output.tally.errors) == (len(lines), 1)
    return len(left)


def test_a_file_cut_at_any_byte_is_completed_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)
    path = tmp_path / "out"
    complete(path)
    whole = path.read_bytes()
    for cut in range(len(whole)):
        for zeros in (b"", b"\0" * 9):
            path.write_bytes(whole[:cut] + zeros)
            assert complete(path) == 3 - max(whole[:cut].count(b"\n") - 1, 0)
            assert path.read_bytes() == whole
    assert complete(path) == 1  # the row that fails
    assert complete(path, [*LINES, Line(9, 3, b"{}")]) == 2


def test_any_other_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "out"
    complete(path)
    whole = path.read_bytes()
    another_input = [Line(index + 1, index, b"{ }") for index in range(3)]
    for content, options in [
        (whole.replace(b".v2.", b".v3."), {}),
        (whole, {"lines": another_input}),
        (whole, {"lines": LINES[:2]}),
        (b"my notes", {}),
        ("my notes".encode("utf-16-be"), {}),
        (b'{"id":"batch_req_67890", "custom_id": "OpenAI\'s own"}\n', {}),
    ]:
        path.write_bytes(content)
        with pytest.raises(ConfigError, match=r"cannot be resumed.*--overwrite"):
            complete(path, **options)
        assert path.read_bytes() == content
    assert complete(path, overwrite=True) == 3 and path.read_bytes() == whole


def test_overwriting_waits_for_an_answer(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"results")
    with OutputFile(str(path), bytes(32), True) as output:
        rows = [output.row(line, "id", None, "bad" if line.index < 2 else None) for line in LINES]
        for row in rows:
            assert path.read_bytes() == b"results"
            output.append(row)
    assert path.read_bytes() == b"".join(rows)


def test_two_jobs_cannot_share_a_file(tmp_path):
    first = OutputFile(str(tmp_path / "out"), b"job", False)
    with first, pytest.raises(ConfigError, match="Another job"):
        complete(tmp_path / "out", overwrite=True)


def test_a_full_disk_is_named():
    with pytest.raises(SelfrightError, match="No space left"):
        complete("/dev/full")


@pytest.mark.parametrize(("max_bytes", "most_held"), [(10**9, 64), (100, 14)])
def test_rows_keep_their_order_and_a_slow_line_holds_back_a_bounded_number(max_bytes, most_held):
    draw, written, peaks = random.Random(0), [], {"held": 0, "running": 0}
    running = set()

    def lines():
        for index in range(5000):
            peaks["held"] = max(peaks["held"], index + 1 - len(written))
            yield Line(index + 1, index, b"%010d" % index)

    async def answer(line):
        running.add(line)
        peaks["running"] = max(peaks["running"], len(running))
        while line.index == 7 and peaks["held"] < most_held - 4:  # the reader is another thread
            await asyncio.sleep(0.001)
        for _ in range(1000 if line.index == 7 else draw.randrange(3)):
            await asyncio.sleep(0)
        running.remove(line)
        return line.data

    asyncio.run(answer_in_order(lines(), answer, written.append, 4, max_bytes))
    assert list(map(int, written)) == list(range(5000))
    assert peaks["running"] == 4 and most_held - 4 <= peaks["held"] <= most_held


def test_rows_are_written_while_the_input_is_silent_and_before_it_fails():
    written = threading.Event()

    def lines():
        yield LINES[0]
        assert written.wait(60)
        written.clear()
        yield LINES[1]
        raise ConfigError("unreadable")

    async def answer(line):
        await asyncio.sleep(0.01)
        return b"row"

    with pytest.raises(ConfigError, match="unreadable"):
        asyncio.run(answer_in_order(lines(), answer, lambda row: written.set(), 4, 100))
    assert written.is_set()


def test_the_engines_death_ends_the_job_with_no_row_for_it():
    async def answer(line):
        if line.index == 1:
            raise EngineDeadError("gone")
        return b"row"

    written = []
    with pytest.raises(EngineDeadError):
        asyncio.run(answer_in_order(iter(LINES), answer, written.append, 4, 100))
    assert written == [b"row"]
