"""Copies a remote job's output from its store into the job's local `out` folder."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..runtime.checkpoints.store import CheckpointStore
from ..runtime.output.store import ATTRIBUTES, STREAMS, OutputStore, PathStore, is_safe_name
from ..runtime.protocol.events import segment_path
from ..runtime.protocol.launch import CHECKPOINTS

_THREADS = 16
_MOST_AT_ONCE = 64  # pieces of one stream


class OutputDownloader:
    """Keeps no state but the files in `out`, so it may be killed at any point, or change stores."""

    def __init__(self, store: OutputStore, out: Path) -> None:
        self._store, self._out = store, out

    def fetch_events(self, seconds: float = math.inf) -> bool:
        """Fetches the new pieces of every stream. Returns False if `seconds` ran out before the last."""
        deadline = time.monotonic() + seconds
        streams = [name for name in (self._store / STREAMS).sizes() if re.fullmatch(r"\d+-\d+-\d+", name)]
        with ThreadPoolExecutor(_THREADS) as pool, ThreadPoolExecutor(_THREADS) as readers:
            complete = list(pool.map(lambda name: self._fetch_stream(name, readers, deadline), streams))
        return all(complete)

    def fetch_files(self) -> None:
        """Fetches results, artifacts and the newest checkpoint, once the attempt has ended."""
        for name in ("results", "artifacts"):
            (self._store / name).download_all(self._out / name)
        for node in self._out.glob("artifacts/*"):
            _restore_attributes(node)
        staged = self._store / CHECKPOINTS
        checkpoints = CheckpointStore(staged.sizes(), lambda name: (staged / name).read())
        if needed := checkpoints.needed():  # not what is superseded, or what a lost node left unfinished
            staged.download_all(self._out / CHECKPOINTS, needed)

    def _fetch_stream(self, name: str, readers: ThreadPoolExecutor, deadline: float) -> bool:
        """Saves each piece as a local segment, so that their count says where to go on."""

        def read(number: int) -> bytes | None:
            return (self._store / str(segment_path(Path("events", name), number))).read_if_present()

        stream = self._out / "events" / name
        stream.mkdir(parents=True, exist_ok=True)
        number, batch = sum(1 for _ in stream.glob("*.jsonl")), 1
        while time.monotonic() < deadline:
            for piece in readers.map(read, range(number, number + batch)):
                # Some mounts show a file while it is being written, and a piece is never fetched again.
                if not (piece and piece.endswith(b"\n")):
                    return True
                PathStore(segment_path(stream, number)).write(piece)
                number += 1
            batch = min(_MOST_AT_ONCE, 2 * batch)
        return False


def _restore_attributes(node: Path) -> None:
    """Gives a node's artifacts the modes and names that the store could not hold."""
    with contextlib.suppress(OSError, ValueError):  # usually there are none
        for stored, (name, mode) in json.loads((node / ATTRIBUTES).read_bytes()).items():
            if is_safe_name(stored) and is_safe_name(name) and (node / stored).is_file():
                (node / stored).chmod(mode & 0o755 | 0o600)
                (node / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(node / stored, node / name)
