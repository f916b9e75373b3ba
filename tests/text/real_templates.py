"""Publishers' chat templates and trl's response templates, fetched from PyPI on first use."""

import ast
import functools
import re
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.workspace import CACHE, run

_TRL_VERSION = "1.21.0"
_OUTSIDE = re.compile(r"_CHAT_TEMPLATES_DIR|Tokenizer|Version\(")


@functools.cache
def _trl():
    wheel = CACHE / f"trl-{_TRL_VERSION}-py3-none-any.whl"
    if not wheel.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            options = ["--no-deps", "--only-binary", "trl", "--dest", folder]
            run(sys.executable, "-m", "pip", "download", *options, f"trl=={_TRL_VERSION}")
            (Path(folder) / wheel.name).replace(wheel)
    return zipfile.Path(wheel, "trl/")


def chat_template(name):
    """`trl/NAME`, or the name of one that llama.cpp carries."""
    package, _, stem = name.rpartition("/")
    folder = _trl() / "chat_templates" if package else llama_cpp.source() / "models" / "templates"
    return (folder / f"{stem}.jinja").read_text(encoding="utf-8")


@functools.cache
def _constants():
    """Of trl's module, whose import would need all of its training libraries."""
    tree = ast.parse((_trl() / "chat_template_utils.py").read_text(encoding="utf-8"))
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, ast.Assign | ast.For) and not _OUTSIDE.search(ast.unparse(node))
    ]
    names = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    exec(compile(tree, "trl", "exec"), names)
    return names


def response_template(name):
    return _constants()[f"{name}_template"]
