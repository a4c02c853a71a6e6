"""The backend's work with Google: sending a job, watching it and removing it."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ... import images, storage
from ...bundle import formats
from ...errors import DTrainError, Refused
from ...runtime.events import EventReader, is_symptom
from ...runtime.launch import Launch
from ...snapshot import State
from ..base import RECORD, Request, Say, Site, Status
from ..staging import Staging, fetch_tree
from . import containers, start
from . import request as requests
from .api import Api, NoCredentials, Resource
from .options import ID_LABEL, VertexOptions
from .tracker import Tracker, moment, state_of


class Service:
    def __init__(self, options: VertexOptions, request: Request | None) -> None:
        project, region, key_file = options.known_project(), options.known_region(), options.key_file()
        if request:  # as they were at the submit, whatever this process's environment says
            _, project, _, region = request["parent"].split("/")
            key_file = options.credentials or request["_credentials"]
        self.api = Api(
            None if project == requests.UNKNOWN_PROJECT else project, region, options.endpoint, key_file
        )
        self._poll = options.poll
        self._tracker: Tracker | None = None
        self._state = State.PENDING
        self._has_all = self._does_without_output = False

    def submit(self, site: Site, request: Request, secrets: Mapping[str, str], say: Say) -> None:
        try:
            project = self.api.project
            self.api.token()  # so that a lack of credentials shows before a long upload
            _check_data(Launch.read(site.launch))
            pushed = self._stage(site, request, say)
        except (NoCredentials, storage.StorageError, images.ImageError) as error:
            if getattr(error, "lasting", True):
                raise Refused(str(error)) from None
            raise
        say("creating the job")
        self._track(site).create(requests.completed(request, project, secrets, pushed))

    def status(self, site: Site, request: Request) -> Status | None:
        job = self._track(site).find()
        if job is None:
            return None
        self._state, explained, asked_to_stop = state_of(job), False, False
        with self._reading(site, request) as staging:
            asked_to_stop = staging.stop_requested()  # from another machine, perhaps
            if self._state.finished:
                staging.fetch_events(site.out)
                explained = self._state == State.FAILED and _agents_know_why(site)
        status = self._track(site).status(job, any(site.out.glob("events/*/*.jsonl")), explained)
        return status.cancelling() if asked_to_stop else status

    def read(self, site: Site, request: Request) -> None:
        if self._has_all or not self._track(site).name:
            return
        with self._reading(site, request) as staging:
            staging.fetch_events(site.out)
            if self._state.finished:
                staging.fetch_files(site.out)
                fetch_tree(staging.job / "aip", site.out / "artifacts" / "0" / "output")
                self._has_all = True

    def cancel(self, site: Site, request: Request, force: bool) -> None:
        """Running agents are asked first, through the bucket, so that they save their files."""
        try:
            _staging(site, request).request_stop()
        except storage.StorageError as error:  # the machines are billed all the same
            force, self._does_without_output = True, error.lasting
        if (force or self._state != State.RUNNING) and (name := self._track(site).name):
            self.api.cancel_job(name)

    def delete(self, site: Site, request: Request) -> None:
        self._track(site).delete()
        if site.private.exists():  # else nothing was ever uploaded
            _staging(site, request).remove()

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        def described(job: Resource) -> dict[str, Any] | None:
            folder = (
                job["jobSpec"].get("baseOutputDirectory", {}).get("outputUriPrefix", "").removesuffix("/aip")
            )
            with contextlib.suppress(FileNotFoundError, KeyError, ValueError, storage.StorageError):
                record = json.loads((storage.Location(folder) / RECORD).read())
                state = state_of(job)
                times = {"started_at": moment(job, "startTime"), "ended_at": moment(job, "endTime")}
                record["request"] |= {"parent": self.api.parent, "_credentials": None, "_name": job["name"]}
                return (
                    {"record": record, "state": state, **times}
                    if record["id"] == job["labels"][ID_LABEL]
                    else None
                )
            return None

        jobs = (job_id and self.api.find_jobs(job_id)) or self.api.find_jobs()
        with ThreadPoolExecutor(16) as pool:
            return list(filter(None, pool.map(described, jobs)))

    def adopt(self, site: Site, request: Request) -> None:
        _staging(site, request).fetch_job(site)
        self._track(site).remember(name=request["_name"])

    def _stage(self, site: Site, request: Request, say: Say) -> dict[str, str]:
        """Returns the images that the request is to name, by what it names now."""
        staging, package = _staging(site, request), request["_package"]
        small_part = staging.put(site, request["_uploads"], say)
        if package == "sdist":
            with tempfile.TemporaryDirectory() as folder:
                members = [*small_part, ("start.py", Path(start.__file__))]
                sdist = formats.write_sdist(members, requests.SDIST_MODULE, site.id, Path(folder))
                storage.upload(sdist, staging.job / f"{requests.SDIST_MODULE}.tar.gz")
            return {}
        (staging.job / "start.py").write(Path(start.__file__).read_bytes())
        if package == "image":
            return {
                name: self._publish(site, request, base, say)
                for name, base in request["_image"]["bases"].items()
            }
        return self._pinned(request["_image"]["named"])

    def _publish(self, site: Site, request: Request, base: str, say: Say) -> str:
        return images.publish(
            site.bundle,
            Launch.read(site.launch).packages,
            base=base,
            repository=request["_image"]["repository"],
            dockerfile=request["_image"]["dockerfile"],
            cache=site.cache / "images",
            say=say,
            credentials=self._login,
        )

    def _pinned(self, named: list[str]) -> dict[str, str]:
        """By digest, so that a node which starts late gets the same image."""
        pinned = {}
        for image in (each for each in named if not containers.is_prebuilt(each)):
            with contextlib.suppress(images.ImageError):  # Vertex may be allowed to read what we are not
                pinned[image] = images.pin(image, credentials=self._login)
        return pinned

    def _login(self, host: str) -> tuple[str, str] | None:
        token = self.api.token() if f".{host}".endswith((".gcr.io", "-docker.pkg.dev")) else None
        return ("oauth2accesstoken", token) if token else None

    @contextlib.contextmanager
    def _reading(self, site: Site, request: Request) -> Iterator[Staging]:
        """A job that has ended waits for a bucket that is denied or gone, unless it is cancelled."""
        try:
            yield _staging(site, request)
        except storage.StorageError as error:
            if not (error.lasting and self._state.finished):
                raise
            if not self._does_without_output:
                raise DTrainError(
                    f"the job has ended, but its output can't be fetched. {error}\n"
                    f"If the bucket is lost to you, do without it: dtrain cancel {site.id}"
                ) from None

    def _track(self, site: Site) -> Tracker:
        self._tracker = self._tracker or Tracker(self.api, site, self._poll)
        return self._tracker


def _staging(site: Site, request: Request) -> Staging:
    return Staging(request["_staging"], site.id)


def _check_data(launch: Launch) -> None:
    """A misspelt name would otherwise show only once the machines are up."""
    for path, source in launch.data.items():
        if source.origin.startswith(start.MOUNT):
            location = storage.Location(f"gs://{source.origin.removeprefix(start.MOUNT)}")
            try:
                there = location.exists()
            except storage.StorageError as error:  # the job's account may be allowed what we are not
                there = not isinstance(error, storage.NoBucket)
            if not there:
                raise Refused(f"There is nothing at {location} for {path}.\nCheck --data and --mount.")


def _agents_know_why(site: Site) -> bool:
    """If so, there is no need to wait a minute for Vertex's own account."""
    return any(each["kind"] == "failure" and not is_symptom(each) for each in EventReader(site.out).read())
