"""`selfright pull`: downloads a model ahead of its first use, or brings it up to date."""

from __future__ import annotations

import os

from selfright.arguments import engine_options
from selfright.arguments.parser import ArgumentParser
from selfright.frontend.downloading import check_support
from selfright.protocol.errors import ConfigError
from selfright.weights.hub.resolution import pull

_FLAGS = [engine_options.FLAGS[name] for name in ("revision", "download_dir", "hf_token")]


def main(argv: list[str]) -> int:
    purpose = "Download what a model needs, or update it, and print where it is."
    parser = ArgumentParser(prog="selfright pull", description=purpose)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a hub name or URL")
    for flag in _FLAGS:
        flag.add_to(parser)
    given = parser.parse(argv)
    revision, download_dir, token = (flag.read(given.get(flag.name)) for flag in _FLAGS)
    if token:
        os.environ["HF_TOKEN"] = token
    for model in given["models"]:
        if os.path.exists(os.path.expanduser(model)):
            raise ConfigError(f"{model} is a local file or folder, so there is nothing to pull.")
        print(pull(model, revision, download_dir, check_support), flush=True)
    return 0
