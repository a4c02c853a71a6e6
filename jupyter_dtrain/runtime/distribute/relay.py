"""Passes short messages between the ranks of a group, through its first rank.

A step may make dozens of exchanges. Gloo hands each one from thread to thread, which takes ten times as long.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any

from ..system.network import listen_on_all_addresses

_KEY_BYTES, _RANK_BYTES = 32, 4
_GREETING_SECONDS = 10


class MessageRelay:
    """Connects a group's ranks to its first rank, whose address and key they read from `store`."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._is_first = rank == 0
        self._connections = _accept(store, size) if self._is_first else [_connect(store, rank)]

    def exchange(self, message: Any) -> list[Any]:
        """Returns every rank's message, in the order of the ranks."""
        try:
            if not self._is_first:
                self._connections[0].send(message)
                return list(self._connections[0].recv())
            messages = [message, *(each.recv() for each in self._connections)]
            content = pickle.dumps(messages)
            for each in self._connections:
                each.send_bytes(content)
            return messages
        except EOFError:
            raise ConnectionError("Connection closed by peer") from None


def _accept(store: Any, size: int) -> list[Connection]:
    """Returns the first rank's connections to the others, in their order. Each must send the key."""
    key = os.urandom(_KEY_BYTES)
    connections: dict[int, Connection] = {}
    with listen_on_all_addresses(0) as listener:
        listener.settimeout(None)
        store.set("relay", f"{_own_address()} {listener.getsockname()[1]} {key.hex()}")
        while len(connections) < size - 1:
            with listener.accept()[0] as peer, contextlib.suppress(OSError):
                peer.settimeout(_GREETING_SECONDS)  # a port scanner may say nothing
                with peer.makefile("rb") as stream:
                    greeting = stream.read(_RANK_BYTES + _KEY_BYTES)
                if hmac.compare_digest(greeting[_RANK_BYTES:], key):
                    peer.sendall(b"!")
                    connections[int.from_bytes(greeting[:_RANK_BYTES], "big")] = _framed(peer)
    return [connections[rank] for rank in sorted(connections)]


def _connect(store: Any, rank: int) -> Connection:
    address, port, key = store.get("relay").decode().split(" ")
    with socket.create_connection((address or os.environ["MASTER_ADDR"], int(port)), None) as first:
        first.sendall(rank.to_bytes(_RANK_BYTES, "big") + bytes.fromhex(key))
        first.recv(1)
        return _framed(first)


def _framed(peer: socket.socket) -> Connection:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())


def _own_address() -> str:
    """Returns the address by which this rank reaches rank 0, or "" on rank 0, which all ranks can reach."""
    if os.environ["DTRAIN_RANK"] == "0":
        return ""
    family, *_, address = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # sends nothing
        return str(route.getsockname()[0])
