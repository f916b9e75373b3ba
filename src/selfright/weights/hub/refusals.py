"""What an HTTP error from Hugging Face means, and what to do about it."""

from __future__ import annotations

import re
from typing import Any

from selfright.protocol.errors import CheckpointError
from selfright.weights.hub.pacing import asked_wait


class UnreachableError(Exception):
    """The hub gave no answer, so what the cache holds is all there is."""


def explain(response: Any, repo: str, revision: str, listed_as_gated: bool) -> Exception:
    """A mirror may pass on only the status, so the repository's own listing counts too."""
    from huggingface_hub import get_token

    status, code = response.status_code, response.headers.get("X-Error-Code")
    said = response.headers.get("X-Error-Message", "")[:300]
    quoted = f" It said: {said!r}" if said else ""
    if status == 429:
        wait = asked_wait(response.headers)
        when = f", for another {wait:.0f} s" if wait and wait > 0 else ""
        more = "" if get_token() else "; setting HF_TOKEN raises the limit"
        return UnreachableError(f"it limits requests (HTTP 429){when}{more}")
    if status >= 500:
        return UnreachableError(f"it answered HTTP {status}")
    if code == "RevisionNotFound":
        return CheckpointError(f"{repo} has no revision {revision!r}. Check --revision.")
    if status == 401 and get_token() and re.search("(?i)invalid credentials|expired", said):
        return CheckpointError(
            f"Hugging Face rejects the token. Set HF_TOKEN to a valid one.{quoted}"
        )
    is_gated = listed_as_gated or re.search("(?i)gated|restricted", said)
    if code == "GatedRepo" or (status in (401, 403) and is_gated):
        token = "check that HF_TOKEN is yours and may read it" if get_token() else "set HF_TOKEN"
        return CheckpointError(
            f"{repo} exists, but is gated. Accept its terms on Hugging Face, and {token}.{quoted}"
        )
    if code == "EntryNotFound":
        return CheckpointError(f"{repo} lacks a file that the model needs: {response.url}")
    if status in (401, 404):  # it answers for a private model just as for none
        token = "check that HF_TOKEN may read it" if get_token() else "set HF_TOKEN"
        return CheckpointError(
            f"{repo!r} is not a local folder, and Hugging Face has no such model (HTTP {status}). "
            f"Check the name; if it is private, {token}."
        )
    return CheckpointError(
        f"Hugging Face denies access to {repo} (HTTP {status}). Check HF_TOKEN's permissions, and "
        f"any proxy or HF_ENDPOINT.{quoted}"
    )
