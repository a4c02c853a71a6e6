"""Copies what an agent writes to a mounted object store, where a file can be written only once.

streams/<stream>                 marks a stream, so that nobody has to list all events
events/<stream>/<number>.jsonl   whole lines; each piece follows the last
results/, artifacts/<node>/      at the end
ended/<node>                     its exit status, last of all
stop                             from the follower
"""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from .events import segment_path
from .launch import STOP_FILE
from .processes import in_background
from .workspace import files_under

STREAMS, ENDED = "streams", "ended"
_LARGEST_PIECE = 2 << 20
_LONGEST_PAUSE = 5  # times the first; a long job would otherwise leave a great many small objects
_TRIES = 11  # in four minutes, which outlasts a mount's memory of a folder that was not there yet


class Mirror:
    def __init__(self, out: Path, target: Path, node: int, interval: float) -> None:
        self._out, self._target, self._node, self._interval = out, target, node, interval
        self.incarnation = sum(1 for _ in (target / STREAMS).glob(f"0-{node}-*"))
        self._stream = f"0-{node}-{self.incarnation}"
        self._lock = threading.Lock()
        self._segment = self._offset = self._pieces = 0
        self._unsent = b""  # stays the same until it is written, since a failed write may yet have been seen

    def earlier_status(self) -> int | None:
        """If this node has ended before, and the platform has merely started its container again."""
        with contextlib.suppress(OSError, ValueError):
            return int((self._target / ENDED / str(self._node)).read_bytes())
        return None

    def start(self) -> None:
        _persist(lambda: _write(self._target / STREAMS / self._stream, b"\n"))
        in_background(self._keep_up)

    def send_files(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        def send(path: Path) -> None:
            copy = self._target / path.relative_to(self._out)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)

        # A store has no links, so a link to a file becomes that file.
        paths = [
            path
            for top in ("results", "artifacts")
            for path in files_under(self._out / top)
            if path.is_file()
        ]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda path: _persist(lambda: send(path)), paths))

    def finish(self, status: int) -> None:
        _persist(self._send_all_events)
        _persist(lambda: _write(self._target / ENDED / str(self._node), b"%d\n" % status))

    def _keep_up(self) -> None:
        started = time.monotonic()
        while True:
            with contextlib.suppress(OSError):  # next time, then
                if (self._target / STOP_FILE).exists():
                    (self._out / STOP_FILE).touch()
            # A write takes longer than a progress bar's next step, so only a backlog skips the pause.
            with contextlib.suppress(OSError):
                if self._send_piece() >= _LARGEST_PIECE:
                    continue
            time.sleep(self._interval * min(_LONGEST_PAUSE, 1 + (time.monotonic() - started) / 600))

    def _send_all_events(self) -> None:
        while self._send_piece():
            pass

    def _send_piece(self) -> int:
        """Returns its size."""
        with self._lock:
            piece = self._unsent = self._unsent or self._next_lines()
            if piece:
                _write(segment_path(self._target / "events" / self._stream, self._pieces), piece)
                self._unsent, self._pieces = b"", self._pieces + 1
            return len(piece)

    def _next_lines(self) -> bytes:
        stream = self._out / "events" / self._stream
        while segment_path(stream, self._segment).exists():
            complete = segment_path(stream, self._segment + 1).exists()
            with open(segment_path(stream, self._segment), "rb") as file:
                file.seek(self._offset)
                data = file.read(_LARGEST_PIECE) + file.readline()
            lines = data[: data.rfind(b"\n") + 1]
            self._offset += len(lines)
            if lines or not complete:
                return lines
            self._segment, self._offset = self._segment + 1, 0
        return b""


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _persist(action: Callable[[], object]) -> None:
    for attempt in range(_TRIES - 1):
        with contextlib.suppress(OSError):
            action()
            return
        time.sleep(2**attempt / 4)
    action()
