"""A job's place in an object store, for every backend whose nodes can reach one.

STAGING/dtrain/blobs/<hash>    large files, shared by jobs
STAGING/dtrain/data/<hash>/    local folders that --data names
STAGING/dtrain/uses/<id>       what a job needs of those two
STAGING/dtrain/secrets/<id>    encrypted, until the job ends
STAGING/dtrain/jobs/<id>/      the record, the rest of the bundle, and out/ as the uploader writes it
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import storage
from ..bundle import archives
from ..errors import Refused
from ..runtime.checkpoints.store import CheckpointStore
from ..runtime.output.uploader import STREAMS
from ..runtime.protocol.events import segment_path
from ..runtime.protocol.launch import ASKS, CHECKPOINTS, STOP_FILE
from ..spec.values import format_size
from ..storage.downloads import Download, remove_drafts
from ..storage.uploads import files_under
from .base import RECORD, AttemptPaths, ProgressFn

_LARGE = 1 << 20
_ARCHIVE = "bundle.tar.gz"
_MOST_AT_ONCE = 64  # pieces of one stream


def _data_key(source: Path) -> str:
    """Changes whenever the data does, so that a later job never alters what a queued one will read."""
    try:
        files = files_under(source) if source.is_dir() else [source]
        listing = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError as error:
        raise Refused(f"{error.filename} can't be read: {error.strerror}.\nCheck --data.") from None
    if not listing:
        raise Refused(f"{source} has no files, and a store has no empty folders.\nCheck --data.")
    return f"data/{hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:32]}/{source.name}"


class Staging:
    def __init__(self, uri: str, job_id: str) -> None:
        self.shared = storage.Location(uri) / "dtrain"
        self.job = self.shared / "jobs" / job_id
        self.out = self.job / "out"
        self.secrets = self.shared / "secrets" / job_id
        self._uses = self.shared / "uses" / job_id

    @staticmethod
    def jobs_with_secrets(uri: str) -> set[str]:
        return set((storage.Location(uri) / "dtrain" / "secrets").sizes())

    # To the store

    def put(
        self, paths: AttemptPaths, uploads: Iterable[str], progress: ProgressFn
    ) -> list[tuple[str, Path]]:
        """`uploads` are local files and folders. Returns the part of the bundle that is not in blobs/."""
        blobs = {str(path.relative_to(paths.bundle)): _blob_key(path) for path in _large_files(paths.bundle)}
        data = {source: _data_key(Path(source)) for source in uploads}
        # First, so that a `delete` elsewhere spares what this job is about to find there.
        self._uses.write(json.dumps({"blobs": blobs, "data": data}).encode())
        paths.private.mkdir(exist_ok=True)  # from here on, there is something to remove
        for name, key in blobs.items():
            if not (self.shared / key).exists():
                storage.upload(paths.bundle / name, self.shared / key, _reporter("uploading", progress))
        for source, key in data.items():
            storage.upload(
                Path(source), self.shared / key, _reporter(f"uploading {Path(source).name}", progress)
            )

        rest = [(name, path) for name, path in archives.members(paths.bundle) if name not in blobs]
        with (paths.private / _ARCHIVE).open("wb") as file, archives.compressed(file) as output:
            archives.write_tar(rest, output)
        storage.upload(paths.private / _ARCHIVE, self.job / _ARCHIVE, _reporter("uploading", progress))
        (paths.private / _ARCHIVE).unlink()
        for path in (paths.launch, paths.launch.with_name(RECORD)):
            (self.job / path.name).write(path.read_bytes())
        return rest

    def request_stop(self) -> None:
        (self.out / STOP_FILE).write(b"\n")

    def ask_for_stacks(self, name: str) -> None:
        (self.out / ASKS / name).write(b"\n")

    def stop_requested(self) -> bool:
        return (self.out / STOP_FILE).exists()

    # From the store

    def fetch_events(self, out: Path) -> None:
        """Each piece becomes a segment here, so the files on disk are the cursor."""
        streams = [name for name in (self.out / STREAMS).sizes() if re.fullmatch(r"\d+-\d+-\d+", name)]
        with ThreadPoolExecutor(16) as pool, ThreadPoolExecutor(16) as readers:
            list(pool.map(lambda name: self._fetch_stream(out / "events" / name, readers), streams))

    def fetch_files(self, out: Path) -> None:
        for name in ("results", "artifacts"):
            fetch_tree(self.out / name, out / name)
        self._fetch_checkpoints(out / CHECKPOINTS)

    def fetch_job(self, paths: AttemptPaths) -> None:
        """What `put` has sent, for a machine that has none of it."""
        paths.launch.write_bytes((self.job / paths.launch.name).read())
        with tarfile.open(fileobj=io.BytesIO((self.job / _ARCHIVE).read())) as archive:
            archive.extractall(paths.bundle, filter="data")
        for name, key in json.loads(self._uses.read())["blobs"].items():
            if (paths.bundle / name).resolve().is_relative_to(paths.bundle.resolve()):
                storage.download(self.shared / key, paths.bundle / name)

    def remove(self) -> None:
        """The job's own, and what it alone used of the shared."""
        with contextlib.suppress(storage.NoBucket):
            self.secrets.remove()
            if unused := _keys_in([self._uses]):
                everyones = self.shared / "uses"
                others = [everyones / name for name in everyones.sizes() if name != self._uses.name]
                for key in unused - _keys_in(others):
                    (self.shared / key).remove()
            self.job.remove()
            self._uses.remove()

    def _fetch_checkpoints(self, folder: Path) -> None:
        """Not those that are superseded, or that a lost node left unfinished."""
        staged = self.out / CHECKPOINTS
        entries = staged.entries()
        store = CheckpointStore(
            {name: each.size for name, each in entries.items()}, lambda name: (staged / name).read()
        )
        if wanted := {folder / name: entries[name] for name in store.needed()}:
            remove_drafts(folder)
            Download(staged, wanted, None, overwrite=True).run()

    def _fetch_stream(self, stream: Path, readers: ThreadPoolExecutor) -> None:
        def read(number: int) -> bytes | None:
            return _read_if_there(self.out / "events" / stream.name / segment_path(stream, number).name)

        stream.mkdir(parents=True, exist_ok=True)
        number, batch = sum(1 for _ in stream.glob("*.jsonl")), 1
        while True:
            for piece in readers.map(read, range(number, number + batch)):
                # Some mounts show a file while it is being written, and a piece is never fetched again.
                if not (piece and piece.endswith(b"\n")):
                    return
                (stream / "arriving").write_bytes(piece)
                (stream / "arriving").replace(segment_path(stream, number))
                number += 1
            batch = min(_MOST_AT_ONCE, 2 * batch)


