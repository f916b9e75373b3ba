"""Who gets in: which web pages and host names, and the holders of which keys."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from selfright.server.http.failures import HttpError
from selfright.server.options import ServerOptions
from selfright.system.log import get_logger

logger = get_logger(__name__)

# Stands for the key of the request that is being answered, and is empty where there is none.
caller: ContextVar[str] = ContextVar("caller", default="")

_LOCAL_PAGE = r"https?://(([a-z0-9-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
# The last two are what Docker's and Podman's containers call the machine that they run on.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_LOGGED_REFUSALS = 20


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        # Comparing digests hides a key's length too.
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    def identify(self, headers: Headers) -> str:
        """The value for `caller`. Raises if the server has keys, and the request none of them."""
        if not self._digests:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key", "")):
            offered = _digest(key.encode("latin-1"))
            if any(hmac.compare_digest(offered, digest) for digest in self._digests):
                return offered
        raise HttpError(
            401,
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
            "'x-api-key: KEY'.",
            code="invalid_api_key",
        )


def callers_salt(salt: str | None) -> str | None:
    """A cache salt that no request under another key can have."""
    return _digest(f"{caller.get()}{salt or ''}".encode()) if caller.get() else salt


class BrowserGuard:
    """Keeps other sites' pages away from a server that has no key.

    CORS alone only hides the reply: a page may still send a POST, and it would run. A page may
    also point its own site's name at this machine, and then only the Host header gives it away.
    """

    def __init__(self, options: ServerOptions, on_loopback: bool) -> None:
        self._options = options
        self._keyed = bool(options.api_key)
        self._origins = options.allowed_origins
        if self._origins is None:
            self._origins = ["*"] if self._keyed else []
        self._hosts = ["*"]
        if options.allowed_hosts or (on_loopback and not self._keyed):
            self._hosts = [*_LOCAL_NAMES, *options.allowed_hosts]
            if options.host and options.host != "*":
                self._hosts.append(options.host.lower())
        self._logged: set[str] = set()

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        return CORSMiddleware(
            app,
            allow_origins=self._origins or (),
            allow_origin_regex=None if self._keyed else _LOCAL_PAGE,
            allow_methods=self._options.allowed_methods,
            allow_headers=self._options.allowed_headers,
            expose_headers=["x-request-id"],
            allow_credentials=self._options.allow_credentials,
        )

    def refusal(self, headers: Headers) -> HttpError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = re.sub(r":\d*$", "", host).removesuffix(".")
        if not self._knows(name):
            return self._refuse(f"The host name {name[:200]!r}", "--allowed-hosts")
        # A proxy may have rewritten the Host header, but not what the browser says of its own page.
        if origin is None or self._keyed or headers.get("sec-fetch-site") == "same-origin":
            return None
        own = origin in (f"http://{host}", f"https://{host}")
        if own or re.fullmatch(_LOCAL_PAGE, origin) or {"*", origin} & set(self._origins or ()):
            return None
        return self._refuse(f"A page from {origin[:200]!r}", "--allowed-origins")

    def _knows(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return not name or any(
                name.endswith(known[1:]) if known.startswith("*") else name == known
                for known in self._hosts
            )
        return True  # no site can make an address mean another machine

    def _refuse(self, who: str, flag: str) -> HttpError:
        message = f"{who} is not allowed to use this server. To allow it, add it to {flag}."
        # The log says it too, because a browser shows its page nothing of the reply.
        if message not in self._logged and len(self._logged) < _LOGGED_REFUSALS:
            self._logged.add(message)
            logger.warning("%s", message)
        return HttpError(403, message, code="not_allowed")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
