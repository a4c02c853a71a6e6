"""Manages the job store's root: a folder for each job, drafts, and the large values that jobs share."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import DTrainError, Refused
from ..locks import Lock
from ..runtime.system.files import make_writable
from .job_folder import JobFolder, Unreadable

HOME_VARIABLE = "DTRAIN_HOME"
_LETTERS = "abcdefghjkmnpqrstuvwxyz"  # without i, l and o, which are mistaken for digits
_ID = re.compile(r"[a-z][a-z0-9]{7}")


def new_id() -> str:
    """Returns an id that every backend accepts as a name. It avoids `random`, whose state is the user's."""
    first, *others = os.urandom(8)
    alphabet = _LETTERS + "23456789"
    return _LETTERS[first % len(_LETTERS)] + "".join(alphabet[byte % len(alphabet)] for byte in others)


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


class JobStore:
    def __init__(self, home: Path | None = None) -> None:
        self.home = (home or _default_home()).expanduser().resolve()
        self.blobs = self.home / "blobs"
        self._jobs = self.home / "jobs"
        self._drafts = self.home / "drafts"

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self._jobs / job_id)

    def ids(self) -> list[str]:
        try:
            return sorted(filter(is_id, os.listdir(self._jobs)))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise DTrainError(self._explain(error)) from None

    def changed_at(self) -> float:
        """Returns when a job was last added or removed."""
        try:
            return self._jobs.stat().st_mtime
        except OSError:
            return time.time()

    def newest_first(self, on_unreadable: Callable[[Unreadable], object] = id) -> list[JobFolder]:
        dated = []
        for folder in map(self.folder, self.ids()):
            try:
                dated.append((folder.record.submitted_at, folder.id, folder))
            except Unreadable as error:
                if folder.path.exists():
                    on_unreadable(error)
        return [folder for _, _, folder in sorted(dated, reverse=True)]

    @contextlib.contextmanager
    def draft(self, job_id: str) -> Iterator[JobFolder]:
        """Yields a job folder that no reader sees until `publish`. It is removed unless it is published."""
        draft = JobFolder(self._drafts / job_id)
        try:
            for folder in (self.home, self._jobs, self._drafts, self.blobs):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._blob_lock(shared=True):
                draft.path.mkdir(mode=0o700)
                yield draft
        except OSError as error:
            raise Refused(f"The job was not launched. {self._explain(error)}") from None
        finally:
            if os.path.exists(draft.path):
                _remove_tree(draft.path)
                self._tidy(wait=False)

    def publish(self, draft: JobFolder) -> JobFolder:
        folder = self.folder(draft.id)
        draft.path.rename(folder.path)
        return folder

    def remove(self, folder: JobFolder) -> None:
        # Renamed first, so that nobody finds half a job. A rename within one folder works on a full disk.
        deleted = folder.path.with_name(f"{folder.id}.deleted")
        try:
            with contextlib.suppress(FileNotFoundError):
                folder.path.rename(deleted)
        except OSError as error:
            raise DTrainError(f"Job {folder.id} can't be deleted. {self._explain(error)}") from None
        self._tidy(wait=True)

    def _tidy(self, *, wait: bool) -> None:
        """Removes deleted jobs, the drafts of killed submits, and the large values that no job links to."""
        for deleted in self._jobs.glob("*.deleted"):
            _remove_tree(deleted)
        lock = self._blob_lock(shared=False)
        with contextlib.suppress(OSError), contextlib.closing(lock):
            if lock.acquire(wait=wait):
                for draft in self._drafts.iterdir():
                    _remove_tree(draft)
                for blob in self.blobs.rglob("*"):
                    if blob.is_file() and blob.stat().st_nlink == 1:
                        blob.unlink()

    def _blob_lock(self, *, shared: bool) -> Lock:
        return Lock(self.home / "blobs.lock", shared=shared)

    def _explain(self, error: OSError) -> str:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return (
                f"The disk of the job store, {self.home}, is full. Free some space, as with "
                f"dtrain delete --older-than 7d, or set {HOME_VARIABLE} to a folder on another disk."
            )
        return f"The job store, {self.home}, can't be used: {error}. Fix that, or set {HOME_VARIABLE}."


def _default_home() -> Path:
    if os.environ.get(HOME_VARIABLE):
        return Path(os.environ[HOME_VARIABLE])
    from jupyter_core.paths import jupyter_data_dir

    return Path(jupyter_data_dir()) / "dtrain"


def _remove_tree(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        make_writable(path)
        shutil.rmtree(path, ignore_errors=True)
