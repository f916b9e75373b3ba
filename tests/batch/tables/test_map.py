"""`selfright map`, with an engine."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from selfright import LLM, SamplingParams
from selfright.cli.main import main
from tests.support.checkpoints import random_checkpoint
from tests.support.server import wait_until

TEXTS = ["A calm sea", "{text} {0} {{", "word " * 5000, "", "Storm"]
ASK = ["--prompt", "Say: {text}", "--system", "Be brief.", "--max-tokens", "6", "--threads", "1"]


@pytest.fixture(scope="module")
def model():
    return str(random_checkpoint("llama", tokenizer=True))


def command(*words):
    return [sys.executable, "-m", "selfright", "map", *map(str, words)]


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("map")
    pd.DataFrame({"id": "007", "text": TEXTS}).to_csv(folder / "in.csv", index=False)
    words = command(model, "-i", "in.csv", "-o", "out.parquet", *ASK)
    subprocess.run(words, cwd=folder, check=True, timeout=200)
    return folder


@pytest.fixture
def run(model, finished, tmp_path, monkeypatch, capfd):
    """Runs the command in this process, in a copy of the finished job's folder."""

    def run(*flags, model=model):
        status = main(["map", model, "-i", "in.csv", "-o", "out.parquet", *flags])
        return status, capfd.readouterr().err

    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "job"))
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_each_row_comes_back_with_the_reply_that_chat_gives_or_its_error(model, finished):
    table = pd.read_parquet(finished / "out.parquet")
    assert list(table) == ["id", "text", "result", "error"]
    assert set(table["id"]) == {"007"} and list(table["text"]) == TEXTS
    system, good = {"role": "system", "content": "Be brief."}, [0, 1, 4]
    chats = [[system, {"role": "user", "content": f"Say: {TEXTS[n]}"}] for n in good]
    with LLM(model, threads=1) as llm:
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=6))
    assert list(table["result"][good]) == [each.outputs[0].text.strip() for each in outputs]
    assert list(table["error"].isna()) == list(table["result"].notna())
    assert "too long" in table["error"][2] and table["error"][3] == "There is nothing in text."


def test_only_mended_rows_run_and_then_none_does(run):
    before = pd.read_parquet("out.parquet")
    mended = pd.DataFrame({"note": "new", "text": ["Storm", TEXTS[0], "word", TEXTS[1]]})
    mended.to_csv("in.csv", index=False, sep=";")
    assert run(*ASK)[0] == 0
    after = pd.read_parquet("out.parquet")
    assert list(after["result"][[1, 3, 0]]) == list(before["result"][[0, 1, 4]])
    assert after["error"].isna().all() and after["result"].notna().all()
    Path("out.parquet").unlink()
    status, log = run(*ASK)
    assert status == 0 and "row/s" not in log and pd.read_parquet("out.parquet").equals(after)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt", "Tell: {text}"], "--prompt differs"),
        (["--choice", "yes", "no"], "--choice differs"),
        (["--request.top_k", "3"], "--request differs"),
        (["--prompt", "{review}"], "no column 'review'. Its columns are: 'id', 'text'"),
        (["--system", "About {id}"], "Put {id} in --prompt"),
        (["--error-column", "id"], "already has a column 'id'"),
        (["--choice", "yes,no"], "two or more"),
        (["--request.n", "2"], "cannot set n"),
        (["--truncate"], "--truncate does not apply to --prompt"),
        (["-o", "in.csv"], "both the input and the output"),
        (["-o", "notes.csv"], "it exists"),
        (["--json-schema", '{"type": "wine"}', "--overwrite"], "No row can be answered"),
    ],
    ids=range(12),
)
def test_a_mistake_is_named_and_changes_no_file(run, flags, words):
    Path("notes.csv").write_text("mine")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    status, log = run(*ASK, *flags)
    assert status == 1 and words in log
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


@pytest.mark.wide
def test_a_schemas_fields_from_standard_input_to_standard_output(model):
    fields = {"label": {"const": "=1+1"}, "change": {"enum": [-3]}}
    schema = json.dumps({"properties": fields, "required": list(fields)})
    words = command(model, "-i", "-", "-o", "-", "--prompt", "{a}", "--json-schema", schema)
    done = subprocess.run(words, input="a;b\nx;007\n", capture_output=True, text=True, timeout=200)
    assert done.stdout == "a;b;label;change;error\nx;007;'=1+1;-3;\n", done.stderr


def test_a_column_is_embedded(run):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert run("--embed", "text", "--truncate", "--overwrite", model=name)[0] == 0
    table = pd.read_parquet("out.parquet").drop(3)
    with LLM(name) as llm:
        outputs = llm.embed(table["text"], truncate_prompt_tokens=-1)
    assert {str(vector.dtype) for vector in table["embedding"]} == {"float32"}
    assert list(map(list, table["embedding"])) == [each.outputs.embedding for each in outputs]


def test_a_sampling_job_that_is_killed_ends_with_the_same_table(model, run):
    pd.DataFrame({"text": ["the same"] * 150}).to_csv("in.csv", index=False)
    flags = [*ASK, "--temperature", "1", "--max-tokens", "20"]
    progress = Path("killed.csv.progress")
    words = command(model, "-i", "in.csv", "-o", "killed.csv", *flags, "--max-num-seqs", 1)
    with subprocess.Popen(words) as job:
        try:
            wait_until(lambda: progress.exists() and b"\n" in progress.read_bytes(), 120)
        finally:
            job.kill()
    assert not Path("killed.csv").exists()
    assert run(*flags, "-o", "killed.csv")[0] == run(*flags, "-o", "calm.csv")[0] == 0
    assert Path("killed.csv").read_bytes() == Path("calm.csv").read_bytes()
    assert pd.read_csv("calm.csv")["result"].nunique() > 100
