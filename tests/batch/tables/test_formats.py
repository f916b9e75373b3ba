"""Tables in and out, with no engine. pandas and pyarrow are the other side."""

import datetime
import decimal
import gzip
import json
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from selfright.batch.tables.csv_table import CsvOptions
from selfright.batch.tables.files import InputTable, format_of, write_table
from selfright.batch.tables.table import Int64, Results
from selfright.protocol.errors import ConfigError, SelfrightError

CELLS = [["007", 'Fine, "really"\nfine', "1,50"], ["=1+1", "café; ☃", ""]]
CLEAN = 'id,text,price\n007,"Fine, ""really""\nfine","1,50"\n=1+1,café; ☃,\n'
SEMICOLONS = 'id;text;price\r\n007;"Fine, ""really""\nfine";1,50\r\n=1+1;"café; ☃";\r\n'


def opened(path, **options):
    format = format_of(str(path), None, "--input-format", "csv")
    return InputTable(str(path), format, ["text"], CsvOptions(**options), 1000, str(path.parent))


@pytest.fixture
def read(tmp_path):
    def read(data, name="in.csv", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [list(row.cells.values()) for row in opened(tmp_path / name, **options).table.rows()]

    return read


def convert(source, name, values=None, kind=str):
    table, target = opened(source), source.with_name(name)
    values = values or ["ok" for _ in table.table.rows()]
    results = Results({"result": kind}, ([value] for value in values))
    write_table(table, results, str(target), format_of(name, None, "--output-format", "csv"))
    return target


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.encode("utf-8-sig"),
        SEMICOLONS.replace(";", "\t").replace("\t ", "; ").encode("utf-16"),
        "sep=;\r\n" + SEMICOLONS,
        "\n" + CLEAN.replace("\n=", "\n\n  \n=") + "\n\x1a",
        CLEAN.replace("id,text,", "id, Text , ").replace(',"F', ', "F').replace(",c", ", c"),
        CLEAN.replace('50"', '50",,')[:-1] + ",,",
    ],
    ids=["clean", "semicolons", "bom", "utf-16", "sep-line", "blank-lines", "typed", "trailing"],
)
def test_a_csv_gives_the_same_cells_however_it_is_saved(read, data):
    assert read(data) == CELLS


@pytest.mark.parametrize(
    ("data", "words", "cure"),
    [
        ("Reviews of May\n\n" + CLEAN, "line 3 the header.*--skip-lines 2", {"skip_lines": 2}),
        ("Text;;\r\n" + SEMICOLONS, "line 2 the header.*--skip-lines 1", {"skip_lines": 1}),
        ("Text,May,2024\n" + CLEAN, "line 2 the header.*--skip-lines 1", {"skip_lines": 1}),
        (CLEAN.encode("gb18030"), "Line 4 .* not valid UTF-8", {"encoding": "gb18030"}),
        (CLEAN + '3,"no end,\n4,next,\n', "row at line 5 .* unclosed quote", None),
        (CLEAN + '3,"a "b" c",\n', "row at line 5 .* stray", None),
        (CLEAN + "3,yes, but,9\n", "Line 5 .* 4 cells, but its header .* has 3", None),
        (CLEAN + "3,yes, but,\n", "Line 5 .* 4 cells, but its header .* has 3", None),
        ("id,text,note\n1,yes, but,\n2,no,\n", "Line 2 .* 4 cells", None),
        (CLEAN + "3,broken\nline,9\n", "Line 5 .* 2 cells", None),
        ("text\nyes, but\n", "Line 2 .* 2 cells.* --separator tab", None),
        (CLEAN + "3," + "x" * 1000 + ",\n", "Line 5 .* longer than 1000", None),
        ("id;review\n1;a\n", "no column 'text'. Its columns are: 'id', 'review'", None),
        ("text,a,a\n", "2 columns named 'a'", None),
        ("", "is empty", None),
        (gzip.compress(CLEAN.encode()), "is a gzip file", None),
    ],
    ids=range(16),
)
def test_a_csv_that_could_be_misread_is_refused_with_the_cause(read, data, words, cure):
    with pytest.raises(ConfigError, match=words):
        read(data)
    assert cure is None or read(data, **cure) == CELLS


def test_a_header_that_looks_like_a_title_can_be_vouched_for(read):
    with pytest.raises(ConfigError, match="or else --skip-lines 0"):
        read(",text\n0,text\n")
    assert read(",text\n0,text\n", skip_lines=0) == [["0", "text"]]


def test_an_empty_row_and_unnamed_columns_come_back(read, tmp_path):
    assert read(",text,\n0,a,\n,,\n") == [["0", "a", ""], ["", "", ""]]
    assert convert(tmp_path / "in.csv", "out.csv").read_text() == ",text,,result\n0,a,,ok\n,,,ok\n"


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.csv.gz", "a.jsonl.gz", "a.parquet.gz"])
def test_cells_survive_each_format(read, tmp_path, name):
    read(CLEAN.replace("☃,", '☃,"\r"'))
    middle = opened(convert(tmp_path / "in.csv", name))
    nothing = Results({}, iter([[], []]))
    write_table(middle, nothing, str(tmp_path / "back.csv"), "csv")
    back = pd.read_csv(tmp_path / "back.csv", dtype=str)
    assert back.values.tolist() == [[*CELLS[0], "ok"], ["=1+1", "café; ☃", "\r", "ok"]]


