"""Stores a job's files in --staging, which is a bucket or a folder that the nodes can reach.

STAGING/dtrain/blobs/<hash>    large files, shared by jobs
STAGING/dtrain/data/<hash>/    local folders that --data names
STAGING/dtrain/uses/<id>       the blobs, data and other jobs' checkpoint files that a job needs
STAGING/dtrain/secrets/<id>    encrypted, until the job ends
STAGING/dtrain/jobs/<id>/      the record, the rest of the bundle, and out/, which is the job's store

A key is a path below STAGING/dtrain. A key in a job's `uses` file is kept until that job is deleted.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import storage
from ..bundle import archives
from ..errors import Refused
from ..runtime.checkpoints.records import FILES, entries_in
from ..runtime.checkpoints.restoring import origins_of
from ..runtime.output.bucket import open_store
from ..runtime.output.store import OutputStore
from ..runtime.protocol.launch import CHECKPOINTS, Launch
from ..spec.values import format_size
from ..storage.uploads import walk_following_links
from . import migration
from .base import RECORD, AttemptPaths, ProgressFn
from .downloader import OutputDownloader

_LARGE = 1 << 20
_ARCHIVE = "bundle.tar.gz"
_CHECKPOINT_KEY = rf"jobs/[\w-]+/out/{CHECKPOINTS}/\d+-\d+/{FILES}/[0-9a-f]{{64}}"
_SHARED_KEY = re.compile(rf"(blobs|data)/[0-9a-f]{{32}}|{_CHECKPOINT_KEY}$")


def checkpoint_references(paths: AttemptPaths) -> dict[str, str]:
    """Returns, by name in the bundle, the key at which an earlier attempt stored each checkpoint file."""
    if migration.is_format_1(paths):  # a format 1 controller accepts no references
        return {}
    job_id, origins = origins_of(paths.bundle / CHECKPOINTS)
    references = {}
    for digest, origin in origins.items():
        attempt = int(origin.partition("-")[0])
        key = f"jobs/{job_id}{f'-{attempt + 1}' * bool(attempt)}/out/{CHECKPOINTS}/{origin}"
        if re.fullmatch(_CHECKPOINT_KEY, key):
            references[f"{CHECKPOINTS}/{FILES}/{digest}"] = key
    return references


def may_defer_checkpoint(paths: AttemptPaths) -> bool:
    """Tells whether this attempt may be followed by one that takes its checkpoint by reference."""
    return paths.attempt < Launch.read(paths.launch).retries and not migration.is_format_1(paths)


class Staging:
    def __init__(self, root: str, attempt_id: str) -> None:
        """Locates an attempt's files under `root`, which is --staging: a bucket's URI or an absolute path."""
        self._id = attempt_id
        self.shared = open_store(root) / "dtrain"
        self.job = self.shared / "jobs" / attempt_id
        self.out = self.job / "out"
        self.secrets = self.shared / "secrets" / attempt_id
        self._uses = self.shared / "uses" / attempt_id

    @staticmethod
    def jobs_with_secrets(root: str) -> set[str]:
        return set((open_store(root) / "dtrain/secrets").sizes())

    # Uploading

    def put(
        self, paths: AttemptPaths, uploads: Iterable[str], progress: ProgressFn
    ) -> list[tuple[str, Path]]:
        """Stages the job, and the local data in `uploads`. Returns the bundle's files that are in no blob."""
        data = {source: _data_key(Path(source)) for source in uploads}
        references = self.reference_checkpoint(paths) if checkpoint_references(paths) else {}
        members = [(name, path) for name, path in archives.members(paths.bundle) if name not in references]
        blobs = {name: _blob_key(path) for name, path in members if _is_large(path)}
        self._declare_uses(paths, {**blobs, **references}, data)
        for name, key in blobs.items():
            if not (self.shared / key).exists():
                (self.shared / key).upload(paths.bundle / name, _reporter("uploading", progress))
        for source, key in data.items():
            (self.shared / key).upload(Path(source), _reporter(f"uploading {Path(source).name}", progress))

        rest = [(name, path) for name, path in members if name not in blobs]
        with (paths.private / _ARCHIVE).open("wb") as file, archives.compressed(file) as output:
            archives.write_tar(rest, output)
        (self.job / _ARCHIVE).upload(paths.private / _ARCHIVE, _reporter("uploading", progress))
        (paths.private / _ARCHIVE).unlink()
        for path in (paths.launch, paths.launch.with_name(RECORD)):
            (self.job / path.name).write(path.read_bytes())
        return rest

    def reference_checkpoint(self, paths: AttemptPaths) -> dict[str, str]:
        """Protects the checkpoint files that are already in staging from deletion, and returns their keys."""
        wanted = checkpoint_references(paths)
        self._declare_uses(paths, wanted, {})
        folders = {key.rpartition("/")[0] for key in wanted.values()}
        sizes = {f"{top}/{name}": n for top in folders for name, n in (self.shared / top).sizes().items()}
        expected = {entry.digest: entry.size for entry in entries_in(paths.bundle / CHECKPOINTS).values()}
        found = {name: key for name, key in wanted.items() if sizes.get(key) == expected.get(Path(name).name)}
        for name in wanted.keys() - found.keys():
            if not (paths.bundle / name).exists():
                raise Refused(f"Its checkpoint has been removed from staging: {self.shared / wanted[name]}")
        return found

    def _declare_uses(self, paths: AttemptPaths, blobs: Mapping[str, str], data: Mapping[str, str]) -> None:
        """Marks keys as in use. Call it before checking that they exist, so that a `delete` spares them."""
        self._uses.write(json.dumps({"blobs": blobs, "data": data}).encode())
        paths.private.mkdir(exist_ok=True)  # the folder shows that staging has files to remove

    # Downloading and removing

    def fetch_events(self, out: Path) -> None:
        OutputDownloader(self.out, out).fetch_events()

    def fetch_job(self, paths: AttemptPaths) -> None:
        """Fetches the bundle and the launch file that `put` has staged, for a machine that adopts the job."""
        paths.launch.write_bytes((self.job / paths.launch.name).read())
        with tarfile.open(fileobj=io.BytesIO((self.job / _ARCHIVE).read())) as archive:
            archive.extractall(paths.bundle, filter="data")
        for name, key in json.loads(self._uses.read())["blobs"].items():
            if (paths.bundle / name).resolve().is_relative_to(paths.bundle.resolve()):
                (self.shared / key).download(paths.bundle / name)

    def remove(self) -> None:
        """Removes the job's staged files and the shared files that it used, except what other jobs use."""
        with contextlib.suppress(storage.NoBucket):
            self.secrets.remove()
            used, others, kept = _keys_in([self._uses]), set[str](), set[str]()
            if used or (self.out / CHECKPOINTS).exists():
                others = (self.shared / "uses").sizes().keys() - {self._id}
                kept = _keys_in(self.shared / "uses" / name for name in others)
            for key in used - kept:
                if not key.startswith("jobs/"):
                    (self.shared / key).remove()
            owners = {key.split("/")[1] for key in used if key.startswith("jobs/")}
            for job_id in {self._id, *filter(self._is_deleted, owners - others)}:
                self._remove_except(f"jobs/{job_id}", kept)
            self._uses.remove()

    def _is_deleted(self, job_id: str) -> bool:
        """Tells whether only checkpoint files are left. A cluster's job of format 1 has no `uses` either."""
        key = f"jobs/{job_id}"
        return all(_SHARED_KEY.match(f"{key}/{name}") for name in (self.shared / key).sizes())

    def _remove_except(self, key: str, kept: Set[str]) -> None:
        if below := {each for each in kept if each.startswith(f"{key}/")}:
            for child in {name.partition("/")[0] for name in (self.shared / key).sizes()}:
                self._remove_except(f"{key}/{child}", below)
        elif key not in kept:
            (self.shared / key).remove()


