"""Copies a remote job's output from its store into the job's local `out` folder."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import DTrainError
from ..runtime.checkpoints.restoring import DEFERRED, deferrable, read_deferred, with_deferred
from ..runtime.checkpoints.store import CheckpointStore
from ..runtime.output.bucket import open_store
from ..runtime.output.store import ATTRIBUTES, STREAMS, OutputStore, PathStore, is_safe_name
from ..runtime.protocol.events import EventWriter, segment_path
from ..runtime.protocol.launch import ABANDONED, CHECKPOINTS, UNFETCHED
from .base import AttemptPaths

_THREADS = 16
_MOST_AT_ONCE = 64  # pieces of one stream


class OutputDownloader:
    """Downloads output. All state is in `out`, so a download can resume after a kill or in another store."""

    def __init__(self, store: OutputStore, out: Path) -> None:
        self._store, self._out = store, out

    def fetch_events(self, seconds: float = math.inf) -> bool:
        """Fetches the new pieces of every stream. Returns False if `seconds` ran out before the last."""
        deadline = time.monotonic() + seconds
        streams = [name for name in (self._store / STREAMS).sizes() if re.fullmatch(r"\d+-\d+-\d+", name)]
        with ThreadPoolExecutor(_THREADS) as pool, ThreadPoolExecutor(_THREADS) as readers:
            complete = list(pool.map(lambda name: self._fetch_stream(name, readers, deadline), streams))
        return all(complete)

    def fetch_files(self, staged: OutputStore | None = None) -> None:
        """Fetches results, artifacts and the newest checkpoint, once the attempt has ended.

        Give `staged`, the attempt's store in --staging, if a retry may follow. Checkpoint files that are in
        `staged` are then left to `fetch_deferred`, which downloads only those that no retry has replaced.
        """
        for name in ("results", "artifacts"):
            (self._store / name).download_all(self._out / name)
        for node in self._out.glob("artifacts/*"):
            _restore_attributes(node)
        folder = self._store / CHECKPOINTS
        checkpoints = CheckpointStore(sizes := folder.sizes(), lambda name: (folder / name).read())
        needed = set(checkpoints.needed())  # omits superseded files, and a lost node's unfinished ones
        if staged and needed:
            wanted = {path: sizes[path] for path in deferrable(checkpoints)}
            needed -= self._defer(wanted, staged / CHECKPOINTS)
        if needed:
            folder.download_all(self._out / CHECKPOINTS, needed)

    def _defer(self, sizes: Mapping[str, int], staged: OutputStore) -> set[str]:
        """Records which checkpoint files in `sizes` are complete in `staged`, and returns their paths."""
        try:
            found = {path: (size, str(staged)) for path, size in staged.sizes().items() & sizes.items()}
        except DTrainError:  # the caller then fetches the files from the cluster's head
            return set()
        PathStore(self._out / DEFERRED).write(json.dumps(read_deferred(self._out) | found).encode())
        return set(found)

    def _fetch_stream(self, name: str, readers: ThreadPoolExecutor, deadline: float) -> bool:
        """Saves a stream's new pieces as local segments. The number of segments says where to resume."""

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


def fetch_deferred(paths: AttemptPaths) -> None:
    """Downloads, as the job ends, the checkpoint contents that were left in --staging and still matter.

    Raises while the files can't be read. Only a cancel that follows a permanent error gives them up.
    """
    deferred = read_deferred(paths.out)
    needed = deferred.keys() & with_deferred(paths.out).needed()
    for uri in {deferred[path][1] for path in needed}:
        store, names = open_store(uri), {path for path in needed if deferred[path][1] == uri}
        try:
            if names <= store.sizes().keys():
                store.download_all(paths.out / CHECKPOINTS, names)
            else:
                add_warning(paths, f"The last checkpoint has been removed from {uri}.")
        except (DTrainError, OSError) as error:
            if not getattr(error, "permanent", True):
                raise
            if not (paths.out / ABANDONED).exists():
                (paths.out / UNFETCHED).touch()
                raise DTrainError(
                    f"the job has ended, but its checkpoint can't be fetched. {error}\n"
                    f"If that can't be mended, do without it: dtrain cancel {paths.job_id}"
                ) from None
            add_warning(paths, f"The last checkpoint could not be fetched, and is only in {uri}. {error}")
    (paths.out / DEFERRED).unlink()


def add_warning(paths: AttemptPaths, text: str) -> None:
    """Puts a warning on the job's card."""
    # Write as a later incarnation, so as not to take the name of a stream that has yet to be downloaded.
    events = EventWriter(paths.out, 0, paths.attempt, first_incarnation=1)
    events.write("warning", text=text)
    events.close()


def _restore_attributes(node: Path) -> None:
    """Gives a node's artifacts the modes and names that the store could not hold."""
    with contextlib.suppress(OSError, ValueError):  # usually there is no attributes file
        for stored, (name, mode) in json.loads((node / ATTRIBUTES).read_bytes()).items():
            if is_safe_name(stored) and is_safe_name(name) and (node / stored).is_file():
                (node / stored).chmod(mode & 0o755 | 0o600)
                (node / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(node / stored, node / name)