def test_a_spreadsheets_csv_goes_back_in_its_own_form(read, tmp_path):
    read("id;text\n1;é\n".encode("utf-16"))
    written = convert(tmp_path / "in.csv", "out.csv").read_bytes()
    assert written == "id;text;result\n1;é;ok\n".encode("utf-8-sig")


def test_no_reply_is_a_formula_in_a_csv(read, tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " \n=A1", "\t1", "\r1", "\uff1dA1"]
    replies = [*formulas, "-2.5", "a=b"]
    read("text\n" + "=A1\n" * len(replies))
    table = pd.read_csv(convert(tmp_path / "in.csv", "out.csv", replies), dtype=str)
    assert list(table["result"]) == [*(f"'{text}" for text in formulas), "-2.5", "a=b"]
    assert set(table["text"]) == {"=A1"}
    parquet = pd.read_parquet(convert(tmp_path / "in.csv", "out.parquet", replies))
    assert list(parquet["result"]) == replies


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
def test_no_formula_comes_of_splitting_a_reply_at_another_separator(
    read, tmp_path, name, separator
):
    replies = ["a;=1+1", "a, @A1", "a\t+A1"]
    read("text\n" + "x\n" * len(replies))
    written = convert(tmp_path / "in.csv", name, replies)
    assert all(f'{separator}"{text}"\n' in written.read_text() for text in replies)
    assert list(pd.read_csv(written, sep=separator)["result"]) == replies


JSON_LINES = (
    '{"text":"2024-01-02","n":1.10,"id":9007199254740993,"tags":[],"odd":1,"more":{"a":1}}\n'
    '{"text":"b","n":2,"id":1,"tags":["x",null],"odd":"one","late":true}\n'
)


def test_json_values_keep_their_spelling_and_their_types(read, tmp_path):
    read(JSON_LINES, "in.jsonl")
    source = tmp_path / "in.jsonl"
    assert convert(source, "out.jsonl").read_text() == JSON_LINES.replace(
        "}\n", ',"result":"ok"}\n'
    )
    assert "\n2024-01-02,1.10,9007199254740993,[],1," in convert(source, "out.csv").read_text()
    assert pq.read_table(convert(source, "out.parquet", [-1, None], Int64)).to_pydict() == {
        "text": ["2024-01-02", "b"],
        "n": [1.1, 2.0],
        "id": [9007199254740993, 1],
        "tags": [[], ["x", None]],
        "odd": ["1", "one"],
        "more": ['{"a":1}', None],
        "late": [None, True],
        "result": [-1, None],
    }


@pytest.mark.parametrize("line", ['{"text": "cut', "[1]", '{"text": NaN}'])
def test_a_bad_line_of_json_is_named(read, line):
    with pytest.raises(ConfigError, match=r"Line 3 of .* is not a JSON object"):
        read(JSON_LINES + line, "in.jsonl")


def test_parquet_keeps_its_types_and_metadata(tmp_path):
    count = 300
    table = pa.table(
        {
            "text": pa.array(["a", None, "c"] * 100).dictionary_encode(),
            "at": pa.array(range(1, count + 1), pa.timestamp("ns")),
            "day": [datetime.date(2024, 1, 2)] * count,
            "price": [decimal.Decimal("1.50")] * count,
            "nested": [{"a": [1]}] * count,
        },
        metadata={"owner": "us"},
    )
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=200)
    values = [{"n": n} for n in range(count)]
    written = pq.read_table(convert(tmp_path / "in.parquet", "out.parquet", values, Any))
    assert written.drop_columns("result").schema.equals(table.schema)
    assert written.drop_columns("result").to_pandas().equals(table.to_pandas())
    assert written.schema.metadata == {b"owner": b"us"}
    assert list(map(json.loads, written["result"].to_pylist())) == values
    first = convert(tmp_path / "in.parquet", "out.csv").read_text().splitlines()[1]
    assert first == 'a,1970-01-01 00:00:00.000000001,2024-01-02,1.50,"{""a"":[1]}",ok'


def test_a_table_that_changed_meanwhile_leaves_the_old_output(read, tmp_path):
    read(CLEAN)
    table, target = opened(tmp_path / "in.csv"), convert(tmp_path / "in.csv", "out.csv")
    before = target.read_bytes()
    read(CLEAN + "3,late,\n")
    with pytest.raises(SelfrightError, match="changed while the job ran"):
        write_table(table, Results({}, iter([[], []])), str(target), "csv")
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "words"),
    [("in.xlsx", "workbook"), ("in.txt", "--input-format"), ("in.parquet", "read as Parquet")],
)
def test_another_kind_of_file_is_named(read, name, words):
    with pytest.raises(ConfigError, match=words):
        read(CLEAN, name)
