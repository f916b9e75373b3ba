"""What users call a model on a hub: owner/name, or the address of its page or of a file."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from urllib.parse import parse_qs, unquote, urlsplit

from selfright.protocol.errors import CheckpointError

# owner/name, owner/name:Q4_K_M or owner/name/file.gguf
_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?::(?P<quant>\w[\w.-]*)|/(?P<file>(?:\w[\w.-]*/)*\w[\w.-]*\.gguf))?",
    re.ASCII,
)
_HUGGING_FACE = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://"
_MODELSCOPE = r"(?:https?://)?(?:www\.)?modelscope\.cn/models/"
_FILES_PAGE = re.compile(
    r"(?P<name>[^/]+(?:/[^/]+)?)/(?P<view>tree|blob|resolve|raw|commit|file/view)"
    r"/(?P<revision>[^/]+)(?:/(?P<file>.+))?"
)
_OTHER_PAGE = re.compile(r"^([^/]+/[^/]+)/(?:files|summary|discussions(?:/\d+)?)$")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "blog", "docs")


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None = None
    file: str | None = None
    revision: str | None = None
    on_modelscope: bool = False

    def __str__(self) -> str:
        return self.repo + (
            f":{self.quant}" if self.quant else f"/{self.file}" if self.file else ""
        )


def hub_name(given: str, revision: str | None = None) -> HubName:
    """An address is only read, never fetched: the hub's own client does the fetching."""
    name = _from_address(given.strip()) or _from_name(given, given, is_set("VLLM_USE_MODELSCOPE"))
    if revision and name.revision not in (None, revision):
        raise CheckpointError(
            f"{given} is of the revision {name.revision!r}, but --revision is {revision!r}. "
            "Give one of them."
        )
    return replace(name, revision=revision or name.revision)


def shown_name(given: str) -> str:
    """What to call a model that has been found."""
    name = None if os.path.exists(os.path.expanduser(given)) else _from_address(given.strip())
    return str(name or given)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def _from_name(text: str, given: str, on_modelscope: bool) -> HubName:
    name = _NAME.fullmatch(text)
    if name is None or (text.endswith(".gguf") and not name["file"]):
        advice = "Check the path."
        if "://" in given:
            advice = "Of addresses, only a model's on Hugging Face or ModelScope will do."
        raise CheckpointError(
            f"{given!r} is not a file or folder, nor a hub name like owner/name. {advice}"
        )
    return HubName(name["repo"], name["quant"], name["file"], None, on_modelscope)


def _from_address(given: str) -> HubName | None:
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    hugging_face = _HUGGING_FACE + (f"|{re.escape(mirror)}/" if mirror else "")
    site = re.match(f"(?P<modelscope>{_MODELSCOPE})|{hugging_face}", given, re.IGNORECASE)
    if site is None:
        return None
    address = urlsplit("/" + given[site.end() :].lstrip("/"))
    on_modelscope = bool(site["modelscope"])
    path = address.path.strip("/").removesuffix(".git")
    if (kind := path.partition("/")[0]) in _NOT_MODELS:
        raise CheckpointError(f"{given} is among the hub's {kind}. Give the address of a model.")
    path = _OTHER_PAGE.sub(r"\1", path)
    page = _FILES_PAGE.fullmatch(path)
    text, file = (page["name"], unquote(page["file"] or "")) if page else (unquote(path), "")
    file = file or parse_qs(address.query).get("show_file_info", [""])[0]
    if file.endswith(".gguf"):
        text = f"{text}/{file}"
    elif "/" in file or (file and page and page["view"] == "tree"):
        raise CheckpointError(
            f"{given} is inside a folder of {text}. Give the address of the repository, or of "
            "one .gguf file."
        )
    revision = unquote(page["revision"]) if page else None
    if revision and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
        raise CheckpointError(f"{revision!r} in {given} is not a branch, a tag or a commit.")
    default = "master" if on_modelscope else "main"
    name = _from_name(text, given, on_modelscope)
    return replace(name, revision=None if revision == default else revision)
