"""The two model hubs, behind one small interface. Their clients are imported only to download."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from platformdirs import user_cache_dir

from selfright.protocol.errors import CheckpointError

_LISTING_SECONDS = 30
_CHECKING_SECONDS = 10  # for the list of a snapshot that may do without it
_PARALLEL_DOWNLOADS = 4


class UnreachableError(Exception):
    """The hub gave no answer, so what the cache holds is all there is."""


class Remote(Protocol):
    title: str
    repo: str

    def cached(self) -> Path | None:
        """The folder of what has been downloaded so far."""

    def listing_file(self, snapshot: Path) -> Path:
        """Where the list of that snapshot's files is kept."""

    def pinned(self, snapshot: Path) -> Remote:
        """The repository as it was when that snapshot was taken."""

    def list_files(self) -> list[str]: ...

    def fetch(self, names: Sequence[str]) -> Path:
        """Downloads files, the last one last, and returns the repository's local folder."""


def hugging_face_cache(chosen: str | None) -> Path:
    cache = chosen or os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    cache = cache or f"{os.environ.get('HF_HOME') or user_cache_dir('huggingface')}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def modelscope_cache(chosen: str | None) -> Path:
    cache = chosen or os.environ.get("MODELSCOPE_CACHE") or user_cache_dir("modelscope/hub")
    return Path(cache).expanduser().absolute()


class HuggingFace:
    title = "Hugging Face"

    def __init__(
        self, repo: str, revision: str | None, cache: str | None, seconds: float = _LISTING_SECONDS
    ) -> None:
        self.repo = repo
        self._revision = revision or "main"
        self._seconds = seconds
        self._cache = hugging_face_cache(cache)

    def cached(self) -> Path | None:
        folder = self._cache / f"models--{self.repo.replace('/', '--')}"
        commit = self._revision
        if not re.fullmatch("[0-9a-f]{40}", commit):
            try:
                commit = (folder / "refs" / self._revision).read_text().strip()
            except OSError:
                return None
        snapshot = folder / "snapshots" / commit
        return snapshot if snapshot.is_dir() else None

    def listing_file(self, snapshot: Path) -> Path:
        return snapshot.parents[1] / ".selfright" / f"{snapshot.name}.json"

    def pinned(self, snapshot: Path) -> Remote:
        return HuggingFace(self.repo, snapshot.name, str(self._cache), _CHECKING_SECONDS)

    def list_files(self) -> list[str]:
        from huggingface_hub import HfApi

        with self._explained():
            info = HfApi().model_info(self.repo, revision=self._revision, timeout=self._seconds)
        return [file.rfilename for file in info.siblings or ()]

    def fetch(self, names: Sequence[str]) -> Path:
        from huggingface_hub import hf_hub_download

        def download(name: str) -> str:
            path = hf_hub_download(self.repo, name, revision=self._revision, cache_dir=self._cache)
            return str(path)

        with self._explained():
            pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
            try:
                list(pool.map(download, names[:-1]))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
            return Path(download(names[-1])).parents[names[-1].count("/")]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        # The client warns of each retry and of a missing token; a real failure is raised below.
        logger = logging.getLogger("huggingface_hub")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        except errors.GatedRepoError:
            raise CheckpointError(
                f"{self.repo} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise CheckpointError(
                f"{self.repo} has no revision {self._revision!r}. Check --revision."
            ) from None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            status = getattr(getattr(error, "response", None), "status_code", 400)
            if status >= 500 or status == 429:
                raise UnreachableError(f"it answered HTTP {status}") from None
            raise CheckpointError(
                f"{self.repo!r} is not a local folder, and Hugging Face has no such model or "
                f"file, or denies access (HTTP {status}). Check the name; for a private model, "
                "set HF_TOKEN."
            ) from None
        except Exception as error:
            raise _download_failure(self.repo, error) from None
        finally:
            logger.setLevel(level)


class ModelScope:
    title = "ModelScope"

    def __init__(self, repo: str, revision: str | None, cache: str | None) -> None:
        self.repo = repo
        self._revision = revision
        # ModelScope's own cache keeps one revision of a model, and its layout has changed
        # between releases, so we name the folder ourselves.
        name = repo if revision is None else f"{repo}@{revision.replace('/', '--')}"
        self._folder = modelscope_cache(cache) / "models" / name

    def cached(self) -> Path | None:
        return self._folder if self._folder.is_dir() else None

    def listing_file(self, snapshot: Path) -> Path:
        return snapshot / ".selfright" / "files.json"

    def pinned(self, snapshot: Path) -> Remote:
        return self  # its folders do not say which commit they hold

    def list_files(self) -> list[str]:
        with self._client() as modelscope:
            files = modelscope.HubApi().get_model_files(
                self.repo, revision=self._revision or "master", recursive=True
            )
        return [file["Path"] for file in files if file.get("Type") != "tree"]

    def fetch(self, names: Sequence[str]) -> Path:
        with self._client() as modelscope:
            for batch in filter(None, (names[:-1], names[-1:])):
                modelscope.snapshot_download(
                    self.repo,
                    revision=self._revision,
                    local_dir=str(self._folder),
                    allow_patterns=list(batch),
                )
        return self._folder

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            import modelscope
        except ImportError:
            raise CheckpointError(
                "This model is to come from ModelScope, but its package is not installed. "
                "Run: pip install modelscope"
            ) from None
        try:
            yield modelscope
        except Exception as error:
            raise _download_failure(self.repo, error) from None


def _download_failure(repo: str, error: Exception) -> Exception:
    """The clients raise their HTTP library's errors, which differs from release to release."""
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if re.search("Connect|Timeout|Transport|LocalEntryNotFound", kinds):
        return UnreachableError(f"{type(error).__name__}: {error}")
    return CheckpointError(
        f"{repo} could not be downloaded ({type(error).__name__}: {error}). Check the name, and "
        "that the cache has room and is writable; --download-dir chooses another."
    )
