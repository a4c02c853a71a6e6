"""Holds the checks of `doctor` that batch backends share."""

from __future__ import annotations

import os

from ... import storage
from ..base import Check
from ..staging import Staging


def failed(subject: str, message: str) -> Check:
    """Makes a check from an error message whose first line is the finding, and the rest the fix."""
    finding, _, fix = message.partition("\n")
    return Check(subject, finding, fix) if fix else Check(subject, "not usable", finding)


def try_writing(staging: str) -> None:
    """Writes one small object into staging, and removes it. Raises `StorageError`."""
    probe = Staging(staging, "doctor").shared / f"doctor-{os.urandom(4).hex()}"
    probe.write(b"\n")
    probe.remove()


def check_staging(staging: str | None, subject: str = "staging") -> Check:
    if not staging:
        return Check(subject, "none is set", "Add --staging, or put that in dtrain.toml.")
    try:
        try_writing(staging)
    except storage.StorageError as error:
        return Check(subject, f"{staging} can't be written", str(error))
    return Check(subject, f"{staging} can be written")
