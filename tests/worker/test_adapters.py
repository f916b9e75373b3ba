"""LoRA in the step loop: peft's numbers, and a bad adapter that harms nobody else."""

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from benchmarks.lora import write_adapter
from selfright import LLM, SamplingParams
from selfright.lora.request import LoRARequest
from selfright.protocol.config import EngineConfig
from selfright.worker.start.plan import make_plan
from tests.backends.cpu.support import FLOAT32, matrix_of, stored
from tests.models.support import transformers_model
from tests.support.checkpoints import random_checkpoint, reference
from tests.support.step_loop import Client, adapter_in, sequence, start_loop
from tests.support.wide import wide_only

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
TARGETS = {
    "llama": [*ATTENTION, *MLP, "lm_head"],
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "gemma3": ATTENTION + MLP,
    **dict.fromkeys(wide_only("gemma4"), (*ATTENTION, *MLP, "per_layer_input_gate")),
    "qwen3_moe": ATTENTION,
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "qwen3_5": r".*language_model.*\.(\w+_proj|in_proj_\w+)",
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "opt": ["q_proj", "v_proj", "out_proj", "fc1", "fc2"],
}
PROMPT, DECODED = 48, 16


def train(family, folder, quantization=None):
    """Has peft make an adapter. Returns a function from tokens to its logprobs.

    With `quantization`, peft's base gets the weights that ours holds: they are another model's.
    """
    import peft
    import torch

    torch.manual_seed(0)
    base = transformers_model(random_checkpoint(family))
    for weight in base.parameters() if quantization else ():
        if weight.ndim == 2:
            values = matrix_of(FLOAT32, weight.detach().numpy())
            weight.data = torch.from_numpy(stored(None, values, quantization=quantization))
    settings = {"r": 6, "lora_alpha": 9, "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=TARGETS[family], **settings))
    # A saved copy of a quantised head would rightly be refused as another model's.
    model.save_pretrained(folder, save_embedding_layers=False if quantization else "auto")

    def logprobs(ids):
        with torch.no_grad():
            return model.eval()(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    return logprobs


def errors(client, adapter, prompt, logprobs):
    """Against peft, in prefill and in decode."""
    spec = sequence(1, prompt, DECODED, {"adapter": adapter}, logprobs=0, prompt_logprobs=0)
    (reply,) = client.run(spec)
    assert reply.fault is None, reply.fault
    ids = prompt + reply.tokens
    ours = [entry.logprob for entry in reply.prompt_logprobs + reply.logprobs]
    return np.abs(ours - logprobs(ids)[np.arange(len(ids) - 1), ids[1:]])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", TARGETS)
def test_logprobs_match_peft(family, tmp_path):
    prompt = reference(family)[0][:PROMPT].tolist()
    logprobs = train(family, tmp_path)
    adapter, folder = adapter_in(tmp_path), random_checkpoint(family)
    exact = Client(start_loop(folder, dtype="float32", enable_lora=True))
    assert errors(exact, adapter, prompt, logprobs).max() < 0.001
    assert errors(exact, None, prompt, logprobs).mean() > 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_logprobs_match_peft_when_activations_are_rounded(quantization, tmp_path):
    prompt = reference("llama")[0][:PROMPT].tolist()
    logprobs = train("llama", tmp_path, quantization)
    folder = random_checkpoint("llama")
    client = Client(start_loop(folder, enable_lora=True, quantization=quantization))
    assert errors(client, adapter_in(tmp_path), prompt, logprobs).mean() < 0.15
    assert errors(client, None, prompt, logprobs).mean() > 0.5


def test_a_bad_adapter_fails_only_its_own_sequences(tmp_path):
    folder = random_checkpoint("llama")
    client = Client(start_loop(folder, enable_lora=True, max_loras=1, max_lora_rank=8))

    def made(name, base=folder, rank=4):
        return adapter_in(write_adapter(base, tmp_path / name, rank, 0))

    good = made("good")
    bad = {
        "is [": made("wide", random_checkpoint("qwen3")),
        "the base lacks": made("fused", random_checkpoint("gpt2")),
        "--max-lora-rank is 8": made("deep", rank=12),
        "have changed": replace(made("stale"), fingerprint="earlier"),
        "gone": replace(good, path=str(tmp_path / "gone")),
    }

    def asking(id, adapter):
        return sequence(id, range(10, 50), spec={"adapter": adapter}, seed=0, logprobs=0)

    alone = client.run(asking(0, good), asking(1, None))
    assert alone[0] != alone[1]
    for reason, adapter in bad.items():
        refused, *others = client.run(asking(2, adapter), asking(0, good), asking(1, None))
        assert refused.fault.type == "RequestError" and reason in refused.fault.message
        assert others == alone
    (off,) = Client(start_loop(folder)).run(asking(0, good))
    assert "--enable-lora" in off.fault.message


@pytest.mark.parametrize(("form", "tolerance"), [("tensor", 0.001), ("pipeline", 0)])
def test_each_rank_applies_its_part_of_an_adapter(form, tolerance, tmp_path):
    folder, prompt = random_checkpoint("llama"), list(range(10, 50))
    good = write_adapter(folder, tmp_path / "good", 8, 0)
    tensors, random = load_file(good / "adapter_model.safetensors"), np.random.default_rng(0)
    for half, shape in (("A", (8, 512)), ("B", (128, 8))):
        values = random.normal(0, 0.1, shape).astype(np.float32)
        tensors[f"base_model.model.model.embed_tokens.lora_embedding_{half}"] = values
    save_file(tensors, good / "adapter_model.safetensors")
    wide = write_adapter(random_checkpoint("qwen3"), tmp_path / "wide", 8, 0)
    options = {"dtype": "float32", "enable_lora": True, "max_loras": 1}
    spec = sequence(1, prompt, 1, {"adapter": adapter_in(good)}, prompt_logprobs=0)
    (alone,) = Client(start_loop(folder, **options)).run(spec)

    with LLM(folder, skip_tokenizer_init=True, **options, **{f"{form}_parallel_size": 2}) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        requests = [LoRARequest(path.name, 1, str(path)) for path in (wide, good)]
        refused, served = llm.generate([prompt] * 2, params, use_tqdm=False, lora_request=requests)
    assert "the base's" in refused.outputs[0].stop_reason
    scores = [
        at[token].logprob for at, token in zip(served.prompt_logprobs[1:], prompt[1:], strict=True)
    ]
    expected = [entry.logprob for entry in alone.prompt_logprobs]
    np.testing.assert_allclose(scores, expected, rtol=0, atol=tolerance)


def test_the_plan_leaves_room_for_full_slots(tmp_path):
    folder = random_checkpoint("qwen2")
    options = {"model": str(folder), "threads": 1, "max_loras": 3, "max_lora_rank": 16}
    plain, adapted = (make_plan(EngineConfig(enable_lora=on, **options)) for on in (False, True))
    saved = write_adapter(folder, tmp_path / "a", 16, 0) / "adapter_model.safetensors"
    extra = adapted.needs.weight_bytes - plain.needs.weight_bytes
    assert 3 * saved.stat().st_size < extra < 4 * saved.stat().st_size
