"""A rerun answers only what failed or changed, wherever it was stopped. No engine is involved."""

import itertools
import json
import random

import pytest

from selfright.batch.output_file import OutputFile
from selfright.batch.record import JobRecord
from selfright.protocol.errors import ConfigError
from selfright.server.batches.input_file import Line


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)
    return tmp_path / "out"


def lines_of(texts):
    for index, text in enumerate(texts):
        yield Line(index + 1, index, json.dumps({"custom_id": text[0], "text": text}).encode())


def run(path, texts, failing=(), stop_after=None, overwrite=False):
    """The texts that were answered. With `stop_after`, it ends as if it had been killed."""
    ran = []
    with OutputFile(str(path), bytes(32), overwrite) as output:
        left = output.skip_finished(lines_of(texts))
        if output.record is None:
            output.keep_record(JobRecord(output.key, 64, {"weights": "dummy"}))
        for line in itertools.islice(left, stop_after):
            ran.append(text := json.loads(line.data)["text"])
            error = {"message": "no"} if text in failing else None
            output.append(output.row(line, text[0], text.upper(), error))
        if stop_after is None:
            output.finish()
            assert output.tally.rows == len(texts)
    return ran


def fresh(path, texts):
    other = path.with_name("fresh")
    other.unlink(missing_ok=True)
    run(other, texts)
    return other.read_bytes()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ("a b c d e f", "c"),
        ("a b2 c d e f", "b2 c"),
        ("a b d e f", ""),
        ("x a b c d e f y", "x c y"),
        ("f e d b a", ""),
        ("a2 b2 c d2 e2 f", "a2 b2 c d2 e2"),
        ("a b c d e f2", "c f2"),
        ("a a b d e f", "a"),
    ],
)
def test_only_failed_and_changed_lines_run(path, texts, expected):
    run(path, list("abcdef"), failing="c")
    path.chmod(0o600)
    assert run(path, texts.split()) == expected.split()
    assert [file.name for file in path.parent.iterdir()] == ["out"]
    assert path.read_bytes() == fresh(path, texts.split()) and path.stat().st_mode & 0o77 == 0
    assert run(path, texts.split()) == []


@pytest.mark.parametrize("texts", ["abcde", "f", "uvwxyz", ""])
def test_an_input_that_would_cost_answers_is_refused(path, texts):
    run(path, list("abcdef"))
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="of its 6 answers match nothing in this input"):
        run(path, list(texts))
    assert path.read_bytes() == before


@pytest.mark.parametrize("seed", range(20))
def test_reruns_stopped_at_any_point_never_answer_a_line_twice(path, seed):
    draw, texts = random.Random(seed), [f"{letter}0" for letter in "abcdefghijklmnop"]
    failing = draw.sample(texts, 6)
    run(path, texts, failing)
    texts.remove(failing[0])
    texts[draw.randrange(10)] += "mended"
    texts = [*texts[:3], "x", *texts[3:], "y", "z"]
    ran = []
    for _ in range(4):
        ran += run(path, texts, stop_after=draw.randrange(3))
        if (retries := path.with_name("out.retries")).exists():
            retries.write_bytes(retries.read_bytes() + b'7 {"id":"batch_re')
    ran += run(path, texts)
    assert len(ran) == len(set(ran)) <= 9
    assert path.read_bytes() == fresh(path, texts)


def test_retries_that_another_job_left_are_not_used(path):
    run(path, list("abc"), failing="ab")
    run(path, list("abc"), stop_after=1)
    left = path.with_name("out.retries").read_bytes()
    run(path, list("abcd"), failing="ab", overwrite=True)
    assert not path.with_name("out.retries").exists()
    path.with_name("out.retries").write_bytes(left)
    assert run(path, list("abcd")) == ["a", "b"]


def test_a_pipe_is_read_no_further_than_the_last_answer(path):
    run(path, list("abc"), failing="b")
    lines = lines_of("abcde")
    with OutputFile(str(path), bytes(32), False) as output:
        output.skip_finished(lines)
    assert next(lines).index == 3


def test_the_file_stays_locked_once_it_is_replaced(path):
    run(path, list("ab"), failing="a")
    with OutputFile(str(path), bytes(32), False) as output:
        for line in output.skip_finished(lines_of("abc")):
            output.append(output.row(line, "id", "", None))
        with pytest.raises(ConfigError, match="Another job"):
            run(path, list("abc"))
