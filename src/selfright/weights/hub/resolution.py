"""Turns what a user calls a model into a local path, downloading only if it must."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from selfright.protocol.errors import CheckpointError
from selfright.weights.files.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    gguf_shards,
    not_an_adapter,
    weight_files,
    weight_names,
)
from selfright.weights.hub.downloads import HuggingFace, ModelScope, Remote
from selfright.weights.hub.names import hub_name, is_set
from selfright.weights.hub.refusals import UnreachableError
from selfright.weights.hub.snapshots import (
    absent,
    clients_listing,
    doubtful_file,
    lacking_files,
    read_listing,
    save_listing,
    small_files,
)

if TYPE_CHECKING:
    from selfright.protocol.config import EngineConfig

# Called before any weights are downloaded, with a model that lacks them and with their size.
Check = Callable[[Path, int], None]


def resolve(
    model: str | os.PathLike[str],
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool = True,
    load_format: str = "auto",
    pools: bool = False,
    check: Check | None = None,
) -> Path:
    """A model's folder or .gguf file. Once it is cached, this needs no network and no import.

    With `weights` false, only the config and tokenizer are fetched; a GGUF file holds both.
    `pools` says that the model is to pool, whatever its architecture.
    """
    wanted = _Folder(weights and load_format != "dummy", load_format, pools, check)
    return _only_gguf(_locate(os.fspath(model), wanted, revision, download_dir))


def resolve_model(config: EngineConfig, check: Check | None = None) -> Path:
    """The model that an engine is to run."""
    pools = config.runner == "pooling" or config.convert != "auto"
    path = resolve(
        config.model, config.revision, config.download_dir, True, config.load_format, pools, check
    )
    # transformers adds a local folder's adapter to the weights beside it, but not a repository's.
    is_local = os.path.exists(os.path.expanduser(config.model)) and path.parent.name != "snapshots"
    if is_local and not config.enable_lora and _AdapterFolder().find(path):
        raise CheckpointError(
            f"{path} holds a PEFT adapter, which would be left out. Serve its base with "
            f"--enable-lora --lora-modules NAME={path}. If the adapter is already merged into "
            f"weights in that folder, remove {ADAPTER_CONFIG}."
        )
    return path


def resolve_adapter(adapter: str | os.PathLike[str], download_dir: str | None = None) -> Path:
    """The folder of a PEFT adapter, given that folder or a hub name."""
    return _locate(os.fspath(adapter), _AdapterFolder(), None, download_dir)


def pull(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    check: Check | None = None,
) -> Path:
    """As `resolve`, but the hub is always asked, so that a cached branch is brought up to date."""
    remote, wanted = _on_a_hub(model, _Folder(True, "auto", False, check), revision, download_dir)
    try:
        _require_online()
        return wanted.download(remote)
    except UnreachableError as error:
        snapshot = remote.cached()
        kept = " The copy in the cache still works." if snapshot and wanted.find(snapshot) else ""
        raise CheckpointError(
            f"{remote.repo} cannot be pulled, because {remote.title} cannot be reached: "
            f"{str(error).rstrip('.')}.{kept}"
        ) from None


def _on_a_hub(
    given: str, folder: _Wanted, revision: str | None, download_dir: str | None
) -> tuple[Remote, _Wanted]:
    name = hub_name(given, revision)
    source = ModelScope if name.on_modelscope else HuggingFace
    wanted = _GgufFile(name.quant, name.file, folder.check) if name.quant or name.file else folder
    return source(name.repo, name.revision, download_dir), wanted


def _locate(given: str, folder: _Wanted, revision: str | None, download_dir: str | None) -> Path:
    local = Path(os.path.expanduser(given))
    if given and os.path.exists(local):
        return local.absolute()
    remote, wanted = _on_a_hub(given, folder, revision, download_dir)
    snapshot = remote.cached()
    found = snapshot and wanted.find(snapshot)
    if found:
        return _completed(remote, found, wanted) if isinstance(wanted, _Folder) else found
    try:
        _require_online()
        return wanted.download(remote)
    except UnreachableError as error:
        raise CheckpointError(
            f"{given!r} is not a local folder and is not wholly in the cache, and {remote.title} "
            f"cannot be reached: {error}. Go online once, or give a local folder."
        ) from None


def _completed(remote: Remote, snapshot: Path, wanted: _Folder) -> Path:
    """Fetches what the repository's file list has and the snapshot lacks, from the same commit."""
    listed = read_listing(remote.listing_file(snapshot)) or clients_listing(snapshot)
    if listed is not None and not lacking_files(snapshot, listed, with_tokenizer=True):
        return snapshot
    try:
        _require_online()
        # Asked for even if it is known: this fails at once, where a download would keep trying.
        listed = remote.pinned(snapshot).list_files()
        save_listing(remote.listing_file(snapshot), listed)
        if missing := absent(snapshot, small_files(listed)):
            remote.pinned(snapshot).fetch(missing)
    except (UnreachableError, CheckpointError) as error:
        if listed is not None and (lacking := lacking_files(snapshot, listed, False)):
            lack = f"lacks {', '.join(lacking)}"
        elif (
            listed is None
            and wanted.weights
            and (doubtful := doubtful_file(snapshot, wanted.pools))
        ):
            lack = f"was left by another program, and may lack {doubtful}"
        else:
            return snapshot
        raise CheckpointError(
            f"The cached copy of {remote.repo} {lack}, and {remote.title} cannot be asked: "
            f"{str(error).rstrip('.')}. Go online once. To serve the copy as it is, give its "
            f"folder as the model: {snapshot}"
        ) from None
    return snapshot


