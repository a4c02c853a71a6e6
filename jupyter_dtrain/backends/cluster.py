"""The follower's side of a job that is a guest on an engine's cluster. See `runtime.cluster`."""

from __future__ import annotations

import json
import os
import re
import shutil
import tarfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, cast

from .. import storage
from ..bundle import archives
from ..errors import Refused
from ..runtime.cluster import batches
from ..runtime.cluster.checkpoint_cache import SEALED
from ..runtime.protocol.launch import Launch, Source
from ..runtime.setup.data import credentials_to_lend
from ..storage.uploads import files_under
from .base import RECORD, AttemptPaths, Status

Fetch = Callable[[str], bytes | None]  # a parcel by its name; None if it is not there yet

# The cluster names these paths, and others may write there.
_BELOW = r"(/(?!\.\.?(/|$))[^/\0]+)+"
_OUTPUT = re.compile(rf"(events/\d+-\d+-\d+|results|artifacts/\d+){_BELOW}")
_ADOPTED = re.compile(rf"launch\.json|bundle{_BELOW}")
_MOST_AT_ONCE = 8
_SECONDS_A_TURN = 5  # so that a backlog never delays a cancel for long


def staging_problems(staging: str | None) -> list[str]:
    problem = staging and storage.problem_with(staging)
    return [f"--staging {staging}: {problem}"] if problem else []


def place_data(source: Source) -> Source:
    """What is on this machine travels in the luggage, and the nodes read a store by themselves."""
    return Source(source.origin, copied=True, cached=source.cached)


def pack_luggage(paths: AttemptPaths) -> Path:
    """One archive of all that a node needs: bundle/, launch.json, job.json and data/."""
    members = [(f"bundle/{name}", path) for name, path in archives.members(paths.bundle)]
    members += [(path.name, path) for path in (paths.launch, paths.launch.with_name(RECORD))]
    paths.private.mkdir(exist_ok=True)
    with tarfile.open(paths.private / "luggage", "w", dereference=True) as archive:
        for name, path in members:
            archive.add(path, name, recursive=False)
        for number, source in enumerate(Launch.read(paths.launch).data.values()):
            if source.copied and not source.driver:
                _add_data(archive, Path(source.origin), f"data/{number}")
    return paths.private / "luggage"


def _add_data(archive: tarfile.TarFile, origin: Path, name: str) -> None:
    try:
        archive.add(origin, name, recursive=False)
        for file in files_under(origin) if origin.is_dir() else ():
            archive.add(file, f"{name}/{file.relative_to(origin)}")
    except (FileNotFoundError, PermissionError) as error:
        raise Refused(f"{error.filename} can't be read: {error.strerror}.\nCheck --data.") from None


def unpack_luggage(luggage: Path, paths: AttemptPaths) -> None:
    """The bundle and the launch file, for a machine that adopts the job."""
    with tarfile.open(luggage) as archive:
        for member in archive:
            if _ADOPTED.fullmatch(member.name) and member.isdir():
                (paths.launch.parent / member.name).mkdir(parents=True, exist_ok=True)
            elif _ADOPTED.fullmatch(member.name) and member.isfile():
                with _open(paths.launch.parent / member.name, member.mode) as file:
                    shutil.copyfileobj(cast(BinaryIO, archive.extractfile(member)), file)


def _open(path: Path, mode: int) -> BinaryIO:
    """For writing, with what it holds already."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(os.open(path, os.O_WRONLY | os.O_CREAT, mode & 0o777 | 0o600), "wb")


def agents_variables(
    paths: AttemptPaths, secrets: Mapping[str, str], staging: str | None = None
) -> dict[str, str]:
    """The secrets, and what it takes to reach the job's stores. They must travel as secrets do."""
    sources = [*Launch.read(paths.launch).data.values(), *([Source(staging)] if staging else [])]
    return {**credentials_to_lend(sources, os.environ, all_settings=True), **secrets}


class OutputDownloader:
    """Brings `paths.out` up to date from a depot. A parcel can be applied twice, so a crash does no harm."""

    def __init__(self, paths: AttemptPaths) -> None:
        self._paths, self._file = paths, paths.private / "depot.json"
        saved = json.loads(self._file.read_bytes() if self._file.exists() else "{}")
        self._next: int = saved.get("next", 0)
        self._state = batches.State(**saved.get("state", {}))

    @property
    def begun(self) -> bool:
        return self._next > 0

    @property
    def status(self) -> Status:
        """As of the last parcel that has arrived."""
        state = self._state
        gone = {int(node): how or "never started" for node, how in state.gone.items()}
        stopped_early = state.cancelled or state.error  # which says more than its nodes could
        return Status(state.over, {} if stopped_early else gone, state.activity, state.error, state.cancelled)

    def catch_up(self, fetch: Fetch) -> bool:
        """Whether nothing more was there to fetch."""
        batch, limit = 1, time.monotonic() + _SECONDS_A_TURN
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            while not self._state.over:
                if time.monotonic() > limit:
                    return False
                for parcel in pool.map(fetch, map(batches.name_of, range(self._next, self._next + batch))):
                    if parcel is None:
                        return True
                    self._apply(parcel)
                batch = min(_MOST_AT_ONCE, 2 * batch)
        return True

    def _apply(self, parcel: bytes) -> None:
        state, slices = batches.unpack(parcel)
        for name, offset, mode, data in slices:
            if _OUTPUT.fullmatch(name) or SEALED.fullmatch(name):
                with _open(self._paths.out / name, mode) as file:
                    if not offset and not name.startswith("events/"):  # an earlier attempt's may be longer
                        file.truncate()
                    file.seek(offset)
                    file.write(data)
        self._file.parent.mkdir(exist_ok=True)
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps({"next": self._next + 1, "state": vars(state)}))
        draft.replace(self._file)
        self._next, self._state = self._next + 1, state
