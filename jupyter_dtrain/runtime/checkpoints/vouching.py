"""A rank that calls `dtrain.log` is not in the midst of a save, so it notes how the folder stands.

If it then dies and the folder is still the same, it has cut nothing short.
"""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from pathlib import Path

from .looking import State, open_for_writing, state_of

_SHARE = 0.005  # of a rank's time
_SAVED_UP = 0.2  # seconds, at most


class Voucher:
    """The rank's side."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._note = _note_of(folder, int(os.environ["DTRAIN_RANK"]))
        self._state: State | None = None
        self._paid_until = 0.0

    def vouch(self) -> None:
        started = time.monotonic()
        if started < self._paid_until:
            return
        if (state := state_of(self._folder)) != self._state and not open_for_writing(self._folder):
            self._state = state
            with contextlib.suppress(OSError):
                self._note.write_bytes(_mark_of(state))
        cost = time.monotonic() - started
        self._paid_until = max(self._paid_until, started - _SAVED_UP / _SHARE) + cost / _SHARE


def has_vouched(folder: Path, rank: int, state: State) -> bool:
    try:
        return _note_of(folder, rank).read_bytes() == _mark_of(state)
    except OSError:
        return False


def _note_of(folder: Path, rank: int) -> Path:
    return folder.parents[1] / f"vouched-{rank}"  # in the node's own folder, and so no artifact


def _mark_of(state: State) -> bytes:
    text = ascii(sorted(state.items())).encode()
    return b"%d %d %d" % (len(text), zlib.crc32(text), zlib.adler32(text))
