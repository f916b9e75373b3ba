"""The real Hugging Face client against a hub on loopback, and a stand-in for ModelScope's."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from selfright.backends.cpu.disk_cache import DiskCache
from selfright.cli.main import main
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError
from selfright.weights.hub.names import hub_name, shown_name
from selfright.weights.hub.resolution import resolve, resolve_adapter, resolve_model
from tests.weights.mock_hub import (
    ADAPTER,
    COMMIT,
    ENCODER,
    INDEX,
    REPOS,
    SHARDS,
    SMALL,
    SPLIT,
    content,
)


def fetch_as_another_program(repo, *names):
    """One at a time, each later than the last. Some are asked for in vain."""
    from huggingface_hub import errors, hf_hub_download

    for name in names:
        with contextlib.suppress(errors.EntryNotFoundError):
            path = hf_hub_download(repo, name, cache_dir=os.environ["HF_HUB_CACHE"])
        time.sleep(0.02)  # past the step of a file system's clock
    return Path(path).parent


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    folder = resolve("team/model", weights=False)
    assert set(hub.sent) == SMALL
    assert hub.sent[-1] == "config.json"
    assert resolve("team/model", load_format="dummy") == resolve("team/model") == folder
    assert sorted(hub.sent) == sorted(SMALL | SHARDS | {INDEX})

    hub.down = True
    assert resolve("team/model", revision=COMMIT) == folder
    script = (
        "import sys; from selfright.weights.hub.resolution import resolve; "
        "print(resolve('team/model'), {'huggingface_hub', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{folder} set()\n"


def test_an_interrupted_download_is_finished(hub, monkeypatch):
    shard = resolve("team/model") / "two.safetensors"
    shard.unlink()
    hub.down = True
    with pytest.raises(CheckpointError, match=r"not wholly in the cache.*HTTP 503"):
        resolve("team/model")
    hub.down = False
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
            resolve("team/model")
    resolve("team/model")
    assert shard.exists()


@pytest.mark.parametrize(
    "fetched",
    [
        ("config.json", "tokenizer.json", "model.safetensors"),
        ("tokenizer.json", "added_tokens.json", "config.json", "model.safetensors"),
        ("config.json", "model.safetensors"),
    ],
)
def test_what_another_program_left_out_is_fetched_and_offline_is_refused(hub, fetched):
    folder = fetch_as_another_program("team/embedder", *fetched)
    hub.down = True
    with pytest.raises(CheckpointError, match=f"may lack modules.json.*Go online.*{folder}"):
        resolve("team/embedder")
    hub.down = False
    assert resolve("team/embedder") == folder
    assert sorted(hub.sent) == sorted(REPOS["team/embedder"])

    hub.down = True
    assert resolve("team/embedder") == folder
    (folder / "1_Pooling/config.json").unlink()
    with pytest.raises(CheckpointError, match=r"lacks 1_Pooling/config\.json"):
        resolve("team/embedder")


@pytest.mark.parametrize(
    "fetched",
    [
        ("tokenizer.json", "config.json", "model.safetensors"),  # as the first release did
        ("tokenizer.json", "config.json", "model.safetensors", "added_tokens.json"),
        ("config.json", "modules.json", "tokenizer_config.json", *sorted(ENCODER)),
        (".gitattributes", *sorted(ENCODER)),  # as an older client's snapshot_download did
    ],
)
def test_a_snapshot_that_is_known_to_be_whole_starts_offline_with_no_list(hub, fetched):
    folder = fetch_as_another_program("team/encoder", *fetched)
    hub.down = True
    assert resolve("team/encoder") == folder


def test_modules_json_alone_does_not_make_a_snapshot_whole(hub):
    fetch_as_another_program("team/embedder", *sorted(ENCODER), "modules.json")
    hub.down = True
    with pytest.raises(CheckpointError, match="may lack config_sentence_transformers"):
        resolve("team/embedder")


def test_a_decoder_that_is_to_pool_needs_its_pooling_files(hub):
    folder = fetch_as_another_program("team/embedder", "config.json", "model.safetensors")
    (folder / "config.json").write_text('{"architectures": ["Qwen3ForCausalLM"]}')
    (folder / "generation_config.json").write_text("{}")
    hub.down = True
    assert resolve_model(EngineConfig(model="team/embedder")) == folder
    for option in ({"runner": "pooling"}, {"convert": "embed"}):
        with pytest.raises(CheckpointError, match=r"may lack modules\.json"):
            resolve_model(EngineConfig(model="team/embedder", **option))


def test_the_clients_own_file_list_counts_offline(monkeypatch, tmp_path):
    from huggingface_hub import snapshot_download

    name, wanted = "cross-encoder/ms-marco-MiniLM-L6-v2", ["*.json", "model.safetensors"]
    blobs = resolve(name).parents[1] / "blobs"
    shutil.copytree(blobs, tmp_path / blobs.parent.name / "blobs")
    folder = Path(snapshot_download(name, cache_dir=tmp_path, allow_patterns=wanted))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve(name, download_dir=tmp_path) == folder
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"lacks tokenizer_config\.json, and"):
        resolve(name, download_dir=tmp_path)


def test_an_adapter_in_the_models_folder_is_not_left_out(tmp_path):
    for name in ENCODER | ADAPTER:
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=r"holds a PEFT adapter.*--lora-modules"):
        resolve_model(EngineConfig(model=str(tmp_path)))
    assert resolve_model(EngineConfig(model=str(tmp_path), enable_lora=True)) == tmp_path


def test_minilm_after_transformers_filled_the_cache(monkeypatch, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    whole = resolve(name)
    blobs = whole.parents[1] / "blobs"  # so that nothing large is downloaded again
    shutil.copytree(blobs, tmp_path / blobs.parent.name / "blobs")
    AutoTokenizer.from_pretrained(name, cache_dir=tmp_path)
    AutoModel.from_pretrained(name, cache_dir=tmp_path)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(CheckpointError, match=r"may lack modules\.json"):
            resolve(name, download_dir=tmp_path)
    folder = resolve(name, download_dir=tmp_path)
    for file in ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"):
        assert (folder / file).read_bytes() == (whole / file).read_bytes()


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("team/gguf:q4_k_m", {"m-Q4_K_M.gguf"}),
        ("team/gguf:UD-Q4_K_XL", {"m-UD-Q4_K_XL.gguf"}),
        ("team/gguf:Q4_K_XL", {"m-UD-Q4_K_XL.gguf"}),
        ("team/gguf:F16", {"m-F16.gguf"}),
        ("team/gguf/m-BF16.gguf", {"m-BF16.gguf"}),
        ("team/gguf:Q8_0", SPLIT),
    ],
)
def test_a_gguf_file_by_its_type_or_name(hub, name, files):
    path = resolve(name)
    assert set(hub.sent) == files
    assert path.read_bytes() == content(min(files))
    hub.down = True
    assert resolve(name) == path


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("team/typo", None, "'team/typo' is not a local folder.*no such model"),
        ("team/gated", None, "gated.*HF_TOKEN"),
        ("team/model", "v9", "no revision 'v9'"),
        ("team/adapter", None, "PEFT adapter.*--lora-modules"),
        ("team/gguf", None, "Name one of its GGUF files"),
        ("team/gguf:Q3_K", None, "no GGUF file for Q3_K.*m-Q4_K_M"),
        ("/no/such/folder", None, "not a file or folder"),
        ("models/a.gguf", None, "not a file or folder"),
        ("", None, "not a file or folder"),
    ],
)
def test_a_bad_name_says_what_to_do(hub, name, revision, message):
    with pytest.raises(CheckpointError, match=message):
        resolve(name, revision)


def test_hf_token_opens_a_gated_model_and_hf_home_holds_it(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert resolve("team/gated", weights=False).is_relative_to(tmp_path / "home" / "hub")
    assert set(hub.sent) == SMALL


def test_an_adapter(hub):
    folder = resolve_adapter("team/adapter")
    assert set(hub.sent) == {file.name for file in folder.iterdir()} == ADAPTER
    with pytest.raises(CheckpointError, match="team/model is not a PEFT adapter"):
        resolve_adapter("team/model")
    hub.down = True
    assert resolve_adapter("team/adapter") == folder


def test_modelscope(monkeypatch, tmp_path):
    def get_model_files(model_id, revision, recursive):
        return [{"Path": name, "Type": "blob"} for name in REPOS[model_id]]

    def snapshot_download(model_id, revision, local_dir, allow_patterns):
        for name in REPOS[model_id] & set(allow_patterns):
            Path(local_dir, name).parent.mkdir(parents=True, exist_ok=True)
            Path(local_dir, name).write_bytes(content(name))

    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path))
    api = SimpleNamespace(get_model_files=get_model_files)
    client = SimpleNamespace(HubApi=lambda: api, snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "modelscope", client)
    folder = resolve("team/model")
    files = {str(file.relative_to(folder)) for file in folder.rglob("?*.*")}
    assert files == SMALL | SHARDS | {INDEX, ".selfright/files.json"}

    monkeypatch.setitem(sys.modules, "modelscope", None)
    assert resolve("team/model") == folder
    with pytest.raises(CheckpointError, match="pip install modelscope"):
        resolve("team/model", revision="v2")


@pytest.mark.parametrize(
    ("address", "name", "revision"),
    [
        ("https://huggingface.co/team/model", "team/model", None),
        (" https://www.huggingface.co/team/model/?library=vllm#use\n", "team/model", None),
        ("https://huggingface.co/team/model.git", "team/model", None),
        ("https://huggingface.co/team/model/tree/refs%2Fpr%2F3", "team/model", "refs/pr/3"),
        ("https://huggingface.co/team/model/blob/main/config.json", "team/model", None),
        ("huggingface.co/gpt2/tree/main", "gpt2", None),
        ("hf.co/team/gguf:Q4_K_M", "team/gguf:Q4_K_M", None),
        ("hf://team/gguf/m.gguf", "team/gguf/m.gguf", None),
        ("https://hf.co/team/gguf/resolve/v2/a/m.gguf?download=true", "team/gguf/a/m.gguf", "v2"),
        ("https://huggingface.co/team/gguf?show_file_info=m.gguf", "team/gguf/m.gguf", None),
        ("https://huggingface.co/team/files", "team/files", None),
        ("https://modelscope.cn/models/team/model/files", "team/model", None),
    ],
)
def test_a_pasted_address_names_its_model(address, name, revision):
    found = hub_name(address)
    assert (shown_name(address), found.revision) == (name, revision)
    assert found.on_modelscope == ("modelscope" in address)


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("https://huggingface.co/datasets/team/data", "datasets"),
        ("https://huggingface.co/team/model/tree/v2/onnx", "inside a folder"),
        ("https://huggingface.co/team/model/tree/..%2Fx", "not a branch"),
        ("https://huggingface.co/team/model/tree/v1", "--revision is 'v2'"),
        ("https://huggingface.co.example/team/model", "only a model's on Hugging Face"),
    ],
)
def test_an_address_of_anything_else_is_refused(address, words):
    with pytest.raises(CheckpointError, match=words):
        hub_name(address, "v2")


def test_pull_list_and_rm(hub, tmp_path, monkeypatch, capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    def listed():
        models = json.loads(run("list", "--json"))
        return {m["name"]: (m["downloaded_bytes"], len(m["converted"])) for m in models}

    monkeypatch.setenv("SELFRIGHT_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    monkeypatch.setattr("selfright.cli.pull.check_support", None)  # these are no real models
    assert "No model" in run("list")
    pulled = run("pull", f"{os.environ['HF_ENDPOINT']}/team/model/tree/main", "team/gguf:Q4_K_M")
    hub.down = True
    folder, gguf = resolve("team/model"), resolve("team/gguf:Q4_K_M")
    assert pulled.startswith(f"{folder}\n{gguf}\n")
    assert "copy in the cache still works" in run("pull", "team/model", status=1)
    (local := tmp_path / "mine").mkdir()
    for source in (folder, gguf, local, ""):
        converted = DiskCache.open(str(source), "layout", str(source))
        assert not converted.read("a", None)
        converted.keep({"a": [b"a"]}, 60).join()
    before = listed()
    assert list(before)[:2] == ["team/gguf", "team/model"] and before[str(local)] == (0, 1)
    assert before["team/model"][0] > sum(len(content(name)) for name in SMALL | SHARDS)
    assert "m-Q4_K_M.gguf" in run("list") and before["(unnamed)"] == (0, 1)

    asked = run("rm", "team/model", status=1)
    assert str(folder.parents[1]) in asked and ".weights" in asked and "--yes" in asked
    assert "name team/gguf" in run("rm", "-y", "team/gguf:Q4_K_M", status=1)
    assert "not stored" in run("rm", "-y", "team/model", "team/other", status=1)
    assert listed() == before
    # Both repositories have the same commit.
    run("rm", "-y", "https://huggingface.co/team/model", local)
    assert listed() == {name: before[name] for name in ("team/gguf", "(unnamed)")}
    assert local.is_dir() and not folder.parents[1].exists()
    run("rm", "-y", "--converted")
    assert listed() == {"team/gguf": (before["team/gguf"][0], 0)}
    gguf.resolve().unlink()  # which the hub's client then takes for a damaged repository
    run("rm", "-y", "team/gguf")
    assert not listed()
