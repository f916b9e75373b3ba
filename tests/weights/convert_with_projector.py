"""Runs llama.cpp's converter on checkpoints that see, for both files: SOURCE OUTPUT FOLDER..."""

import json
import shutil
import sys
from pathlib import Path


def convert(folder, output):
    """Of its tokenizer, only the spellings are kept."""
    import gguf
    from conversion import get_model_class
    from safetensors.torch import load_file, save_file

    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    saved = json.loads((folder / "tokenizer.json").read_text())
    tokens = list(saved["model"]["vocab"])
    saved["model"]["vocab"] = [0] * 512  # Gemma's converter counts it
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    # The converter knows only the published names and shapes.
    file = folder / "model.safetensors"
    tensors = load_file(file)
    if architecture.startswith("Qwen"):
        tensors = {n: t.mT.contiguous() if ".experts." in n else t for n, t in tensors.items()}
    if architecture.startswith("Gemma3"):
        tensors = {n.replace("_tower.", "_tower.vision_model."): t for n, t in tensors.items()}
    save_file(tensors, file)
    # The published files of SmolVLM and Mistral Small 3.1 call their language models llama.
    text = "LlamaForCausalLM" if architecture.startswith(("Idefics", "Mistral")) else architecture
    converters = {"": get_model_class(text), "mmproj-": get_model_class(architecture, mmproj=True)}
    for prefix, converter in converters.items():
        converter.set_vocab = lambda self: self.gguf_writer.add_token_list(tokens)
        file = output / f"{prefix}{folder.name}.gguf"
        converter(folder, gguf.LlamaFileType.ALL_F32, file).write()


def main(source, output, *folders):
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    for folder in folders:
        convert(shutil.copytree(folder, output / folder.name), output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
