"""The backend's work with Google: sending a job, watching it and removing it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ... import storage
from ...bundle import formats
from ...errors import Refused
from ...snapshot import State
from ..base import AttemptPaths, Request, Status
from ..batch.service import BatchService, staged_record
from ..batch.starting import script_of
from ..staging import fetch_tree
from . import bucket, start
from . import request as requests
from .api import Api, NoCredentials, Resource
from .models import outputs_of
from .options import ID_LABEL, VertexOptions
from .tracker import Tracker, moment, state_of


class Service(BatchService[Resource]):
    start = start

    def __init__(self, options: VertexOptions, request: Request | None) -> None:
        super().__init__()
        project, region, key_file = options.known_project(), options.known_region(), options.key_file()
        if request:  # as they were at the submit, whatever this process's environment says
            _, project, _, region = request["parent"].split("/")
            key_file = request["_credentials"] or key_file
        self.api = Api(
            None if project == requests.UNKNOWN_PROJECT else project, region, options.endpoint, key_file
        )
        self._poll = options.poll
        self._tracker: Tracker | None = None

    def check_access(self, request: Request) -> None:
        try:
            _ = self.api.project, self.api.token()
        except NoCredentials as error:
            raise Refused(str(error)) from None
        if problem := bucket.problem_with(request["_staging"], self.api.project, self.api.region):
            raise Refused(problem)

    def create(
        self, paths: AttemptPaths, request: Request, variables: Mapping[str, str], pushed: Mapping[str, str]
    ) -> None:
        self._track(paths).create(requests.completed(request, self.api.project, variables, pushed))

    def find(self, paths: AttemptPaths) -> Resource | None:
        return self._track(paths).find()

    def state_of(self, job: Resource) -> State:
        return state_of(job)

    def describe(
        self, paths: AttemptPaths, job: Resource, agents_spoke: bool, agents_explained: bool
    ) -> Status:
        return self._track(paths).status(job, agents_spoke, agents_explained)

    def stop(self, paths: AttemptPaths) -> None:
        if name := self._track(paths).name:
            self.api.cancel_job(name)

    def remove(self, paths: AttemptPaths) -> None:
        self._track(paths).delete()

    def was_deleted(self, job: Resource) -> bool:
        return "deleted" in job

    def uri_of(self, origin: str) -> str | None:
        return f"gs://{origin.removeprefix(start.MOUNT)}" if origin.startswith(start.MOUNT) else None

    def registry_login(self, host: str) -> tuple[str, str] | None:
        token = self.api.token() if f".{host}".endswith((".gcr.io", "-docker.pkg.dev")) else None
        return ("oauth2accesstoken", token) if token else None

    def put_start(self, paths: AttemptPaths, request: Request, small_part: list[tuple[str, Path]]) -> None:
        if request["_package"] != "sdist":
            super().put_start(paths, request, small_part)
            return
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "start.py")).write_bytes(script_of(start))
            members = [*small_part, (script.name, script)]
            sdist = formats.write_sdist(members, requests.SDIST_MODULE, paths.job_id, Path(folder))
            storage.upload(sdist, self.staging(paths, request).job / f"{requests.SDIST_MODULE}.tar.gz")

    def fetch_files(self, paths: AttemptPaths, request: Request) -> None:
        super().fetch_files(paths, request)
        fetch_tree(outputs_of(paths, request), paths.out / "artifacts" / "0" / "output")

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        def described(job: Resource) -> dict[str, Any] | None:
            its_id = job.get("labels", {}).get(ID_LABEL)
            output = job["jobSpec"].get("baseOutputDirectory", {}).get("outputUriPrefix", "")
            staging = output.rpartition("/dtrain/jobs/")[0]
            if not staging.startswith("gs://"):  # another's job must not make us sign in to another cloud
                return None
            record = staged_record(staging, its_id, "vertex", job["displayName"], moment(job, "createTime"))
            ours = {"parent": self.api.parent, "_credentials": None, "_staging": staging}
            record["request"] |= {**ours, "_name": job["name"]}
            times = {"started_at": moment(job, "startTime"), "ended_at": moment(job, "endTime")}
            return {"record": record, "state": state_of(job), **times}

        jobs = (job_id and self.api.find_jobs(job_id)) or self.api.find_jobs()
        with ThreadPoolExecutor(16) as pool:
            return list(filter(None, pool.map(described, jobs)))

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        super().adopt(paths, request)
        self._track(paths).memo.remember(name=request["_name"])

    def _track(self, paths: AttemptPaths) -> Tracker:
        self._tracker = self._tracker or Tracker(self.api, paths, self._poll)
        return self._tracker
