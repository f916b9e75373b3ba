"""Which of the published configs of today's most used models `doctor` accepts, and why not."""

import json
import shutil

import pytest

from selfright.cli.main import main
from tests.support.fake_host import GiB, fake_host
from tests.support.wide import WIDE

ACCEPTED = """
    LiquidAI--LFM2.5-350M
    MiniMaxAI--MiniMax-M2.7
    Qwen--Qwen3-VL-30B-A3B-Instruct
    Qwen--Qwen3-VL-8B-Instruct
    Qwen--Qwen3.5-27B
    Qwen--Qwen3.5-35B-A3B
    Qwen--Qwen3.8-2.4T-A95B-FP8
    XiaomiMiMo--MiMo-V2-Flash
    deepseek-ai--DeepSeek-V3.2
    google--gemma-4-26B-A4B
    google--gemma-4-E2B-it
    meta-llama--Llama-4-Scout-17B-16E-Instruct
    meta-models--Muse-Glimmer-30B
    mistralai--Mixtral-8x7B-v0.1
    moonshotai--Kimi-K2.5
    nvidia--Gemma-4-31B-IT-NVFP4
    nvidia--Llama-3.1-70B-Instruct-FP8
    nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8
    nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4
    nvidia--Qwen3.6-35B-A3B-NVFP4
    openai--gpt-oss-20b
    zai-org--GLM-5.3
""".split()  # noqa: SIM905
REFUSED = {
    "MiniMaxAI--MiniMax-M3": "block-sparse attention",
    "deepseek-ai--DeepSeek-V4-Flash": "hyper-connections",
    "deepseek-ai--DeepSeek-V4.1-Flash": "hyper-connections",
    "moonshotai--Kimi-K3": "Kimi delta attention",
    "zai-org--GLM-5.3-Flash": "Kimi delta attention",
}
FEW_EXPERTS = 32  # naming all of them takes seconds


@pytest.fixture
def doctor(shared_data, tmp_path, monkeypatch, capsys):
    for variable, value in fake_host(tmp_path / "host", total_memory=8192 * GiB).items():
        monkeypatch.setenv(variable, value)

    def doctor(name):
        published, folder = shared_data / "configs" / "current" / f"{name}.json", tmp_path / "model"
        config = json.loads(published.read_text())
        text = config.get("text_config", config)
        for key in () if WIDE else ("num_experts", "num_local_experts", "n_routed_experts"):
            if (text.get(key) or 0) > FEW_EXPERTS:
                text[key] = FEW_EXPERTS
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        if (scheme := published.with_suffix(".hf_quant")).exists():
            shutil.copyfile(scheme, folder / "hf_quant_config.json")
        options = "--json --host 127.0.0.1 --port 0 --load-format dummy --skip-tokenizer-init"
        main(["doctor", str(folder), *options.split()])
        return json.loads(capsys.readouterr().out)["checks"]

    return doctor


def test_every_one_is_covered(shared_data):
    files = (shared_data / "configs" / "current").glob("*.json")
    assert sorted(file.stem for file in files) == sorted([*ACCEPTED, *REFUSED])


@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.wide(sample=8)
def test_it_is_accepted(doctor, name):
    checks = doctor(name)
    assert [check["detail"] for check in checks.values() if not check["ok"]] == []
    assert checks["fit"]["fitted_context"] >= 32768


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_for_what_it_needs(doctor, name):
    finding = doctor(name)["architecture"]
    assert not finding["ok"] and REFUSED[name] in finding["detail"]
