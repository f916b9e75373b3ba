"""`selfright rm`: deletes a model's download and converted weights, once it has said which."""

from __future__ import annotations

import os
import sys

from selfright.arguments import engine_options
from selfright.arguments.parser import ArgumentParser
from selfright.cli.inventory import StoredModel, real_path, stored_models
from selfright.protocol.errors import CheckpointError, ConfigError, SelfrightError
from selfright.system.host import format_bytes
from selfright.system.streams import printable
from selfright.weights.hub.names import hub_name

_DOWNLOAD_DIR = engine_options.FLAGS["download_dir"]


def main(argv: list[str]) -> int:
    purpose = "Delete models from the hub's cache, and the weights converted from them."
    parser = ArgumentParser(prog="selfright rm", description=purpose)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="as `selfright list` shows it")
    parser.add_argument(
        "--converted",
        action="store_true",
        help="only converted weights; with no MODEL, all of them",
    )
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    _DOWNLOAD_DIR.add_to(parser)
    given = parser.parse(argv)
    if not given["models"] and not given["converted"]:
        parser.error("name a model, or pass --converted")
    stored = stored_models(_DOWNLOAD_DIR.read(given.get("download_dir")))
    named = [model for name in given["models"] for model in _named(name, stored)]
    chosen = [model for model in stored if model in named or not given["models"]]
    downloads = [model.download for model in chosen if model.download and not given["converted"]]
    converted = [(model.name, file) for model in chosen for file in model.converted]
    doomed = [(each.folder, each.size, f"every download of {each.name}") for each in downloads]
    doomed += [(file.path, file.size, f"converted from {name}") for name, file in converted]
    if not doomed:
        print("There is nothing to delete.")
        return 0
    print("This will delete:")
    for path, size, what in doomed:
        print(printable(f"{format_bytes(size):>12}  {path} ({what})"))
    if downloads:
        print("Other programs share the hub's cache. One that uses this will download it again.")
    if not given["yes"] and not _agrees():
        print("Nothing was deleted.")
        return 1
    try:
        for download in downloads:
            download.delete()
        for _, file in converted:
            file.path.unlink(missing_ok=True)
    except OSError as error:
        raise SelfrightError(f"{error.filename} cannot be deleted: {error.strerror}.") from None
    print(f"Deleted {format_bytes(sum(size for _, size, _ in doomed))}.")
    return 0


def _named(given: str, stored: list[StoredModel]) -> list[StoredModel]:
    """A local model stands for its converted weights: its own files are never deleted."""
    path = real_path(given)
    if found := [model for model in stored if model.name in (given, str(path))]:
        return found
    if os.path.exists(path):
        raise ConfigError(f"No weights converted from {given} are kept, and its own files stay.")
    try:
        name = hub_name(given)
    except CheckpointError:
        name = None
    if name and (name.quant or name.file or name.revision):
        raise ConfigError(
            f"rm deletes all that was downloaded of a repository. To do that, name {name.repo}."
        )
    if found := [model for model in stored if name and model.name.lower() == name.repo.lower()]:
        return found
    raise ConfigError(f"{given} is not stored here. `selfright list` shows what is.")


def _agrees() -> bool:
    if not sys.stdin.isatty():
        raise ConfigError("There is no terminal to ask on, so nothing was deleted. Pass --yes.")
    try:
        return input("Go on? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
