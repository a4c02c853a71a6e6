"""Holds the flags and the parsers that batch backends share."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from ...spec import values
from ...spec.flags import flag
from ...storage.hosts import is_loopback

ID_TAG, STAGING_TAG = "dtrain-id", "dtrain-staging"  # the tags that identify a job on its platform


def poll_flag() -> Any:
    """Declares --poll. A `BatchBackend` uses an option of that name as its `poll_seconds`."""
    return flag("DURATION", "How often to check the job. Default: 5s.", 5, parse=values.positive_duration)


def api_address(value: Any) -> str:
    url = urlsplit(text if "://" in (text := values.text(value)) else f"https://{text}")
    if not url.hostname or url.username or url.scheme not in ("https", *["http"] * is_loopback(url.netloc)):
        raise ValueError("expected an https:// address. Plain HTTP is only for an emulator on this machine.")
    return f"{url.scheme}://{url.netloc}"
