"""What becomes of each key of an adapter_config.json. Together, these list all of PEFT's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

PEFT_RELEASE = (0, 22)  # the one whose keys these are

HONOURED = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights")
# Set, each makes an adapter do more than add up @ down to some linear layers.
REFUSED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("target_parameters", "trainable_token_indices"),
)
HARMLESS = (
    # These say which tensors there are, and each tensor is used or refused.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "bias", "ensure_weight_tying", "fan_in_fan_out"),
    # Only training reads these.
    *("lora_dropout", "inference_mode", "velora_config", "monteclora_config", "runtime_config"),
    *("megatron_config", "megatron_core"),
    # Details of an init_lora_weights, or of a refused key.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "qalora_group_size",
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
)
# The ways to start training that leave the base's weights as they were.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


def why_unusable(config: Mapping[str, Any]) -> str | None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        return f"its peft_type is {kind!r}, not 'LORA'"
    for name in REFUSED:
        if config.get(name):
            return f"it sets {name}, which is more than plain LoRA"
    if str(start := config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        return f"init_lora_weights is {start!r}, which needs an altered base"
    release = re.match(r"(\d{1,9})\.(\d{1,9})", str(config.get("peft_version")))
    if release and tuple(map(int, release.groups())) > PEFT_RELEASE:
        for name in unknown_keys(config):
            return (
                f"it sets {name}, which is newer than Selfright (if only training reads that key, "
                "delete it)"
            )
    return None


def unknown_keys(config: Mapping[str, Any]) -> list[str]:
    """Unless a newer PEFT wrote them, they are a trainer's own, and PEFT ignores them too."""
    known = {*HONOURED, *REFUSED, *HARMLESS}
    return [name for name, value in config.items() if value and name not in known]
