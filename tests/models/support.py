"""Drives a model on a back end directly, so that every logit can be compared."""

import json
import os
from dataclasses import replace

import numpy as np

from selfright.backends import create_backend
from selfright.backends.interface import BackendOptions, Batch
from selfright.models.blocks.shard import Shard
from selfright.models.interface import StepTokens
from selfright.models.registry import build_model, read_checkpoint
from selfright.parallel.sharding import shard_model
from selfright.protocol.config import EngineConfig
from tests.support.wide import WIDE

BACKEND = os.environ.get("SELFRIGHT_BACKEND", "cpu")
EXACT = 0.001  # the largest error, in float32 throughout
ROUNDED = 0.15  # the mean error, where activations or the cache are rounded
_PAGE = 16


def build(folder, max_model_len=256, shard=None, **options):
    config = EngineConfig(model=str(folder), **options)
    checkpoint = read_checkpoint(folder, config.load_format, config.hf_overrides)
    return shard_model(build_model(checkpoint, config, max_model_len), shard or Shard())


def logprobs(model, tokens, prefill=None, exact=True, group=None):
    """[len(tokens), vocabulary]: the first `prefill` tokens in one step, and then one a step."""
    program, stateful = _loaded(model, len(tokens), exact, group)
    stops = range(prefill or len(tokens), len(tokens) + 1)
    logits = []
    for start, stop in zip([0, *stops], stops, strict=False):
        batch = _batch(tokens, start, stop)
        step = StepTokens(
            batch.tokens, _ints(range(start, stop)), 0 * batch.tokens, batch.row_starts
        )
        batch.inputs = {name: make(step) for name, make in model.token_inputs.items()}
        if stateful:
            batch.state_in = _ints([0 if start else -1])
            batch.state_out = _ints([-1] * (stop - start - 1) + [0])
        program.run(batch)
        logits.append(program.result().astype(np.float64))
    return log_softmax(np.concatenate(logits))


def run(model, tokens, group, inputs):
    """The program, after one step over all the tokens."""
    program, _ = _loaded(model, len(tokens), True, group)
    program.run(replace(_batch(tokens, 0, len(tokens)), inputs=inputs))
    return program


def log_softmax(logits):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _loaded(model, length, exact, group):
    cache_dtype = "float32" if exact else "float16"
    options = BackendOptions(exact=exact, cache_dtype=cache_dtype, page_size=_PAGE, group=group)
    device = create_backend(BACKEND, options)
    program = device.record(model.forward, length, length)
    device.load()
    stateful = device.footprint().state_bytes > 0
    device.allocate_cache(-(-length // _PAGE), int(stateful))
    return program, stateful


def _batch(tokens, start, stop):
    return Batch(
        tokens=_ints(tokens[start:stop]),
        row_starts=_ints([0, stop - start]),
        computed=_ints([start]),
        pages=_ints([range(-(-len(tokens) // _PAGE))]),
        outputs=_ints(range(stop - start)),
    )


def _ints(values):
    return np.array(values, np.int32)


def with_few_layers_of_experts(file, folder):
    """A published config. Naming all of DeepSeek's 45,000 matrices takes seconds."""
    config = json.loads(file.read_text())
    if WIDE or not config.keys() & {"n_routed_experts", "num_experts"}:
        return file
    (folder / file.name).write_text(json.dumps(config | {"num_hidden_layers": 5}))
    return folder / file.name


def edit_tensors(folder, edit):
    """`edit` changes a dict of the checkpoint's tensors in place. They must not be bfloat16."""
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def transformers_model(folder):
    """In float32, as the class that the checkpoint names."""
    import torch
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, dtype=torch.float32)


def transformers_logprobs(model, tokens, **inputs):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(tokens)]), **inputs).logits[0].log_softmax(-1).numpy()


def of_next_tokens(all_logprobs, tokens):
    """Each token's logprob, from the second on."""
    return all_logprobs[np.arange(len(tokens) - 1), np.asarray(tokens[1:])]


def reported(output):
    """The tokens of a RequestOutput, and the logprobs that it reports for all but the first."""
    choice = output.outputs[0]
    tokens = [*output.prompt_token_ids, *choice.token_ids]
    entries = [*output.prompt_logprobs[1:], *choice.logprobs]
    pairs = zip(entries, tokens[1:], strict=True)
    return tokens, np.array([entry[token].logprob for entry, token in pairs])
