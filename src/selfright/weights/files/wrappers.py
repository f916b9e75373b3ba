"""What training leaves in a checkpoint's tensors: wrappers' names, and states that are no model."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from selfright.protocol.errors import CheckpointError
from selfright.weights.files.stored import StoredTensor

# Around the whole model: DistributedDataParallel, PEFT, TRL's value head and Lightning Fabric.
_OUTER = re.compile(r"^((module|base_model\.model|pretrained_model|_forward_module)\.)+")
# Around any module: torch.compile, FSDP, activation checkpointing and a PEFT layer.
_INNER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)
# Some releases of transformers 5 saved Qwen3.5's language model and tower too deep inside it.
_TOO_DEEP = re.compile(r"(?<=^model\.)(language_model\.)+(?=language_model\.|visual\.)")
# TRL's critic, and Transformer Engine's statistics.
_ONLY_FOR_TRAINING = re.compile(r"^v_head\.summary\.|\._extra_state$")
_OF_AN_ADAPTER = re.compile(r"\.(lora_(A|B|embedding_A|embedding_B)|modules_to_save)\.")


def model_name(stored: str) -> str | None:
    """A tensor's name in the bare model, or None if only training uses it."""
    name = _TOO_DEEP.sub("", _OUTER.sub("", _INNER.sub("", stored)))
    return None if _ONLY_FOR_TRAINING.search(name) else name


def check_gathered(tensors: Collection[StoredTensor], folder: Path) -> None:
    """Each of these would otherwise be reported as a tensor that is missing or misshapen."""
    for tensor in tensors:
        if _OF_AN_ADAPTER.search(tensor.name):
            raise CheckpointError(
                f"{folder} holds a PEFT adapter that was not merged, as its tensor {tensor.name} "
                "shows. Call merge_and_unload() before save_pretrained(), or save the adapter "
                "alone and serve it with --enable-lora."
            )
        if tensor.name.endswith("_flat_param"):
            raise CheckpointError(
                f"{folder} holds one rank's flattened FSDP state ({tensor.name}), not a model. "
                "Save it again with the state dict type FULL_STATE_DICT."
            )
        if tensor.name.endswith(".weight") and tensor.shape == (0,):
            raise CheckpointError(
                f"The tensor {tensor.name} in {tensor.path} is empty: the model was saved while "
                "DeepSpeed ZeRO-3 or FSDP had it partitioned. Gather the weights (zero_to_fp32.py, "
                "or accelerate merge-weights), and serve the result."
            )
