"""What is refused before any weights come, and what the hub's own refusals are taken to mean."""

import json
import time
from email.utils import formatdate
from types import SimpleNamespace

import numpy as np
import pytest

from selfright import LLM
from selfright.cli.main import main
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.system.host import Limit
from selfright.weights.hub import pacing
from selfright.weights.hub.resolution import resolve
from selfright.worker.start import plan, preflight
from tests.support.checkpoints import random_checkpoint
from tests.weights.gguf_files import write_gguf
from tests.weights.mock_hub import INDEX

WEIGHTS = "model.safetensors"


def publish(hub, **settings):
    folder = random_checkpoint("qwen3")
    config = json.loads((folder / "config.json").read_text()) | settings
    hub.files["config.json"] = json.dumps(config).encode()
    hub.files[WEIGHTS] = (folder / WEIGHTS).read_bytes()


def supported(path, weight_bytes):
    preflight.check_support(EngineConfig(model=str(path)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
    ],
)
def test_an_unsupported_model_costs_no_weights(hub, settings, cause):
    publish(hub, **settings)
    with pytest.raises(CheckpointError, match=cause):
        resolve("team/mine", check=supported)
    assert hub.sent == ["config.json"]


def test_a_start_and_a_pull_check_first(hub, capsys):
    publish(hub, intermediate_size=2**24, hidden_size=2**16)
    with pytest.raises(ConfigError, match=r"TiB|GiB"):
        LLM("team/mine", skip_tokenizer_init=True)
    assert hub.sent == ["config.json"]

    (resolve("team/mine", weights=False) / "config.json").unlink()
    publish(hub, hidden_act="xielu")
    assert main(["pull", "team/mine"]) == 1
    assert "xielu" in capsys.readouterr().err
    assert WEIGHTS not in hub.sent


def test_a_tokenizer_is_checked_first_and_a_sound_model_starts(hub):
    publish(hub)
    with pytest.raises(CheckpointError, match="holds no tokenizer"):
        LLM("team/mine")
    assert WEIGHTS not in hub.sent
    with LLM("team/mine", skip_tokenizer_init=True) as llm:
        assert llm.generate({"prompt_token_ids": [5]}, use_tqdm=False)[0].outputs[0].token_ids


