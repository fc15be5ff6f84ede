"""The watchdog's connections: a tree with rank 0 at its root, carrying lines of JSON."""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
from collections.abc import Callable
from typing import Any

from isotrain import environment
from isotrain.runtime import host

_CONNECT = 5.0
# The most children of a rank. Two levels hold 1,057 ranks.
FAN_OUT = 32


def parent_of(rank: int) -> int:
    return (rank - 1) // FAN_OUT


class Connection:
    """Never blocks. The kernel probes the other host, so its loss closes the link."""

    def __init__(self, connection: socket.socket, silence: float) -> None:
        self.socket = connection
        self._unread = self._unsent = b""
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2}
        if not host.is_loopback(connection.getpeername()[0].removeprefix("::ffff:")):
            options["TCP_USER_TIMEOUT"] = int(silence * 1000)
        for name, value in options.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, **message: Any) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"
        with contextlib.suppress(OSError):
            self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def receive(self) -> list[dict[str, Any]] | None:
        """The whole messages that have come; None when the link has closed."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines] if data else None


def connect(
    rank: int, size: int, public: bool, gather: Callable[[Any], list[Any]], silence: float
) -> tuple[dict[int, Connection], list[int]]:
    """This rank's links by peer, and the ranks that did not reach their parent. All call it."""
    children = [child for child in range(1, size) if parent_of(child) == rank]
    password, links = secrets.token_hex(16), {}
    # The port is open only until the ranks have connected.
    with host.listen(public=public) if children else contextlib.nullcontext() as listener:
        addresses = _own_addresses() if public and listener else []
        places = gather(listener and (addresses, listener.getsockname()[1], password))
        if rank > 0 and (link := _dial(rank, *places[parent_of(rank)])):
            links[parent_of(rank)] = link
        reached = gather(rank == 0 or bool(links))
        if listener:
            links |= _answer(listener, password, sum(reached[child] for child in children))
    unreached = [peer for peer, ok in enumerate(reached) if not ok]
    return {peer: Connection(link, silence) for peer, link in links.items()}, unreached


def _own_addresses() -> list[str]:
    addresses = [socket.gethostname()]
    if main := environment.variable("MASTER_ADDR"):
        with contextlib.suppress(OSError):
            own = host.address_towards(main)
            addresses.insert(0, main if host.is_loopback(own) else own)
    return addresses


def _dial(rank: int, addresses: list[str], port: int, password: str) -> socket.socket | None:
    for address in addresses or [host.LOOPBACK]:
        with contextlib.suppress(OSError):
            link = socket.create_connection((address, port), _CONNECT)
            link.sendall(f"{password}{rank:8}".encode())
            return link
    return None


def _answer(listener: socket.socket, password: str, count: int) -> dict[int, socket.socket]:
    listener.settimeout(_CONNECT)
    links: dict[int, socket.socket] = {}
    with contextlib.suppress(TimeoutError):
        while len(links) < count:
            link, _ = listener.accept()
            link.settimeout(_CONNECT)
            with contextlib.suppress(OSError):
                hello = link.recv(len(password) + 8, socket.MSG_WAITALL)
                if secrets.compare_digest(hello[:-8], password.encode()):
                    links[int(hello[-8:])] = link
                    continue
            link.close()
    return links