def _is_large(path: Path) -> bool:
    return path.is_file() and path.stat().st_size >= _LARGE


def _blob_key(path: Path) -> str:
    if path.parent.name == "values" and re.fullmatch(r"[0-9a-f]{32}\.bin", path.name):
        return f"blobs/{path.stem}"  # named by content already
    with path.open("rb") as file:
        return f"blobs/{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"


def _data_key(source: Path) -> str:
    """Returns a key that changes with the data, so that a later job never alters what a queued one reads."""
    try:
        files = walk_following_links(source) if source.is_dir() else [source]
        listing = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError as error:
        raise Refused(f"{error.filename} can't be read: {error.strerror}.\nCheck --data.") from None
    if not listing:
        raise Refused(f"{source} has no files, and a store has no empty folders.\nCheck --data.")
    return f"data/{hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:32]}/{source.name}"


def _keys_in(listings: Iterable[OutputStore]) -> set[str]:
    with ThreadPoolExecutor(16) as pool:
        found = [json.loads(text) for text in pool.map(OutputStore.read_if_present, listings) if text]
    keys = {key for each in found for key in (*each["blobs"].values(), *each["data"].values())}
    return set(filter(_SHARED_KEY.match, keys))


def _reporter(doing: str, progress: ProgressFn) -> storage.Progress:
    return lambda done, total: progress(f"{doing}: {format_size(done)} of {format_size(total)}")
