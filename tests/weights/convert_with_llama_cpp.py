"""Runs llama.cpp's converter on checkpoints that have no tokenizer: SOURCE OUTPUT FOLDER..."""

import json
import shutil
import sys
from pathlib import Path


def main(source, output, *folders):
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    import gguf
    from conversion import get_model_class

    # Our Qwen3-MoE has one dense layer, as no published one has.
    gguf.MODEL_TENSORS[gguf.MODEL_ARCH.QWEN3MOE] += gguf.MODEL_TENSORS[gguf.MODEL_ARCH.QWEN3]
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        copy = shutil.copytree(folder, output / folder.name)
        vocabulary = {"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}
        (copy / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts it
        converter = get_model_class(config["architectures"][0])
        converter.set_vocab = lambda self: None
        converter(copy, gguf.LlamaFileType.ALL_F32, output / f"{folder.name}.gguf").write()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
