"""Runs llama.cpp's converter on checkpoints that have no tokenizer: SOURCE OUTPUT FOLDER...

A failure leaves NAME.error in place of NAME.gguf. With OLDER_LLAMA_CPP=1, it writes
Qwen3.5's projections apart, as llama.cpp 9222 wants them.
"""

import json
import os
import shutil
import sys
import traceback
from pathlib import Path

# What published configs state, where transformers saves no such key or another spelling.
_STATED = {"deepseek_v3": {"scoring_func": "sigmoid"}}
_STATED["granitemoehybrid"] = {"layer_types": ["mamba", "attention", "mamba"]}
_STATED |= {
    model_type: {"full_attention_interval": 2}
    for model_type in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
}


def _made_up_vocabulary(self):
    self.gguf_writer.add_tokenizer_model("llama")
    self.gguf_writer.add_token_list([f"t{token}" for token in range(self.hparams["vocab_size"])])


def _convert(folder, output):
    import gguf
    from conversion import get_model_class

    copy = shutil.copytree(folder, output / folder.name)
    config = json.loads((copy / "config.json").read_text())
    text = config.get("text_config", config)
    text |= _STATED.get(text["model_type"], {})
    (copy / "config.json").write_text(json.dumps(config))
    vocabulary = {"model": {"vocab": [0] * text["vocab_size"]}, "added_tokens": []}
    (copy / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts it
    kind = get_model_class(config["architectures"][0])
    if os.environ.get("OLDER_LLAMA_CPP"):
        kind._SHARED_INPUT_MERGES = ()
    converter = kind(copy, gguf.LlamaFileType.ALL_F32, output / f"{folder.name}.gguf")
    converter = getattr(converter, "impl", converter)  # Mistral 3's chooses another
    converter.set_vocab = _made_up_vocabulary.__get__(converter)
    converter.write()


def main(source, output, *folders):
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    import conversion.base
    import gguf

    # Our mixtures have one dense layer, as no published one has.
    dense = [gguf.MODEL_TENSOR[f"FFN_{name}"] for name in ("GATE", "UP", "DOWN")]
    for name in ("QWEN3MOE", "QWEN3NEXT"):
        gguf.MODEL_TENSORS[gguf.MODEL_ARCH[name]] += dense
    conversion.base.ModelBase.no_mtp = True  # transformers saves no layers for drafting
    for folder in folders:
        try:
            _convert(folder, output)
        except Exception:  # so only the tests of that family fail
            (output / f"{folder.name}.error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
