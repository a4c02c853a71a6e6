"""Copies what an agent writes to a mounted object store, where a file can be written only once.

streams/<stream>                 marks a stream, so that nobody has to list all events
events/<stream>/<number>.jsonl   whole lines; each piece follows the last
results/, artifacts/<node>/      at the end; with a `Sync`, artifacts also on the way, each replaced whole
checkpoints/<attempt>-<node>/    as soon as they are committed, and until they are superseded
ended/<node>                     its exit status, last of all, unless it may be restarted
stop, asks/<name>                from the follower
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..checkpoints.records import FILES
from ..protocol.agent_args import Sync
from ..protocol.events import segment_path
from ..protocol.launch import ASKS, CHECKPOINTS, STOP_FILE
from ..system.files import files_under
from ..system.processes import in_background
from .dir_sync import Attempt, DirSync

STREAMS, ENDED = "streams", "ended"
_LARGEST_PIECE = 2 << 20
_LONGEST_PAUSE = 5  # times the first; a long job would otherwise leave a great many small objects
_TRIES = 11  # in four minutes, which outlasts a mount's memory of a folder that was not there yet


class OutputUploader:
    def __init__(
        self, out: Path, target: Path, node: int, interval: float, sync: Sync | None = None, attempt: int = 0
    ) -> None:
        self._out, self._target, self._node, self._interval = out, target, node, interval
        self._sync, self._syncing, self._synced_enough = sync, threading.Lock(), threading.Event()
        self._artifacts = DirSync(target / "artifacts" / str(node))
        self._results = DirSync(target / "results")
        self._users_copy = DirSync(sync.to / (f"node-{node}" if node else "")) if sync and sync.to else None
        self._shelf = Path(CHECKPOINTS, f"{attempt}-{node}")
        self._sealed_files = DirSync(target / self._shelf / FILES)
        self._sealed_parts = DirSync(target / self._shelf)
        self.incarnation = sum(1 for _ in (target / STREAMS).glob(f"{attempt}-{node}-*"))
        self._stream = f"{attempt}-{node}-{self.incarnation}"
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

    def keep_files_up(self, written: Callable[[], dict[Path, Path]]) -> None:
        """Until `stop_syncing`. `written` gives the node's files so far, as `Workspace.written` does."""

        def keep_up(every: float) -> None:
            while not self._synced_enough.wait(every):
                with self._syncing, contextlib.suppress(OSError):
                    if not self._synced_enough.is_set():
                        self._send_artifacts(written(), _try_once)

        if self._sync:
            in_background(keep_up, self._sync.every)

    def stop_syncing(self) -> None:
        """Before the files are moved, or they would look deleted."""
        self._synced_enough.set()
        with self._syncing:
            pass

    def send_checkpoints(self) -> None:
        """Contents first. A part that outlasts its files for a moment is passed over as incomplete."""
        shelf = self._out / self._shelf
        self._sealed_files.update(_by_name(shelf / FILES), _persist)
        self._sealed_parts.update({Path(path.name): path for path in shelf.glob("*.json")}, _persist)

    def send_files(self) -> None:
        self._results.update(_by_name(self._out / "results"), _persist)
        self._send_artifacts(_by_name(self._out / "artifacts" / str(self._node)), _persist)

    def sent_files(self) -> dict[str, list[int]]:
        """Returns what `DirSync.sent` does, for all that this node has in the store but its events."""
        folders = (self._results, self._artifacts, self._sealed_files, self._sealed_parts)
        return {
            str(path.relative_to(self._target)): facts
            for copies in folders
            for path, facts in copies.sent().items()
        }

    def _send_artifacts(self, files: dict[Path, Path], attempt: Attempt) -> None:
        self._artifacts.update(files, attempt)
        if self._users_copy:  # as one tree, in which the output folder wins, as it does in a download
            theirs = (name for name in files if name.parts[0] != "notes")
            ordered = sorted(theirs, key=lambda name: name.parts[0] == "output")
            self._users_copy.update({Path(*name.parts[1:]): files[name] for name in ordered}, attempt)

    def finish(self, status: int | None) -> None:
        """Sends the last events. With no `status`, the node runs again if the platform restarts it."""
        _persist(self._send_all_events)
        if status is not None:
            _persist(lambda: _write(self._target / ENDED / str(self._node), b"%d\n" % status))

    def _keep_up(self) -> None:
        started = time.monotonic()
        while True:
            with contextlib.suppress(OSError):  # next time, then
                if (self._target / STOP_FILE).exists():
                    (self._out / STOP_FILE).touch()
                for ask in (self._target / ASKS).iterdir():
                    _write(self._out / ASKS / ask.name, b"")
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


def _by_name(folder: Path) -> dict[Path, Path]:
    return {path.relative_to(folder): path for path in files_under(folder)}


def _try_once(action: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):  # next time, then
        action()


def _persist(action: Callable[[], object]) -> None:
    for attempt in range(_TRIES - 1):
        with contextlib.suppress(OSError):
            action()
            return
        time.sleep(2**attempt / 4)
    action()
