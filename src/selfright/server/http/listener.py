"""The port and the certificate: both are tried before any weight is loaded."""

from __future__ import annotations

import errno
import ipaddress
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING

from selfright.protocol.errors import ConfigError
from selfright.server.options import ServerOptions
from selfright.system.host import allow_open_files

if TYPE_CHECKING:
    from ssl import SSLContext

EVERY_ADDRESS = "*"
LOOPBACK = "localhost"

_BACKLOG = 4096
_OPEN_FILES = 65536


@dataclass(frozen=True)
class Listener:
    sockets: list[socket.socket]  # all on one port

    @property
    def on_loopback(self) -> bool:
        return ipaddress.ip_address(self.sockets[0].getsockname()[0]).is_loopback

    def url(self, tls: bool) -> str:
        host, port = self.sockets[0].getsockname()[:2]
        shown = {"::": "0.0.0.0"}.get(host, f"[{host}]" if ":" in host else host)
        return f"{'https' if tls else 'http'}://{shown}:{port}"

    def close(self) -> None:
        for each in self.sockets:
            each.close()


def listen(host: str | None, port: int) -> Listener:
    """Listens as well as binds: until then, a second server could bind the same port."""
    allow_open_files(_OPEN_FILES)
    host = host or LOOPBACK
    try:
        return Listener(_on_loopback(port) if host == LOOPBACK else [_on_address(host, port)])
    except (OSError, UnicodeError) as error:
        where = f"port {port}" + ("" if host == EVERY_ADDRESS else f" on {host}")
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            advice = "it is already in use. Stop the program that has it, or choose another --port"
        elif code == errno.EACCES:
            advice = "that needs privileges. Choose a --port of 1024 or above"
        else:
            advice = f"{error}. --host must be an address of this machine"
        raise ConfigError(f"Cannot listen on {where}: {advice}.") from None


def _on_address(host: str, port: int) -> socket.socket:
    if host == EVERY_ADDRESS:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return socket.create_server(address, family=family, backlog=_BACKLOG)


def _on_loopback(port: int) -> list[socket.socket]:
    """Both of its addresses, because some clients look for localhost only at ::1."""
    first = _on_address("127.0.0.1", port)
    try:
        return [first, _on_address("::1", first.getsockname()[1])]
    except OSError as error:
        if error.errno == errno.EADDRINUSE and port:
            first.close()
            raise
        return [first]


def tls_context(options: ServerOptions) -> SSLContext | None:
    if options.ssl_certfile is None:
        if options.ssl_keyfile is not None:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile too.")
        return None
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
    except OSError as error:
        key = f" and --ssl-keyfile {options.ssl_keyfile}" if options.ssl_keyfile else ""
        raise ConfigError(
            f"Cannot use --ssl-certfile {options.ssl_certfile}{key}: {error}. TLS needs a PEM "
            "certificate and the unencrypted private key that belongs to it."
        ) from None
    return context
