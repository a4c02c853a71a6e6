"""Copies the files that a job wrote into the notebook's folder. Files that they replace are backed up."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..runtime.graph.rebasing import replace_paths
from ..runtime.output import artifacts
from ..runtime.protocol.folder_notes import FileFacts
from ..runtime.protocol.manifest import read_manifest
from ..runtime.setup.workspace import ABOVE
from ..runtime.system import databases
from ..runtime.system.files import are_same, copy_file, link_or_copy, write_atomically
from ..store.job_folder import JobFolder
from ..wording import listed

_OUTCOME = "returned.json"


class ReturnedFiles(NamedTuple):
    """Describes what was done to the notebook's folder. Paths are relative to that folder."""

    placed: dict[str, int]  # each placed file's modification time, by its disk's clock
    replaced: list[str]  # files that were replaced or removed; the job's `replaced` folder has copies
    left: dict[str, str]  # files that were not changed, each with the reason

    def notes(self, job: JobFolder) -> list[str]:
        return [f"The earlier {listed(self.replaced)} can be found in {job.replaced}."] * bool(self.replaced)

    @classmethod
    def of(cls, job: JobFolder) -> ReturnedFiles:
        try:
            return cls(**json.loads((job.path / _OUTCOME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls({}, [], {})


def return_files(job: JobFolder, home: Path) -> ReturnedFiles:
    """Repeats in `home` the changes that the job made in its own folder. Safe to call again."""
    written = artifacts.read_listing(job.written)
    if not any(written):
        return ReturnedFiles({}, [], {})
    folder = _NotebookFolder(job, home)
    for name in written.removed:
        with folder.changing(name) as path:
            folder.remove(name, path)
    for name in written.folders:
        with folder.changing(name) as path:
            path.mkdir(parents=True, exist_ok=True)
    sources = {name: job.artifacts / artifact for name, artifact in written.files.items()}
    for name, logs in _take_logs(sources, folder).items():
        database = sources.pop(name, None) or folder.shipped(name)
        with folder.changing(name) as path, databases.joined(database, logs) as source:
            folder.place(name, path, source, written.facts.get(name))
    for name, artifact in sources.items():
        facts = written.facts.get(name)
        with folder.changing(name) as path, _rebased(artifact, facts, home) as source:
            folder.place(name, path, source, facts)
    write_atomically(job.path / _OUTCOME, json.dumps(folder.outcome._asdict()))
    return folder.outcome


def _take_logs(sources: dict[str, Path], folder: _NotebookFolder) -> dict[str, dict[str, Path]]:
    """Takes the write-ahead logs and journals out of `sources`, and returns them by database and suffix."""
    found: dict[str, dict[str, Path]] = {}
    for log, ending in itertools.product(list(sources), databases.LOGS):
        name = log.removesuffix(ending)
        if (
            name != log
            and databases.is_log(sources[log])
            and (name in sources or folder.shipped(name).is_file())
        ):
            found.setdefault(name, {})[ending] = sources.pop(log)
            sources.pop(f"{name}-shm", None)
    return {name: logs for name, logs in found.items() if any(log.stat().st_size for log in logs.values())}


@contextlib.contextmanager
def _rebased(source: Path, facts: FileFacts | None, home: Path) -> Iterator[Path]:
    """Yields the file, or a copy in which paths into the job's folder point into the notebook's."""
    if not (facts and facts.home):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, source.name)
        copy.write_bytes(replace_paths(source.read_bytes(), {facts.home: str(home)}))
        yield copy


class _ChangedMeanwhile(Exception):
    """Raised for a file that the user has changed since the job was submitted."""


class _NotebookFolder:
    def __init__(self, job: JobFolder, home: Path) -> None:
        self._job, self._home = job, home
        self._shipped = job.paths.bundle / "files" / read_manifest(job.paths.bundle)["cwd"]
        self.outcome = ReturnedFiles.of(job)._replace(left={})

    @contextlib.contextmanager
    def changing(self, name: str) -> Iterator[Path]:
        """Yields the file's path here. If the block can't change it, the reason is noted and not raised."""
        shown, job = _relative(name), self._job
        command = f"The job's is among its artifacts: %dtrain download {job.id}"
        try:
            if not self._home.is_dir():
                raise FileNotFoundError(f"there is no {self._home}")
            yield self._home / shown
        except _ChangedMeanwhile:
            self.outcome.left[shown] = (
                f"{shown} has changed since job {job.id} was submitted, so it was left alone. {command}"
            )
        except OSError as error:
            self.outcome.left[shown] = (
                f"Job {job.id} wrote {shown}, which can't be written here ({error}). {command}"
            )

    def shipped(self, name: str) -> Path:
        return Path(os.path.normpath(self._shipped / _relative(name)))

    def place(self, name: str, path: Path, source: Path, facts: FileFacts | None) -> None:
        # Follow the user's links, as the cell would have done.
        target = path if source.is_symlink() else Path(os.path.realpath(path))
        if databases.is_database(target) and databases.is_database(source):
            if not databases.are_equal(target, source):
                self._back_up(name, target, databases.copy_with_log)
                databases.back_up(source, target)
        elif not (os.path.lexists(target) and are_same(target, source)):
            if target.is_dir() and not target.is_symlink():
                raise IsADirectoryError("it is a folder")
            mode = target.stat().st_mode if target.is_file() else facts and facts.mode
            in_place = bool(facts and facts.in_place) and target.is_file() and not source.is_symlink()
            if os.path.lexists(target):
                self._back_up(name, target, copy_file if in_place else link_or_copy)
            (_overwrite if in_place else artifacts.copy_whole)(source, target)
            if facts and mode and not source.is_symlink():  # object stores lose mode and mtime
                with contextlib.suppress(PermissionError):  # the file is another user's
                    target.chmod(mode)
                    os.utime(target, ns=(facts.time, facts.time))
        self.outcome.placed[_relative(name)] = databases.changed_at(target)

    def remove(self, name: str, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            with contextlib.suppress(OSError):  # keeps a folder that holds files the job never saw
                path.rmdir()
        elif os.path.lexists(path):
            is_in_use = databases.is_in_use(path)
            self._back_up(name, path, databases.back_up if is_in_use else link_or_copy)
            for ending in ("", *databases.LOGS, "-shm") if is_in_use else ("",):
                Path(f"{path}{ending}").unlink(missing_ok=True)

    def _back_up(self, name: str, path: Path, copy: Callable[[Path, Path], None]) -> None:
        if self._has_changed(_relative(name), path):
            raise _ChangedMeanwhile
        kept = artifacts.free_place(self._job.replaced, Path(name), path, "again")
        kept.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(kept):
            kept.symlink_to(path.readlink()) if path.is_symlink() else copy(path, kept)
        self.outcome.replaced.extend({_relative(name)} - {*self.outcome.replaced})

    def _has_changed(self, shown: str, path: Path) -> bool:
        shipped, changed_at = Path(os.path.normpath(self._shipped / shown)), databases.changed_at(path)
        if shipped.is_relative_to(self._job.paths.bundle / "files") and shipped.is_file():
            compare = databases.are_equal if databases.is_database(shipped) else are_same
            is_as_submitted = compare(Path(os.path.realpath(path)), shipped)
        else:
            is_as_submitted = changed_at < self._job.record.submitted_at * 1e9
        return not is_as_submitted and all(
            each.placed.get(shown) != changed_at for each in self._earlier_returns
        )

    @functools.cached_property
    def _earlier_returns(self) -> list[ReturnedFiles]:
        """Returns the files that earlier jobs have put here, which a later job may replace."""
        jobs = (JobFolder(path.parent) for path in self._job.path.parent.glob(f"*/{_OUTCOME}"))
        return [ReturnedFiles.of(job) for job in jobs if self._is_earlier(job)]

    def _is_earlier(self, other: JobFolder) -> bool:
        with contextlib.suppress(Exception):  # the other job is damaged, or has just been deleted
            return other.record.submitted_at < self._job.record.submitted_at
        return False


def _overwrite(source: Path, target: Path) -> None:
    """Writes into the file itself, since a log handler or a memory map may have it open."""
    with open(source, "rb") as new, open(target, "r+b") as old:
        shutil.copyfileobj(new, old, 1 << 20)
        old.truncate()


def _relative(name: str) -> str:
    parts = name.split("/")
    above = len(list(itertools.takewhile(ABOVE.__eq__, parts[:-1])))
    return "/".join([".."] * above + parts[above:])
