"""`selfright list`: the models on this disk, and the room that they take."""

from __future__ import annotations

import json
from typing import Any

from selfright.arguments import engine_options
from selfright.arguments.parser import ArgumentParser
from selfright.cli.inventory import StoredModel, stored_models
from selfright.system.host import format_bytes
from selfright.system.streams import printable

_DOWNLOAD_DIR = engine_options.FLAGS["download_dir"]


def main(argv: list[str]) -> int:
    purpose = "List the models in the hub's cache, and the weights that Selfright has converted."
    parser = ArgumentParser(prog="selfright list", description=purpose)
    parser.add_argument("--json", action="store_true", help="print JSON, with paths and bytes")
    _DOWNLOAD_DIR.add_to(parser)
    given = parser.parse(argv)
    models = [_facts(each) for each in stored_models(_DOWNLOAD_DIR.read(given.get("download_dir")))]
    if given["json"]:
        print(json.dumps(models, indent=2))
    elif models:
        print(printable(_table(models)))
    else:
        print("No model is stored. `selfright pull MODEL` downloads one.")
    return 0


def _facts(model: StoredModel) -> dict[str, Any]:
    download = model.download
    return {
        "name": model.name,
        "path": download and str(download.folder),
        "downloaded_bytes": download.size if download else 0,
        "gguf_files": download.gguf_files if download else [],
        "converted_bytes": sum(file.size for file in model.converted),
        "converted": [
            {"path": str(file.path), "bytes": file.size, "quantization": file.quantization}
            for file in model.converted
        ],
    }


def _table(models: list[dict[str, Any]]) -> str:
    sizes = ("downloaded_bytes", "converted_bytes")
    rows: list[tuple[str, ...]] = [("MODEL", "DOWNLOADED", "CONVERTED")]
    for model in models:
        rows.append((model["name"], *(_size(model[name]) for name in sizes)))
        rows += [(f"  {file}", "", "") for file in model["gguf_files"]]
    rows.append(("In all", *(_size(sum(model[name] for model in models)) for name in sizes)))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{name:{width}}  {a:>10}  {b:>10}".rstrip() for name, a, b in rows)


def _size(count: int) -> str:
    return format_bytes(count) if count else "-"
