"""The models in a hub's cache, whichever program put them there."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from selfright.weights.hub.downloads import hugging_face_cache, modelscope_cache


@dataclass(frozen=True)
class CachedModel:
    """All of one repository that has been downloaded: every revision, and unfinished files."""

    name: str
    folder: Path
    on_modelscope: bool

    @property
    def size(self) -> int:
        sizes = {}
        for parent, _, names in os.walk(self.folder):
            for name in names:
                with suppress(OSError):  # a link whose file is gone
                    status = os.stat(os.path.join(parent, name))
                    sizes[status.st_dev, status.st_ino] = status.st_size
        return sum(sizes.values())

    @property
    def gguf_files(self) -> list[str]:
        roots = [self.folder] if self.on_modelscope else self.folder.glob("snapshots/*")
        return sorted({str(f.relative_to(root)) for root in roots for f in root.rglob("*.gguf")})

    def delete(self) -> None:
        if self.folder.is_symlink():  # the files are somebody's own, kept elsewhere
            self.folder.unlink()
            return
        if not self.on_modelscope:
            self._delete_with_client()
        # The client passes over a damaged repository, and only logs what it could not delete.
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def _delete_with_client(self) -> None:
        """It knows which files other repositories share."""
        from huggingface_hub import scan_cache_dir

        cache = scan_cache_dir(self.folder.parent)
        for repo in cache.repos:
            if repo.repo_path.name == self.folder.name:
                # A copy of a repository has the same commits, so the client is shown only this one.
                alone = replace(cache, repos=frozenset([repo]))
                alone.delete_revisions(*(each.commit_hash for each in repo.revisions)).execute()


def cached_models(download_dir: str | None) -> list[CachedModel]:
    found = [
        CachedModel(folder.name.removeprefix("models--").replace("--", "/"), folder, False)
        for folder in hugging_face_cache(download_dir).glob("models--*")
        if folder.is_dir()
    ]
    # Only those that Selfright fetched are sure to be laid out as owner/name.
    found += [
        CachedModel(f"{folder.parent.name}/{folder.name}", folder, True)
        for folder in modelscope_cache(download_dir).glob("models/*/*")
        if (folder / ".selfright").is_dir() or any(folder.glob("*.gguf"))
    ]
    return sorted(found, key=lambda model: model.name.lower())
