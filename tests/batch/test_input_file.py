import gzip

import pytest

from selfright.protocol.errors import ConfigError
from selfright.server.batches.input_file import count_lines, read_lines

ROWS = ['{"a": "é\u2028\x85☃"}', '{"b": "🚤"}', '{"c": 3}']
CLEAN = "\n".join(ROWS) + "\n"
ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
]


@pytest.fixture
def read(tmp_path):
    def read(data, max_bytes=100):
        (tmp_path / "in").write_bytes(data)
        return list(read_lines(str(tmp_path / "in"), max_bytes))

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        (CLEAN, [1, 2, 3]),
        (CLEAN.replace("\n", "\r\n"), [1, 2, 3]),
        (CLEAN.replace("\n", "\r"), [1, 2, 3]),
        (CLEAN[:-1], [1, 2, 3]),
        (CLEAN.replace("\n", " \n\ufeff") + "\x1a", [1, 2, 3]),
        ("\r\n" + CLEAN.replace("\n", "\n \t\n"), [2, 4, 6]),
    ],
    ids=["lf", "crlf", "cr", "no-final-newline", "joined", "blank-lines"],
)
def test_a_file_gives_the_same_lines_however_it_is_saved(read, encoding, text, numbers):
    lines = read(text.encode(encoding))
    assert [(line.index, line.data.decode()) for line in lines] == list(enumerate(ROWS))
    assert [line.number for line in lines] == numbers and not any(line.problem for line in lines)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'{}\n{"a": "caf\xe9"}\n{}', "character 11 is not valid UTF-8"),
        ('{}\n{"\ud800"}\n{}'.encode("utf-16", "surrogatepass"), "not valid UTF-16"),
        (b"{}\n" + b"x" * 3_000_000 + b"\n{}", "longer than 100 bytes"),
        (b"{}\n" + b"x" * 101 + b"\n{}", "longer than 100 bytes"),
        (("{}\n" + "é" * 51 + "\n{}").encode(), "longer than 100 bytes"),
    ],
    ids=range(5),
)
def test_an_unreadable_line_spoils_no_other(read, data, words):
    first, bad, last = read(data)
    assert words in bad.problem and (bad.number, last.number) == (2, 3)
    assert (first.data, last.data, first.problem, last.problem) == (b"{}", b"{}", None, None)


def test_a_line_may_be_as_long_as_the_limit(read):
    assert [line.problem for line in read(b"x" * 100 + b"\r\n" + b"y" * 100)] == [None, None]


@pytest.mark.parametrize(
    ("data", "words"),
    [(b'[{"a": 1}]', "array"), (b'{\n  "a": 1\n}', "indented"), (gzip.compress(b"{}"), "gzip")],
    ids=range(3),
)
def test_another_kind_of_file_is_named(read, data, words):
    with pytest.raises(ConfigError, match=words):
        read(data)


def test_a_gzipped_file_is_read_by_its_name_and_a_cut_one_is_named(read, tmp_path):
    packed = tmp_path / "in.jsonl.GZ"
    packed.write_bytes(gzip.compress(CLEAN.encode("utf-16")))
    assert list(read_lines(str(packed), 100)) == read(CLEAN.encode())
    packed.write_bytes(packed.read_bytes()[:-12])
    with pytest.raises(ConfigError, match="cannot be read: Compressed file ended"):
        count_lines(str(packed), 100)


@pytest.mark.parametrize(
    ("data", "custom_id"),
    [
        (rb'{"custom_id": "a\"\u00e9", "body": {"pro', 'a"é'),
        (b'{"body": "caf\xe9", "custom_id": 7}', 7),
        (b"{'custom_id': 'printed by Python', 'body': None}", "printed by Python"),
        (b'{"body": "%b", "custom_id": "last"}' % (b"x" * 3_000_000), "last"),
        (b'{"custom_id": "caf\xe9", "body": {}}', None),
        (rb'{"custom_id": "\ud800", "body": {}}', None),
        (b'{"custom_id": 12', None),
    ],
    ids=range(7),
)
def test_a_damaged_line_keeps_a_custom_id_that_is_whole(read, data, custom_id):
    assert read(data)[0].damaged_custom_id() == custom_id


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.jsonl cannot be read"):
        count_lines(str(tmp_path / "absent.jsonl"), 100)