def fetch_tree(location: storage.Location, folder: Path) -> None:
    """If there is one. An earlier follower may have been killed in the middle of it."""
    if location.sizes():
        remove_drafts(folder)
        storage.download(location, folder)


def _large_files(bundle: Path) -> list[Path]:
    return [path for _, path in archives.members(bundle) if path.is_file() and path.stat().st_size >= _LARGE]


def _blob_key(path: Path) -> str:
    if path.parent.name == "values" and re.fullmatch(r"[0-9a-f]{32}\.bin", path.name):
        return f"blobs/{path.stem}"  # named by content already
    with path.open("rb") as file:
        return f"blobs/{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"


def _keys_in(listings: Iterable[storage.Location]) -> set[str]:
    with ThreadPoolExecutor(16) as pool:
        found = [json.loads(text) for text in pool.map(_read_if_there, listings) if text]
    keys = {key for each in found for key in (*each["blobs"].values(), *each["data"].values())}
    return {key for key in keys if re.match(r"(blobs|data)/[0-9a-f]{32}", key)}


def _read_if_there(location: storage.Location) -> bytes | None:
    try:
        return location.read()
    except FileNotFoundError:
        return None


def _reporter(doing: str, progress: ProgressFn) -> storage.Progress:
    return lambda done, total: progress(f"{doing}: {format_size(done)} of {format_size(total)}")