def test_a_config_that_overstates_its_precision_is_not_refused_for_it(hub, monkeypatch):
    publish(hub, dtype="float32", intermediate_size=2**21)
    config = EngineConfig(model=str(resolve("team/mine", weights=False)), max_num_batched_tokens=16)
    wide = plan.make_plan(preflight._without_weights(config)).needs.weight_bytes
    monkeypatch.setattr(plan, "memory_limit", lambda config: Limit(wide, "the test"))
    preflight.check_fit(config, wide // 2)
    with pytest.raises(ConfigError, match="the test"):
        preflight.check_fit(config, wide)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "mamba"}, "team/mine/a.gguf has the architecture 'mamba'"),
        ({"tensors": {"x": (np.zeros((1, 66), np.uint8), "TQ2_0")}}, "type TQ2_0"),
    ],
)
def test_a_gguf_file_is_judged_by_its_header(hub, options, cause, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", **{"tensors": {}} | options)
    hub.files["a.gguf"] = path.read_bytes()
    with pytest.raises(CheckpointError, match=cause):
        resolve("team/mine/a.gguf", check=supported)
    assert not hub.sent


def test_a_gguf_preview_has_every_setting_and_no_weights(hub, tmp_path):
    from selfright.models.registry import read_checkpoint

    tensors = {"output.weight": np.ones((9000, 64), np.float32)}
    tensors["rope_freqs.weight"] = np.full(16, 3, np.float32)
    path = write_gguf(tmp_path / "a.gguf", tensors, metadata={"padding": "x" * 100_000})
    hub.files["a.gguf"], seen = path.read_bytes(), []

    def look(preview, size):
        checkpoint = read_checkpoint(preview)
        last_row = checkpoint.matrix("lm_head.weight", 9000, 64).decode(8999)
        seen.extend([checkpoint.config, size, last_row.any()])

    assert resolve("team/mine/a.gguf", check=look).read_bytes() == path.read_bytes()
    assert seen == [read_checkpoint(path).config, path.stat().st_size, False]


def test_a_disk_that_is_too_small_is_named_first(hub):
    publish(hub)
    hub.sizes[WEIGHTS] = 2**60
    with pytest.raises(CheckpointError, match=r"still to download.*free.*--download-dir"):
        resolve("team/mine")
    assert WEIGHTS not in hub.sent


def test_a_repository_with_an_index_of_shards_that_are_gone(hub):
    publish(hub)
    hub.files[INDEX] = json.dumps({"weight_map": {"a": "gone.safetensors"}}).encode()
    weights = hub.files.pop(WEIGHTS)
    with pytest.raises(CheckpointError, match=r"lacks gone\.safetensors"):
        resolve("team/mine")
    hub.files[WEIGHTS] = weights
    folder = resolve("team/mine")
    hub.down = True
    assert (resolve("team/mine") / WEIGHTS).read_bytes() == weights and resolve(
        "team/mine"
    ) == folder


@pytest.fixture
def waits(monkeypatch):
    from huggingface_hub.utils import _http

    slept = []
    for module in (pacing, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=slept.append, time=time.time))
    return slept


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "7"}, [7, 7]),
        ({"RateLimit": '"api";r=0;t=55'}, [55, 55]),
        ({"RateLimit": '"api";r=40;t=55'}, [1, 2]),
        ({"Retry-After": "soon"}, [1, 2]),
    ],
)
def test_a_rate_limit_is_waited_out_as_asked(hub, waits, headers, expected):
    hub.refuse = lambda path: len(waits) < 2 and (429, dict(headers))
    assert (resolve("team/encoder") / WEIGHTS).exists()
    assert waits == expected


def test_a_rate_limit_on_a_file_is_waited_out_too(hub, waits):
    hub.refuse = lambda path: WEIGHTS in path and len(waits) < 7 and (429, {"Retry-After": "9"})
    assert (resolve("team/encoder") / WEIGHTS).exists()
    assert len(waits) == 7 and min(waits) >= 9


def test_the_wait_has_a_limit(hub, waits):
    hub.refuse = lambda path: (429, {"Retry-After": formatdate(time.time() + 150.9, usegmt=True)})
    with pytest.raises(CheckpointError, match=r"HTTP 429\), for another 1[45]\d s.*HF_TOKEN"):
        resolve("team/encoder")
    assert len(waits) == 2


@pytest.mark.parametrize(
    ("only_files", "status", "headers", "token", "cause"),
    [
        (True, 401, {"X-Error-Code": "GatedRepo"}, "", "exists, but is gated.*set HF_TOKEN"),
        (True, 403, {"X-Error-Code": "GatedRepo"}, "made-up", "gated.*HF_TOKEN is yours"),
        (True, 401, {}, "", "exists, but is gated"),
        (True, 403, {}, "made-up", "exists, but is gated"),
        (False, 401, {"X-Error-Message": "Invalid username or password."}, "", "no such model"),
        (False, 404, {"X-Error-Code": "RepoNotFound"}, "made-up", "no such model"),
        (False, 401, {"X-Error-Message": "Invalid credentials"}, "made-up", "rejects the token"),
        (False, 403, {"X-Error-Message": "It is disabled."}, "", "denies access.*disabled"),
    ],
)
def test_gated_is_told_from_missing(hub, only_files, status, headers, token, cause, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.gated = "manual" if only_files else False
    hub.refuse = lambda path: ("/resolve/" in path or not only_files) and (status, dict(headers))
    with pytest.raises(CheckpointError, match=cause):
        resolve("team/encoder")
