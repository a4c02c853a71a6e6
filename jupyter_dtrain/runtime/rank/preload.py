"""Imports a job's framework out of the garbage collector's sight.

torch makes a million objects that live as long as the process. Scanning them as it is imported, and again as
Python exits, is a third of a short job's time.
"""

from __future__ import annotations

import atexit
import gc
import io
from collections.abc import Sequence
from contextlib import suppress

from ..graph.parts import collector_paused

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def preload(libraries: Sequence[str]) -> None:
    """Before any object of the user's exists, since what is frozen is never collected."""
    if libraries:
        atexit.register(_save_open_files)  # first, so that it runs last
        with collector_paused(), suppress(Exception):  # it fails again in the user's own line
            for name in libraries:
                __import__(name)
            gc.freeze()


def _save_open_files() -> None:
    """A frozen object may hold the job's globals, and with them a file that was never closed."""
    for file in [each for each in gc.get_objects() if type(each) in _WRITERS]:
        with suppress(OSError, ValueError):  # it is closed
            file.flush()
            gc.unfreeze()  # so that a compressed one gets its ending too
