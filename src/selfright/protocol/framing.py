"""Messages over a stream socket. A frame is a length, and then that many bytes of MessagePack."""

from __future__ import annotations

import select
import socket
import struct
import time
from typing import Any, Generic, TypeVar

import msgspec

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 18
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_encoder = msgspec.msgpack.Encoder()
_Message = TypeVar("_Message")


def frame(message: object) -> bytes:
    body = _encoder.encode(message)
    return _LENGTH.pack(len(body)) + body


class FramedSocket(Generic[_Message]):
    """`kinds` is the type of what may arrive. A lost peer raises nothing: see `open` and `error`.

    One thread may `read` while another sends. Both wait for the peer only if `blocking`.
    """

    def __init__(self, connected: socket.socket, kinds: Any, blocking: bool = False) -> None:
        connected.setblocking(blocking)
        self.socket = connected
        self.open = True  # until the peer has gone, and all of its messages have been read
        self.error: OSError | None = None
        self._decoder: msgspec.msgpack.Decoder[_Message] = msgspec.msgpack.Decoder(kinds)
        self._unsent = bytearray()
        self._undecoded = bytearray()
        self._read_buffer = memoryview(bytearray(_READ_BYTES))

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def watch(self, poller: select.poll) -> None:
        """Registers the events at which `receive` has something to do."""
        poller.register(self.socket, select.POLLIN | select.POLLOUT * self.has_unsent)

    def send(self, message: object) -> None:
        """What the socket does not take is kept for `flush` or `receive`."""
        self._unsent += frame(message)
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError as error:
            self.error = error
            self._unsent.clear()

    def read(self) -> list[_Message]:
        """The whole messages that have arrived."""
        messages: list[_Message] = []
        while self.open and not messages:
            try:
                size = self.socket.recv_into(self._read_buffer)
            except BlockingIOError:
                break
            except OSError as error:
                self.error, size = error, 0
            self.open = size > 0
            self._undecoded += self._read_buffer[:size]
            messages = self._decode()
        return messages

    def receive(self, timeout: float = 0.0) -> list[_Message]:
        """Flushes and reads, until a message arrives or `timeout` seconds have passed."""
        deadline = time.monotonic() + timeout
        while True:
            self.flush()
            messages = self.read()
            if messages or not self.open or (left := deadline - time.monotonic()) <= 0:
                return messages
            poller = select.poll()
            self.watch(poller)
            poller.poll(1000 * left)

    def close(self) -> None:
        self.open = False
        self.socket.close()

    def _decode(self) -> list[_Message]:
        messages, data = [], self._undecoded
        while len(data) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            if len(data) < end:
                break
            body = data[_LENGTH.size : end]
            del data[:end]
            messages.append(self._decoder.decode(body))
        return messages
