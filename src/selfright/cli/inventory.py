"""The models on this disk: a hub's downloads, joined with the weights converted from them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from selfright.backends.cpu.disk_cache import Converted, converted_files
from selfright.weights.hub.cached import CachedModel, cached_models

UNNAMED = "(unnamed)"  # converted weights whose file does not say where they came from


@dataclass
class StoredModel:
    name: str  # a hub's, or else the path of a local model
    download: CachedModel | None = None
    converted: list[Converted] = field(default_factory=list)


def real_path(model: str) -> Path:
    """A file keeps its own name: in a hub's cache, it is a link to one with a digest's."""
    path = Path(os.path.expanduser(model))
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def stored_models(download_dir: str | None) -> list[StoredModel]:
    models = {
        cached.folder.resolve(): StoredModel(cached.name, cached)
        for cached in cached_models(download_dir)
    }
    downloads = set(models)
    for file in converted_files():
        source = real_path(file.model) if file.model else Path(UNNAMED)
        home = next((folder for folder in (source, *source.parents) if folder in downloads), source)
        models.setdefault(home, StoredModel(str(source))).converted.append(file)
    return list(models.values())