def _require_online() -> None:
    if is_set("HF_HUB_OFFLINE") or is_set("TRANSFORMERS_OFFLINE"):
        raise UnreachableError("offline mode is on (HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE)")


class _Wanted(Protocol):
    """Some of a repository's files."""

    @property
    def check(self) -> Check | None: ...

    def find(self, snapshot: Path) -> Path | None:
        """Where they are, if they have all been downloaded."""

    def download(self, remote: Remote) -> Path: ...


class _AdapterFolder:
    check = None

    def find(self, snapshot: Path) -> Path | None:
        has_weights = any((snapshot / name).exists() for name in ADAPTER_WEIGHTS)
        return snapshot if has_weights and (snapshot / ADAPTER_CONFIG).exists() else None

    def download(self, remote: Remote) -> Path:
        listed = remote.list_files()
        weights = [name for name in ADAPTER_WEIGHTS if name in listed]
        if not weights or ADAPTER_CONFIG not in listed:
            raise not_an_adapter(remote.repo)
        return remote.fetch([weights[0], ADAPTER_CONFIG])


@dataclass(frozen=True)
class _Folder:
    weights: bool
    load_format: str
    pools: bool
    check: Check | None

    def find(self, snapshot: Path) -> Path | None:
        if not (snapshot / "config.json").exists():
            return None
        if not self.weights:
            return snapshot
        files = weight_files(snapshot, self.load_format)
        return snapshot if files and all(file.exists() for file in files) else None

    def download(self, remote: Remote) -> Path:
        listed = remote.list_files()
        small = small_files(listed)
        weights = []
        if small and self.weights:
            names = [name for name in listed if "/" not in name]
            weights = weight_names(names, self.load_format, lambda i: remote.fetch([i]) / i)
        if not small or (self.weights and not weights):
            hint = "Check the name, and --load-format."
            if ADAPTER_CONFIG in listed:
                hint = "It is a PEFT adapter: serve its base, and name it in --lora-modules."
            if ggufs := sorted(name for name in listed if name.endswith(".gguf")):
                hint = f"Name one of its GGUF files, such as {remote.repo}/{ggufs[0]}."
            raise CheckpointError(
                f"{remote.repo} has no config.json with safetensors or pytorch_model.bin "
                f"weights. {hint}"
            )
        snapshot = remote.fetch(small)
        save_listing(remote.listing_file(snapshot), listed)
        if lost := [name for name in weights if name not in listed]:
            raise CheckpointError(
                f"{remote.repo} lacks {lost[0]}, one of its shards. Try another --revision."
            )
        if self.check and absent(snapshot, weights):
            self.check(snapshot, remote.size(weights))
        if weights:
            remote.fetch(weights)
        return snapshot


@dataclass(frozen=True)
class _GgufFile:
    quant: str | None
    file: str | None
    check: Check | None

    def find(self, snapshot: Path) -> Path | None:
        cached = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf")]
        name = self._choose(cached)
        if name and all(shard in cached for shard in gguf_shards(name)):
            return snapshot / name
        return None

    def download(self, remote: Remote) -> Path:
        listed = sorted(name for name in remote.list_files() if name.endswith(".gguf"))
        name = self._choose(listed)
        if name is None:
            raise CheckpointError(
                f"{remote.repo} has no GGUF file for {self.file or self.quant}. "
                f"Choose from: {', '.join(listed) or 'none'}."
            )
        if self.check:
            _check_gguf(remote, gguf_shards(name), self.check)
        return remote.fetch(gguf_shards(name)) / name

    def _choose(self, names: Collection[str]) -> str | None:
        if self.file:
            return self.file if self.file in names else None
        quant = re.escape(str(self.quant))
        ending = re.compile(rf"(?i)(^|[-./]){quant}(-00001-of-\d{{5}})?\.gguf$")
        matches = [name for name in names if ending.search(name) and "mmproj" not in name]
        # Q4_K_M means model-Q4_K_M before model-UD-Q4_K_M, or the model's mtp-model-Q4_K_M.
        return min(matches, key=lambda name: (len(_stem(name)), name), default=None)


def _stem(name: str) -> str:
    return re.sub(r"-00001-of-\d{5}", "", Path(name).stem)


def _check_gguf(remote: Remote, shards: list[str], check: Check) -> None:
    from selfright.weights.hub.preview import write_preview

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, Path(name).name) for name in shards]
        try:
            if all(map(partial(write_preview, remote), shards, paths)):
                check(paths[0], remote.size(shards))
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(folder, remote.repo)) from None


def _only_gguf(path: Path) -> Path:
    """A folder that holds one GGUF model and no config stands for that model."""
    if path.is_dir() and not (path / "config.json").exists():
        firsts = {
            gguf_shards(file.name)[0] for file in path.glob("*.gguf") if "mmproj" not in file.name
        }
        if len(firsts) == 1:
            return path / firsts.pop()
    return path
