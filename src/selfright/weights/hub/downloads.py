"""The two model hubs, behind one small interface. Their clients are imported only to download."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from platformdirs import user_cache_dir

from selfright.protocol.errors import CheckpointError
from selfright.weights.hub.pacing import patiently, response_of
from selfright.weights.hub.refusals import UnreachableError, explain

_LISTING_SECONDS = 30
_CHECKING_SECONDS = 10  # for the list of a snapshot that may do without it
_RATE_LIMIT_SECONDS = 330  # the hub counts requests in windows of five minutes
_PARALLEL_DOWNLOADS = 4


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

    def size(self, names: Sequence[str]) -> int:
        """Of files that `list_files` has listed. 0 if the hub did not say."""

    def read_range(self, name: str, start: int, stop: int) -> bytes | None:
        """None if the hub does not send parts of a file."""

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
        self._patience = _RATE_LIMIT_SECONDS if seconds == _LISTING_SECONDS else seconds
        self._cache = hugging_face_cache(cache)
        self._folder = self._cache / f"models--{repo.replace('/', '--')}"
        self._files: dict[str, Any] = {}  # as last listed
        self._gated = False

    def cached(self) -> Path | None:
        commit = self._revision
        if not re.fullmatch("[0-9a-f]{40}", commit):
            try:
                commit = (self._folder / "refs" / self._revision).read_text().strip()
            except OSError:
                return None
        snapshot = self._folder / "snapshots" / commit
        return snapshot if snapshot.is_dir() else None

    def listing_file(self, snapshot: Path) -> Path:
        return snapshot.parents[1] / ".selfright" / f"{snapshot.name}.json"

    def pinned(self, snapshot: Path) -> Remote:
        return HuggingFace(self.repo, snapshot.name, str(self._cache), _CHECKING_SECONDS)

    def list_files(self) -> list[str]:
        from huggingface_hub import HfApi

        options = {"revision": self._revision, "timeout": self._seconds, "files_metadata": True}
        with self._explained():
            info = patiently(lambda: HfApi().model_info(self.repo, **options), self._patience)
        self._gated = bool(info.gated)
        self._files = {file.rfilename: file for file in info.siblings or ()}
        return list(self._files)

    def size(self, names: Sequence[str]) -> int:
        return sum(self._files[name].size or 0 for name in names if name in self._files)

    def read_range(self, name: str, start: int, stop: int) -> bytes | None:
        from huggingface_hub import hf_hub_url

        return _read_range(hf_hub_url(self.repo, name, revision=self._revision), start, stop)

    def fetch(self, names: Sequence[str]) -> Path:
        from huggingface_hub import hf_hub_download

        def download(name: str) -> str:
            options = {"revision": self._revision, "cache_dir": self._cache}
            return str(
                patiently(lambda: hf_hub_download(self.repo, name, **options), self._patience)
            )

        with self._explained():
            self._check_room(names)
            pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
            try:
                list(pool.map(download, names[:-1]))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
            return Path(download(names[-1])).parents[names[-1].count("/")]

    def _check_room(self, names: Sequence[str]) -> None:
        """Another revision may have brought a large file already."""
        large = [file for file in map(self._files.get, names) if file and file.lfs]
        blobs = self._folder / "blobs"
        needed = sum(file.lfs.size for file in large if not (blobs / file.lfs.sha256).exists())
        self._cache.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self._cache).free):
            raise CheckpointError(
                f"{self.repo} has {needed / 2**30:,.1f} GiB still to download, and {self._cache} "
                f"has {free / 2**30:,.1f} GiB free. Make room, or choose another --download-dir."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        # The client warns of each retry and of a missing token; a real failure is raised below.
        # Only its own waits for a rate limit are long enough to be worth a line.
        logger = logging.getLogger("huggingface_hub")
        requests = logging.getLogger("huggingface_hub.utils._http")
        level = logger.level
        logger.setLevel(logging.ERROR)
        requests.setLevel(logging.WARNING)
        requests.addFilter(_is_about_waiting)
        try:
            yield
        except CheckpointError:
            raise
        except errors.HFValidationError as error:
            raise CheckpointError(
                f"{self.repo!r} is not a local folder, nor a name on Hugging Face: {error}"
            ) from None
        except Exception as error:
            if (response := response_of(error)) is not None and response.status_code >= 400:
                raise explain(response, self.repo, self._revision, self._gated) from None
            raise _download_failure(self.repo, error) from None
        finally:
            logger.setLevel(level)
            requests.setLevel(logging.NOTSET)
            requests.removeFilter(_is_about_waiting)


def _is_about_waiting(record: logging.LogRecord) -> bool:
    return record.getMessage().startswith("Rate limited")


def _read_range(url: str, start: int, stop: int) -> bytes | None:
    """None on any failure, which a download of the whole will explain."""
    from huggingface_hub.utils import build_hf_headers, get_session

    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
    with (
        suppress(Exception),
        get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_LISTING_SECONDS
        ) as response,
    ):
        if response.status_code == 206:  # anything else may be the whole file
            return bytes(response.read())
    return None


class ModelScope:
    title = "ModelScope"

    def __init__(self, repo: str, revision: str | None, cache: str | None) -> None:
        self.repo = repo
        self._revision = revision
        # ModelScope's own cache keeps one revision of a model, and its layout has changed
        # between releases, so we name the folder ourselves.
        name = repo if revision is None else f"{repo}@{revision.replace('/', '--')}"
        self._folder = modelscope_cache(cache) / "models" / name
        self._sizes: dict[str, int] = {}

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
        self._sizes = {f["Path"]: f.get("Size") or 0 for f in files if f.get("Type") != "tree"}
        return list(self._sizes)

    def size(self, names: Sequence[str]) -> int:
        return sum(self._sizes.get(name, 0) for name in names)

    def read_range(self, name: str, start: int, stop: int) -> bytes | None:
        return None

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
