"""Passes a group's id from its first rank to its other members, without the rest of the job.

Only members take part in making a process group, and PyTorch's store would end with rank 0.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import select
import socket
import weakref

_TAG_BYTES, _ID_BYTES = 32, 256
_SOCKET_TIMEOUT_S = 10
Address = tuple[str, int, bytes]  # a host, a port, and the secret that a sender must know


def _family_of(host: str) -> socket.AddressFamily:
    return socket.getaddrinfo(host, None)[0][0]


def _own_address() -> str:
    """The one from which this machine reaches the job's. Connecting by UDP sends nothing."""
    master = os.environ.get("MASTER_ADDR", "").strip("[]")
    with (
        contextlib.suppress(OSError),
        socket.socket(_family_of(master), socket.SOCK_DGRAM) as probe,
    ):
        probe.connect((master, 1))
        return str(probe.getsockname()[0])
    return socket.gethostname()


def _tag(secret: bytes, name: str) -> bytes:
    return hmac.digest(secret, name.encode(), "sha256")


def send(address: Address, name: str, id: bytes) -> None:
    """It does not wait for the receiver."""
    with socket.create_connection(address[:2], _SOCKET_TIMEOUT_S) as connection:
        connection.sendall(_tag(address[2], name) + id)


class Inbox:
    def __init__(self, on_one_machine: bool) -> None:
        host = "127.0.0.1" if on_one_machine else _own_address()
        self._listener = socket.create_server((host, 0), family=_family_of(host))
        weakref.finalize(self, self._listener.close)
        self.address: Address = host, self._listener.getsockname()[1], secrets.token_bytes(32)
        self._ids: dict[bytes, bytes] = {}

    def take(self, name: str) -> bytes | None:
        """Returns None if that id has not come yet."""
        tag = _tag(self.address[2], name)
        while tag not in self._ids and select.select([self._listener], [], [], 0)[0]:
            with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                connection.settimeout(_SOCKET_TIMEOUT_S)
                with connection.makefile("rb") as stream:
                    message = stream.read(_TAG_BYTES + _ID_BYTES)
                self._ids[message[:_TAG_BYTES]] = message[_TAG_BYTES:]
        return self._ids.pop(tag, None)
