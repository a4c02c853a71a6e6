"""Copies what an agent writes in its `out` folder to the job's store, and brings commands back."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..checkpoints.records import FILES
from ..protocol.agent_args import Sync
from ..protocol.events import segment_path
from ..protocol.launch import CHECKPOINTS
from ..system.files import files_under
from ..system.polling import poll_interval, retry
from ..system.processes import in_background
from .dir_sync import DirSync, Runner
from .relay import RelayStore
from .store import ATTRIBUTES, ENDED, STREAMS, OutputStore, PathStore, commands_in

_LARGEST_PIECE = 2 << 20
_LONGEST_PAUSE = 5  # times the interval; a long job would otherwise leave very many small objects
_TRIES = 11  # about four minutes, which is longer than a mount caches a missing folder


class OutputUploader:
    def __init__(
        self,
        out: Path,
        store: OutputStore,
        node: int,
        interval: float,
        sync: Sync | None = None,
        attempt: int = 0,
    ) -> None:
        self._out, self._store, self._node, self._interval = out, store, node, interval
        # A request to the relay is cheap, and fails only if this machine's disk does.
        relayed = isinstance(store, RelayStore)
        self._shortest_pause, self._tries, threads = (0.05, 1, 64) if relayed else (interval, _TRIES, 8)
        self._sync, self._syncing, self._sync_ended = sync, threading.Lock(), threading.Event()
        self._users_copy = None
        if sync and sync.to:
            self._users_copy = DirSync(PathStore(sync.to / (f"node-{node}" if node else ""), mounted=True))
        self._artifacts, self._checkpoints = f"artifacts/{node}", f"{CHECKPOINTS}/{attempt}-{node}"
        folders = ("results", self._artifacts, self._checkpoints, f"{self._checkpoints}/{FILES}")
        self._folders = {name: DirSync(store / name, threads) for name in folders}
        self.incarnation = sum(name.startswith(f"{attempt}-{node}-") for name in (store / STREAMS).sizes())
        self._stream = f"{attempt}-{node}-{self.incarnation}"
        self._lock = threading.Lock()
        self._segment = self._offset = self._pieces = 0
        self._unsent = b""  # resent unchanged, since a reader may have seen a write that failed

    def earlier_status(self) -> int | None:
        """Returns this node's exit status if it has ended before, and the platform has started it again."""
        with contextlib.suppress(OSError, ValueError):
            return int((self._store / ENDED / str(self._node)).read())
        return None

    def start(self) -> None:
        self._persist(lambda: (self._store / STREAMS / self._stream).write(b"\n"))
        in_background(self._run)

    def start_syncing(self, written: Callable[[], dict[Path, Path]]) -> None:
        """With --sync-every, sends the files that `written` returns at intervals, until `stop_syncing`."""

        def sync(every: float) -> None:
            while not self._sync_ended.wait(every):
                with self._syncing, contextlib.suppress(OSError):
                    if not self._sync_ended.is_set():
                        self._send_artifacts(written(), _try_once)

        if self._sync:
            in_background(sync, self._sync.every)

    def stop_syncing(self) -> None:
        """Stops the periodic sync. Call this before the files are moved, or they would look deleted."""
        self._sync_ended.set()
        with self._syncing:
            pass

    def send_checkpoints(self) -> None:
        """Sends checkpoint files, then the parts that list them. Readers skip a part with missing files."""
        self._send_folder(f"{self._checkpoints}/{FILES}")
        parts = {Path(path.name): path for path in (self._out / self._checkpoints).glob("*.json")}
        self._folders[self._checkpoints].update(parts, self._persist)

    def send_files(self) -> None:
        self._send_folder("results")
        self._send_artifacts(_with_attributes(self._out / self._artifacts), self._persist)

    def sent_files(self) -> dict[str, list[int]]:
        """Returns the `DirSync.sent` entries of all of this node's files in the store, except events."""
        return {
            f"{top}/{name}": facts
            for top, folder in self._folders.items()
            for name, facts in folder.sent().items()
        }

    def finish(self, status: int | None) -> None:
        """Sends the last events. With no `status`, the node runs again if the platform restarts it."""
        self._persist(self._send_all_events)
        if status is not None:
            self._persist(lambda: (self._store / ENDED / str(self._node)).write(b"%d\n" % status))

    def _send_folder(self, name: str) -> None:
        self._folders[name].update(_by_name(self._out / name), self._persist)

    def _send_artifacts(self, files: dict[Path, Path], run: Runner) -> None:
        self._folders[self._artifacts].update(files, run)
        if self._users_copy:  # one merged tree, where the output folder wins, as in a download
            theirs = (name for name in files if name.parts[0] != "notes")
            ordered = sorted(theirs, key=lambda name: name.parts[0] == "output")
            self._users_copy.update({Path(*name.parts[1:]): files[name] for name in ordered}, run)

    def _run(self) -> None:
        started = time.monotonic()
        while True:
            with contextlib.suppress(OSError):  # the next pass tries again
                for name in commands_in(self._store):
                    (self._out / name).parent.mkdir(exist_ok=True)
                    (self._out / name).touch()
            # A write takes longer than a progress bar's next step, so only a backlog skips the pause.
            with contextlib.suppress(OSError):
                if self._send_piece() >= _LARGEST_PIECE:
                    continue
            age = time.monotonic() - started
            pause = poll_interval(age, self._shortest_pause, self._interval)
            time.sleep(pause * min(_LONGEST_PAUSE, 1 + age / 600))

    def _send_all_events(self) -> None:
        while self._send_piece():
            pass

    def _send_piece(self) -> int:
        """Sends the events that are new, and returns their size."""
        with self._lock:
            piece = self._unsent = self._unsent or self._next_lines()
            if piece:
                (self._store / str(segment_path(Path("events", self._stream), self._pieces))).write(piece)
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

    def _persist(self, action: Callable[[], object]) -> None:
        retry(action, self._tries, 0.25, lambda error: isinstance(error, OSError))


def _by_name(folder: Path) -> dict[Path, Path]:
    return {path.relative_to(folder): path for path in files_under(folder)}


def _with_attributes(folder: Path) -> dict[Path, Path]:
    """Returns the files by UTF-8 name, plus an `ATTRIBUTES` file for renamed, executable or private ones."""
    files, unusual = {}, {}
    for name, path in _by_name(folder).items():
        stored = os.fsencode(name).decode(errors="backslashreplace")
        files[Path(stored)], mode = path, path.stat().st_mode & 0o777 if path.is_file() else 0o644
        if stored != str(name) or mode & 0o144 != 0o044:
            unusual[stored] = [str(name), mode]
    if unusual:
        PathStore(folder / ATTRIBUTES).write(json.dumps(unusual).encode())
        files[Path(ATTRIBUTES)] = folder / ATTRIBUTES
    return files


def _try_once(action: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):  # the next pass tries again
        action()
