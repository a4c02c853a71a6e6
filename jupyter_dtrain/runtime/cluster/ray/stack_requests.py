"""Requests for stacks. A running Ray job takes no message, so each is left as a package in the GCS."""

from __future__ import annotations

import contextlib
import time

from .gcs import read_package

_SECONDS_OF_QUIET = 2  # so that a short job never pays for the import of Ray
_SECONDS_A_LOOK = 0.3


def mailbox(job_id: str) -> str:
    """Named as the job's other packages are, so that it is swept away with them."""
    return f"_ray_pkg_dtrain{job_id}ask.zip"


class Asks:
    def __init__(self, job_id: str) -> None:
        self._mailbox, self._latest = mailbox(job_id), ""

    def latest(self) -> str:
        return self._latest

    def listen(self) -> None:
        """For ever. It may import Ray, which two threads can't do at once."""
        time.sleep(_SECONDS_OF_QUIET)
        while True:
            with contextlib.suppress(Exception):  # a busy GCS must not end the job
                self._latest = (read_package(self._mailbox) or b"").decode() or self._latest
            time.sleep(_SECONDS_A_LOOK)
