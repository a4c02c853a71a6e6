"""Tells an emulator or a registry on this machine from a real service."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit


def is_loopback(address: str | None) -> bool:
    """Returns whether a URL, or HOST[:PORT], names this machine's loopback interface."""
    try:
        host = urlsplit(address if address and "://" in address else f"//{address or ''}").hostname
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
