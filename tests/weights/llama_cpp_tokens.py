"""A recording of how llama.cpp cuts one text under each pre-tokenizer.

The vocabulary merges any two neighbouring bytes of the text, so its ids show where words end.
The recording is from conda-forge's llama.cpp 9222. To make it again:

    python -m tests.weights.llama_cpp_tokens path/to/llama-tokenize
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf.vocab

from tests.weights.gguf_files import write_gguf

RECORDED = Path(__file__).with_suffix(".json")
NAMES = ("gpt-4o", "llama4", "minimax-m2", "kimi-k2", "deepseek-v3", "glm4", "lfm2", "tekken")
NAMES += ("dbrx", "smaug-bpe", "refact", "qwen35")
TEXT = (
    "Hello, it's 1234567 and we'LL meet 3.14159 (#tag_name) at x.com/a//b;\n/usr\n\n  def f():\t"
    "return  'q'   \n Grüße, привет мир! 漢字とかな、中文text 한국어 42人 ½ 🦙🦙 ?!\r\n$var @you  "
)
# llama.cpp's Kimi K2 splitter ignores capitals, as the original's does not.
CASED = "camelCaseHTTPServer McDonald's "


def text_for(name):
    return TEXT if name == "kimi-k2" else CASED + TEXT


def write_vocabulary(path, name):
    letters = gguf.vocab.bytes_to_unicode()
    pairs = dict.fromkeys(itertools.pairwise(letters[byte] for byte in (CASED + TEXT).encode()))
    tokens = [*letters.values(), *map("".join, pairs)]
    metadata = {"model": "gpt2", "pre": name, "tokens": tokens, "token_type": [1] * len(tokens)}
    metadata |= {"merges": [" ".join(pair) for pair in pairs], "add_bos_token": False}
    return write_gguf(path, {}, metadata={f"tokenizer.ggml.{k}": v for k, v in metadata.items()})


def record(program):
    recorded = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            path = write_vocabulary(Path(folder, "a.gguf"), name)
            command = [program, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
            ids = json.loads(subprocess.check_output(command, input=text_for(name).encode()))
            recorded[name] = " ".join(map(str, ids))
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
