"""Implements the follower's side of a job on Ray or Dask. `runtime.cluster` is the cluster's side."""

from __future__ import annotations

import json
import os
import tarfile
from collections.abc import Collection, Mapping
from pathlib import Path

from .. import storage
from ..bundle import archives
from ..errors import Refused
from ..runtime.cluster.status import ARCHIVE, STATUS, ControllerStatus
from ..runtime.output.store import OutputStore, PathStore, is_safe_name
from ..runtime.protocol.launch import Launch, Source
from ..runtime.setup.data import credentials_to_lend
from ..storage.uploads import walk_following_links
from . import migration
from .base import RECORD, AttemptPaths, BackendAttempt, Request, Status
from .downloader import OutputDownloader
from .staging import Staging, may_defer_checkpoint

_SECONDS_A_TURN = 5  # so that a backlog never delays a cancel for long


def staging_problems(staging: str | None) -> list[str]:
    problem = staging and storage.problem_with(staging)
    return [f"--staging {staging}: {problem}"] if problem else []


def place_data(source: Source) -> Source:
    """Marks the data as copied: local files travel in the archive, and nodes download the rest."""
    return Source(source.origin, copied=True, cached=source.cached)


def agents_variables(
    paths: AttemptPaths, secrets: Mapping[str, str], staging: str | None = None
) -> dict[str, str]:
    """Returns the secrets, and the settings for the job's buckets. All of them must be sent as secrets."""
    sources = [*Launch.read(paths.launch).data.values(), *([Source(staging)] if staging else [])]
    return {**credentials_to_lend(sources, os.environ, all_settings=True), **secrets}


def controller_request(
    paths: AttemptPaths, request: Request, staging: Staging | None, references: Mapping[str, str]
) -> Request:
    """Returns the request for a controller. `references` are the bundle's files that the archive omits."""
    return {**request, "id": paths.id, "bucket": staging and str(staging.shared), "references": references}


def pack_archive(paths: AttemptPaths, references: Collection[str] = ()) -> Path:
    """Writes one archive of everything that a node needs, except the bundle's files in `references`."""
    bundle = [(name, path) for name, path in archives.members(paths.bundle) if name not in references]
    paths.private.mkdir(exist_ok=True)
    with tarfile.open(paths.private / ARCHIVE, "w", dereference=True) as archive:
        for name, path in bundle:
            archive.add(path, f"bundle/{name}", recursive=False)
        for path in (paths.launch, paths.launch.with_name(RECORD)):
            archive.add(path, path.name)
        for number, source in enumerate(Launch.read(paths.launch).data.values()):
            if source.copied and not source.driver:
                _add_data(archive, Path(source.origin), f"data/{number}")
    return paths.private / ARCHIVE


def _add_data(archive: tarfile.TarFile, origin: Path, name: str) -> None:
    try:
        archive.add(origin, name, recursive=False)
        for file in walk_following_links(origin) if origin.is_dir() else ():
            archive.add(file, f"{name}/{file.relative_to(origin)}")
    except (FileNotFoundError, PermissionError) as error:
        raise Refused(f"{error.filename} can't be read: {error.strerror}.\nCheck --data.") from None


def has_begun(head: OutputStore) -> bool:
    """Tells whether the controller has written its status. By then the archive on the head is complete."""
    return (head / STATUS).read_if_present() is not None or migration.has_output(head)


def fetch_job(store: OutputStore, paths: AttemptPaths) -> None:
    """Fetches the bundle and the launch file from the job's archive, for a machine that adopts the job."""
    file = paths.launch.with_name(ARCHIVE)
    (store / (migration.ARCHIVE if (store / migration.ARCHIVE).exists() else ARCHIVE)).download(file)
    with tarfile.open(file) as archive:
        archive.extractall(file.parent, filter(_is_of_bundle_or_launch, archive.getmembers()), filter="data")
    file.unlink()


def is_staged(staging: Staging) -> bool:
    """Tells whether a Ray job got as far as being sent, by what its --staging holds."""
    return any((staging.job / name).exists() for name in (RECORD, migration.ARCHIVE))


def fetch_staged_job(staging: Staging, paths: AttemptPaths) -> None:
    """Fetches the bundle and the launch file from --staging, for a Ray job whose cluster is gone."""
    if (staging.job / migration.ARCHIVE).exists():
        fetch_job(staging.job, paths)
    else:
        staging.fetch_job(paths)


def _is_of_bundle_or_launch(member: tarfile.TarInfo) -> bool:
    is_wanted = member.name == "launch.json" or member.name.startswith("bundle/")
    return is_wanted and is_safe_name(member.name) and (member.isfile() or member.isdir())


class ClusterAttempt(BackendAttempt):
    """Holds what the attempts on all clusters share: their output, and its copy in --staging."""

    def __init__(self, paths: AttemptPaths, request: Request) -> None:
        self.paths, self.request = paths, request
        # A marker file, made before the job is sent. If it is missing, the cluster need not be asked.
        self._offered = paths.private / "offered"

    @property
    def staging(self) -> Staging | None:
        return Staging(self.request["staging"], self.paths.id) if self.request.get("staging") else None

    @property
    def output(self) -> ClusterOutput:
        return ClusterOutput(self.paths, self.staging)

    def delete(self) -> None:
        if self.staging:
            self.staging.remove()


class ClusterOutput:
    """Downloads a job's output and its controller's status. The status is never newer than the output."""

    def __init__(self, paths: AttemptPaths, staging: Staging | None = None) -> None:
        self._paths, self._staging, self._saved = paths, staging, PathStore(paths.private / STATUS)

    @property
    def begun(self) -> bool:
        """Tells whether any status or event of the attempt has been downloaded."""
        return bool(self._saved_status()) or any(self._paths.out.glob(f"events/{self._paths.attempt}-*-0"))

    @property
    def status(self) -> Status:
        saved = self._saved_status() or ControllerStatus()
        exited = {int(node): how or "never started" for node, how in saved.exited.items()}
        if saved.cancelled or saved.error:  # a cancel or an error explains more than the nodes' exits do
            exited = {}
        return Status(
            saved.finished, exited, saved.activity, saved.error, saved.cancelled, sending=saved.sending
        )

    def update(self, store: OutputStore, *, controller_is_gone: bool = False) -> bool:
        """Fetches new output and status. Returns False if `_SECONDS_A_TURN` ran out before the last event.

        Files are fetched only once the controller reports that the job has finished, or is itself gone.
        """
        if self.status.finished:
            return True
        if migration.is_format_1(self._paths):
            return migration.fetch_output(store, self._paths, _SECONDS_A_TURN)
        status, downloader = (store / STATUS).read_if_present(), OutputDownloader(store, self._paths.out)
        if not downloader.fetch_events(_SECONDS_A_TURN):
            return False
        if controller_is_gone or (status and ControllerStatus(**json.loads(status)).finished):
            staging = self._staging
            downloader.fetch_files(staging.out if staging and may_defer_checkpoint(self._paths) else None)
        if status and status != self._saved.read_if_present():
            self._saved.write(status)
        return True

    def status_from_staging(self, *, controller_is_gone: bool = True) -> Status | None:
        """Returns the status from --staging, or None if that copy is fully read and shows no end."""
        if staging := self._staging:
            store = staging.job if migration.is_format_1(self._paths) else staging.out
            if not self.update(store, controller_is_gone=controller_is_gone):
                return self.status
        return self.status if self.status.finished else None

    def _saved_status(self) -> ControllerStatus | None:
        saved = self._saved.read_if_present()
        return ControllerStatus(**json.loads(saved)) if saved else migration.saved_status(self._paths)
