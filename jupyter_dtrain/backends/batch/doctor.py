"""What the clouds' doctors share."""

from __future__ import annotations

import os

from ... import storage
from ..base import Check


def failed(subject: str, message: str) -> Check:
    """From an error whose first line is the finding, and the rest the fix."""
    finding, _, fix = message.partition("\n")
    return Check(subject, finding, fix) if fix else Check(subject, "not usable", finding)


def try_writing(staging: storage.Location) -> None:
    """Writes one small object, and removes it. Raises `StorageError`."""
    probe = staging / "dtrain" / f"doctor-{os.urandom(4).hex()}"
    probe.write(b"\n")
    probe.remove()


def check_bucket(staging: str) -> Check:
    try:
        try_writing(storage.Location(staging))
    except storage.StorageError as error:
        return Check("bucket", f"{staging} can't be written", str(error))
    return Check("bucket", f"{staging} can be written")
