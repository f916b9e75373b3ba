"""Qwen3-ASR on a random checkpoint, in both of its published layouts, against transformers."""

import json
import os
import re
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from selfright import LLM, SamplingParams
from selfright.frontend.transcription.dialects import dialect_for
from selfright.frontend.transcription.options import TranscriptionOptions
from selfright.protocol.errors import RequestError
from tests.support.checkpoints import edited_copy
from tests.support.speech import spoken
from tests.support.wide import wide_only

CONTROLS = ["<|im_start|>", "<|im_end|>", "<|audio_start|>", "<|audio_end|>", "<|audio_pad|>"]
PROMPT = (
    "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n<|audio_start|><|audio_pad|><|audio_end|>"
    "<|im_end|>\n<|im_start|>assistant\n"
)
PLACEHOLDER, TOKENS = 260, 262
AUDIO = {"d_model": 48, "encoder_layers": 2, "encoder_attention_heads": 3, "encoder_ffn_dim": 64}
TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
# Under the least length; part of a run; and two windows of attention.
SOUNDS = [spoken(0, 1, 2)[0][1000 : 1000 + length] for length in (3000, 27_531, 170_000)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-asr")
    config = transformers.Qwen3ASRConfig(
        audio_config={**AUDIO, "downsample_hidden_size": 8, "output_dim": 64},
        text_config={**TEXT, "model_type": "qwen3", "vocab_size": TOKENS},
        audio_token_id=PLACEHOLDER,
        eos_token_id=257,
        pad_token_id=257,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3ASRForConditionalGeneration(config).eval()
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        if tensor.ndim == 1:
            tensor.copy_(0.2 * noise + name.endswith("weight"))
        else:
            tensor.copy_(1.5 * noise * tensor[0].numel() ** -0.5)
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(["<asr_text>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, model


@pytest.fixture(scope="module")
def llm(built):
    with LLM(built[0], dtype="float32") as running:
        yield running


def generate(llm, sounds, prompt=None):
    prompt = prompt or PROMPT.format("")
    prompts = [{"prompt": prompt, "multi_modal_data": {"audio": (s, 16_000)}} for s in sounds]
    return llm.generate(prompts, PARAMS, use_tqdm=False)


def logprobs(output):
    (choice,) = output.outputs
    return [each[t].logprob for each, t in zip(choice.logprobs, choice.token_ids, strict=True)]


def test_logprobs_match_transformers(built, llm):
    extract = transformers.Qwen3ASRFeatureExtractor()
    for sound, output in zip(SOUNDS, generate(llm, SOUNDS), strict=True):
        heard, said = (
            extract(sound, sampling_rate=16_000, padding=True, return_attention_mask=True),
            output.outputs[0].token_ids,
        )
        assert PLACEHOLDER not in said
        with torch.no_grad():
            logits = built[1](
                torch.tensor([output.prompt_token_ids + said[:-1]]),
                input_features=heard.input_features,
                input_features_mask=heard.attention_mask,
            ).logits[0, -len(said) :]
        expected = logits.log_softmax(-1)[range(len(said)), said]
        assert np.abs(expected.numpy() - logprobs(output)).max() < 1e-3


def first_layout(folder, to):
    def nest(config):
        inner = ("audio_config", "text_config", "audio_token_id")
        config["thinker_config"] = {key: config.pop(key) for key in inner}

    edited_copy(folder, to, nest)
    names = {
        r"model\.language_model": "thinker.model",
        r"model\.audio_tower": "thinker.audio_tower",
    }
    names[r"model\.multi_modal_projector\.linear_"] = "thinker.audio_tower.proj"
    tensors = safetensors.torch.load_file(to / "model.safetensors")
    for old, new in names.items():
        tensors = {re.sub(f"^{old}", new, name): tensor for name, tensor in tensors.items()}
    tensors["thinker.lm_head.weight"] = tensors["thinker.model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, to / "model.safetensors")
    assert "text_config" not in json.loads((to / "config.json").read_text())
    return to


@pytest.mark.parametrize("options", [{"dtype": "float32"}, *wide_only({"quantization": "int8"})])
def test_the_layout_the_batch_and_the_workers_death_change_no_bit(built, llm, tmp_path, options):
    with LLM(first_layout(built[0], tmp_path / "first"), **options) as other:
        together = list(map(logprobs, generate(other, SOUNDS)))
        other.reset_prefix_cache()
        os.kill(other._engine.worker_pids[0][0], signal.SIGKILL)
        assert [logprobs(*generate(other, [sound])) for sound in SOUNDS] == together
    assert (together == list(map(logprobs, generate(llm, SOUNDS)))) == ("dtype" in options)


def test_a_transcript_is_what_follows_the_published_prompt(llm):
    letters = llm.get_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
    sampling = {"max_tokens": 12, "allowed_token_ids": letters, "seed": 1}
    options = {"language": "de", "prompt": "Names", "temperature": 0.5, "sampling": sampling}
    (transcript,) = llm.transcribe(SOUNDS[1], use_tqdm=False, **options)
    prompt = PROMPT.format("Names") + "language German<asr_text>"
    given = {"prompt": prompt, "multi_modal_data": {"audio": SOUNDS[1]}}
    (output,) = llm.generate(given, SamplingParams(temperature=0.5, **sampling), use_tqdm=False)
    assert (transcript.text, transcript.language) == (output.outputs[0].text, "de")


@pytest.mark.parametrize(
    ("written", "opening"),
    [
        ("language French<asr_text>Oui.", (16, "fr", 0)),
        ("language None<asr_text>", (14, None, 1)),
        ("Yes.", (0, None, 0)),
    ],
)
def test_the_language_is_read_from_the_output(llm, written, opening):
    choice = SimpleNamespace(tokens=llm.get_tokenizer().encode(written))
    dialect = dialect_for(llm._engine, TranscriptionOptions())
    assert dialect.opening(SimpleNamespace(choices=[choice])) == opening


def test_what_it_cannot_do_is_refused(llm):
    refused = {"timestamps": "segment", "task": "translate", "languages": ["en", "de"]}
    for (name, value), cause in zip(refused.items(), ["no times", "translate", "one"], strict=True):
        with pytest.raises(RequestError, match=cause):
            llm.transcribe(SOUNDS[0], use_tqdm=False, **{name: value})
    with pytest.raises(RequestError, match="holds it 0 times"):
        generate(llm, SOUNDS[:1], "Hello")
