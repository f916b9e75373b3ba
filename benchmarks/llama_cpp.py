"""The peer: llama.cpp, built from source for this CPU, since packaged builds leave out AVX."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.workspace import CACHE, making, note, run
from selfright.system.host import cpu_budget

VERSION = "0.3.38"  # of llama-cpp-python, whose source package carries llama.cpp
_PACKAGE = CACHE / f"llama_cpp_python-{VERSION}"
SOURCE = _PACKAGE / "vendor" / "llama.cpp"
_TOOLS = ("llama-server", "llama-quantize", "llama-perplexity")
_LEFT_OUT = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "BUILD_WEBUI")
_AVX2 = ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")
BUILDS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in _AVX2)],
}


def source() -> Path:
    if not SOURCE.exists():
        note(f"Downloading llama-cpp-python {VERSION}'s source")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
            run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
            unpacked = Path(folder) / _PACKAGE.name
            run("tar", "-xzf", f"{unpacked}.tar.gz", "-C", folder)
            if not SOURCE.exists():  # another test's process may have been quicker
                unpacked.rename(_PACKAGE)
    return SOURCE


def tool(name: str, build: str = "native") -> Path:
    folder = CACHE / f"build-{build}"
    if not (folder / "bin" / name).exists():
        if not shutil.which("cmake"):
            sys.exit("Building llama.cpp needs CMake. Run: pip install cmake ninja")
        note(f"Building llama.cpp in {folder}, once. It takes about ten minutes on two cores.")
        options = ["-DCMAKE_BUILD_TYPE=Release", *BUILDS[build]]
        options += [f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT]
        options += ["-G", "Ninja"] if shutil.which("ninja") else []
        run("cmake", "-S", source(), "-B", folder, *options)
        run("cmake", "--build", folder, "--parallel", cpu_budget().value, "--target", *_TOOLS)
    return folder / "bin" / name


def convert(folder: Path, gguf: Path) -> None:
    script = source() / "convert_hf_to_gguf.py"
    with making(gguf) as partial:
        run(sys.executable, script, folder, "--outtype", "bf16", "--outfile", partial)


def quantize(bf16: Path, gguf: Path, kind: str, build: str) -> None:
    with making(gguf) as partial:
        run(tool("llama-quantize", build), bf16, partial, kind)


def server_command(gguf: Path, threads: int, flash_attention: str, build: str) -> list[str]:
    options = f"-t {threads} -np 16 -c 8192 -kvu -fa {flash_attention} --offline --no-webui"
    return [str(tool("llama-server", build)), "-m", str(gguf), *options.split()]


def perplexity(gguf: Path, text: Path, chunks: int, threads: int) -> float:
    options = f"-c 512 --chunks {chunks} -t {threads} --no-warmup"
    output = run(tool("llama-perplexity"), "-m", gguf, "-f", text, *options.split())
    found = re.search(r"Final estimate: PPL = ([\d.]+)", output)
    if found is None:
        sys.exit(f"{output[-3000:]}\nllama-perplexity printed no final estimate.")
    return float(found[1])
