"""Opens and reserves ports, and finds network interfaces."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct
import sys

_SIOCGIFADDR = 0x8915


class ReservedPort:
    """Holds a port that a framework can listen on later, and that no other socket is given meanwhile.

    Linux never picks a bound port for another socket, yet lets a server bind it as long as the holder doesn't
    listen. On other systems the port is only found, and released at once.
    """

    def __init__(self) -> None:
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("", 0))
        self.number: int = self._holder.getsockname()[1]
        if sys.platform != "linux":
            self._holder.close()

    def release(self) -> None:
        self._holder.close()


def listen_on_all_addresses(port: int) -> socket.socket:
    """Returns a listener for both IPv4 and IPv6, or for IPv4 alone on a machine without IPv6."""
    with contextlib.suppress(OSError, ValueError):
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def interface_of(address: str) -> str | None:
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            if address.startswith("127.") and name in ("lo", "lo0"):
                return name
            with contextlib.suppress(OSError):  # the interface has no IPv4 address, or this isn't Linux
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


def host_and_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
