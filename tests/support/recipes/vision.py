"""Models that take images. Each has a tokenizer that spells by letters, with its family's marks."""

import string
from dataclasses import replace

from tests.support.recipes import EXPERTS, IMAGE_TOKEN, LLAMA, WINDOW, Recipe, attention, rope

_SCALING = {"image_mean": [0.5, 0.45, 0.4], "image_std": [0.3, 0.25, 0.35]}
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,  # llama.cpp's converter numbers a projector's matrices as layers
    "num_attention_heads": 2,
}
# Large enough to show beside the patches' own embeddings.
_PLACES = {"position_embedding": (0.0, 1.0)}


def _files(marks, processor, **more):
    """`marks` are the tokens from 3 on, so the third is IMAGE_TOKEN."""
    special = ["<pad>", "<s>", "</s>", *marks]
    breaks = ["\n" * count for count in (2, 3, 4)]
    tokens = [*special, *string.printable, *breaks]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": True, **flags}
            for id, token in enumerate(special)
        ],
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(tokens)},
            "merges": [["\n", "\n"], ["\n\n", "\n\n"], ["\n\n", "\n"]],
        },
    }
    return {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>"},
        "preprocessor_config.json": {**_SCALING, **processor},
        **more,
    }


def _qwen_files(patch, video_areas):
    areas = {"shortest_edge": (4 * patch) ** 2, "longest_edge": (16 * patch) ** 2}
    return _files(
        ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        {"size": areas, "patch_size": patch, "temporal_patch_size": 2, "merge_size": 2},
        **{"video_preprocessor_config.json": {"size": video_areas}},
    )


_QWEN_TOKENS = {
    "vision_start_token_id": 3,
    "vision_end_token_id": 4,
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": 6,
}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 128,
}
_QWEN3_TEXT = {
    **LLAMA,
    **rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True),
    "num_hidden_layers": 3,
    "head_dim": 32,
}
_QWEN3_OUTER = {
    **_QWEN_TOKENS,
    "vision_config": {
        **_QWEN_TOWER,
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [0, 1],
    },
}
_QWEN3_FILES = _qwen_files(16, {"shortest_edge": 4096, "longest_edge": 6 * 96 * 64})
_GEMMA4_TOWER = {
    **_TOWER,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "patch_size": 4,
    "position_embedding_size": 256,
    "rms_norm_eps": 0.1,
}


def _gemma4(name, **more):
    text = attention.RECIPES[name]
    tokens = {"boi_token_id": 3, "eoi_token_id": 4, "image_token_id": IMAGE_TOKEN}
    processor = {"patch_size": 4, "max_soft_tokens": 70, "do_normalize": False}
    return replace(
        text,
        outer={**text.outer, **tokens, "vision_config": _GEMMA4_TOWER},
        weights={"_min$": (-2.0, 0.2), "_max$": (2.0, 0.2), **_PLACES, **text.weights},
        files=_files(["<|image>", "<image|>", "<|image|>"], processor),
        family=False,
        wrong={},
        **more,
    )


RECIPES = {
    "gemma4_vision": _gemma4(
        "gemma4"
    ),  # its projections clip, and it has embeddings for each layer
    "gemma4_moe_vision": _gemma4("gemma4_moe", wide=True),  # its image's tokens see each other
    "mistral3_vision": Recipe(
        "Mistral3ForConditionalGeneration",
        {**LLAMA, "model_type": "mistral", "sliding_window": None},
        {
            "vision_config": {**_TOWER, "image_size": 64, "patch_size": 4, "hidden_act": "silu"},
            "image_token_index": IMAGE_TOKEN,
        },
        files=_files(["[IMG_BREAK]", "[IMG_END]", "[IMG]"], {"size": {"longest_edge": 64}}),
    ),
    "idefics3": Recipe(
        "Idefics3ForConditionalGeneration",
        {**LLAMA, "model_type": "llama"},
        {
            "vision_config": {**_TOWER, "image_size": 32, "patch_size": 4},
            "scale_factor": 4,
            "image_token_id": IMAGE_TOKEN,
        },
        weights=_PLACES,
        files=_files(
            ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"],
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ),
    ),
    "qwen3_vl": Recipe(
        "Qwen3VLForConditionalGeneration", _QWEN3_TEXT, _QWEN3_OUTER, files=_QWEN3_FILES
    ),
    "qwen3_vl_moe": Recipe(
        "Qwen3VLMoeForConditionalGeneration",
        {**_QWEN3_TEXT, **EXPERTS, "moe_intermediate_size": 96, "num_experts": 8},
        _QWEN3_OUTER,
        published="Qwen--Qwen3-VL-30B-A3B-Instruct",
        files=_QWEN3_FILES,
        wide=True,
    ),
    "qwen2_5_vl": Recipe(
        "Qwen2_5_VLForConditionalGeneration",
        {**LLAMA, **rope("default", mrope_section=[4, 6, 6])},
        {
            **_QWEN_TOKENS,
            "vision_config": {
                **_QWEN_TOWER,
                "window_size": 112,
                "fullatt_block_indexes": [1],
                "tokens_per_second": 3,
            },
        },
        files=_qwen_files(14, {"shortest_edge": 56 * 56, "longest_edge": 84 * 56}),
    ),
    "gemma3_vision": Recipe(
        "Gemma3ForConditionalGeneration",
        {
            **{key: value for key, value in LLAMA.items() if key != "rope_parameters"},
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        {
            "vision_config": {**_TOWER, "image_size": 48, "patch_size": 4, "layer_norm_eps": 0.3},
            "mm_tokens_per_image": 36,
            "boi_token_index": 3,
            "eoi_token_index": 4,
            "image_token_index": IMAGE_TOKEN,
        },
        weights=_PLACES,
        files=_files(
            ["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
            {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
        ),
    ),
}
