"""What the clouds' flags share."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from ...spec import values
from ...storage.hosts import is_loopback


def api_address(value: Any) -> str:
    url = urlsplit(text if "://" in (text := values.text(value)) else f"https://{text}")
    if not url.hostname or url.username or url.scheme not in ("https", *["http"] * is_loopback(url.netloc)):
        raise ValueError("expected an https:// address. Plain HTTP is only for an emulator on this machine.")
    return f"{url.scheme}://{url.netloc}"
