"""Data Science: jobs, their artifacts and their runs."""

import re
import threading
from dataclasses import dataclass

from . import rules
from .logs import Logs
from .protocol import (
    COMPARTMENT,
    PROJECT,
    USER,
    ApiError,
    Faults,
    Reply,
    check_ocid,
    invalid,
    new_ocid,
    not_found,
    page_of,
    timestamp,
)
from .runs import ENDED, Run

ROUTES = [
    (method, f"/20190101/{path}".replace("ID", "([^/]+)"), operation)
    for method, path, operation in [
        ("GET", "projects/ID", "get_project"),
        ("GET", "jobShapes", "list_job_shapes"),
        ("POST", "jobs", "create_job"),
        ("GET", "jobs", "list_jobs"),
        ("GET", "jobs/ID", "get_job"),
        ("DELETE", "jobs/ID", "delete_job"),
        ("POST", "jobs/ID/artifact", "create_job_artifact"),
        ("HEAD", "jobs/ID/artifact/content", "head_job_artifact"),
        ("POST", "jobRuns", "create_job_run"),
        ("GET", "jobRuns", "list_job_runs"),
        ("GET", "jobRuns/ID", "get_job_run"),
        ("DELETE", "jobRuns/ID", "delete_job_run"),
        ("POST", "jobRuns/ID/actions/cancelJobRun", "cancel_job_run"),
    ]
]
_SUMMARY = re.compile(r"id|time.*|createdBy|(project|compartment|job)Id|displayName|lifecycle.*|.*Tags")


@dataclass
class Job:
    id: str
    body: dict
    state: str = "CREATING"
    artifact: tuple | None = None  # its name and content

    def resource(self):
        return {**self.body, "id": self.id, "createdBy": USER, "lifecycleState": self.state}


class DataScience:
    def __init__(self, folder, objects, node_variables):
        self.folder, self.objects, self.node_variables = folder, objects, node_variables
        self.faults, self.lock = Faults(), threading.RLock()
        self.logs = Logs(self.faults)
        self.jobs, self.runs, self._by_token = {}, {}, {}

    def get_project(self, call, project):
        check_ocid(project, "projectId", PROJECT)
        return Reply(
            {"id": project, "compartmentId": COMPARTMENT, "displayName": "x", "lifecycleState": "ACTIVE"}
        )

    def list_job_shapes(self, call):
        check_ocid(call.query.get("compartmentId"), "compartmentId", COMPARTMENT)
        keys = "name", "coreCount", "memoryInGBs", "shapeSeries"
        shapes = [dict(zip(keys, (name, *facts), strict=True)) for name, facts in rules.SHAPES.items()]
        return page_of(shapes, call.query)

    def create_job(self, call):
        def create(body):
            rules.check_job(body, self.objects)
            job = Job(new_ocid("datasciencejob"), {**body, "timeCreated": timestamp()})
            if all(group.get("jobEnvironmentConfigurationDetails") for group in rules.groups_of(body)):
                job.state = "ACTIVE"  # an image needs no artifact
            self.jobs[job.id] = job
            return job

        return self._once(call, create)

    def list_jobs(self, call):
        return _listed(self.jobs, call.query)

    def get_job(self, call, job):
        return Reply(_found(self.jobs, job, deleted_too=True).resource())

    def delete_job(self, call, job):
        job = _found(self.jobs, job)
        with self.lock:
            runs = [run for run in self.runs.values() if run.job is job and run.state != "DELETED"]
            if runs and call.query.get("deleteRelatedJobRuns", "").lower() != "true":
                raise ApiError(409, "Conflict", "The job has job runs.")
            if any(run.state not in ENDED for run in runs):
                raise ApiError(409, "Conflict", "The job has job runs that are in progress.")
            for each in (job, *runs):
                each.state = "DELETED"
        return Reply(headers={"opc-work-request-id": new_ocid("datascienceworkrequest")}, status=202)

    def create_job_artifact(self, call, job):
        job = _found(self.jobs, job)
        named = re.fullmatch(
            r'attachment; ?filename="?([^"/]+)"?', call.headers.get("content-disposition", "")
        )
        if not named:
            raise invalid("Content-Disposition must name the file")
        if job.artifact:
            raise ApiError(409, "Conflict", "The job already has an artifact.")
        rules.check_artifact(named[1], call.body, self.faults.artifact_limit)
        job.artifact, job.state = (named[1], call.body), "ACTIVE"
        return Reply(status=204)

    def head_job_artifact(self, call, job):
        if not (artifact := _found(self.jobs, job).artifact):
            raise not_found()
        return Reply(artifact[1], {"Content-Disposition": f"attachment; filename={artifact[0]}"})

    def create_job_run(self, call):
        def create(body):
            rules.check_resource(body, "jobId")
            job = _found(self.jobs, body["jobId"])
            if job.state != "ACTIVE":
                raise ApiError(409, "Conflict", "The job has no artifact.")
            for group in rules.groups_of(job.body):
                if group.get("replicas", 1) > self.faults.node_limit:
                    shape = group["jobInfrastructureConfigurationDetails"]["shapeName"]
                    limit = "ds-gpu-count" if "GPU" in shape else "ds-standard-core-count"
                    said = f"The following service limits were exceeded: {limit}."
                    raise ApiError(400, "LimitExceeded", f"{said} Request an increase in the console.")
            run = Run(body, job, self)
            self.runs[run.id] = run
            return run

        return self._once(call, create)

    def list_job_runs(self, call):
        return _listed(self.runs, call.query)

    def get_job_run(self, call, run):
        return Reply(_found(self.runs, run, deleted_too=True).resource())

    def cancel_job_run(self, call, run):
        with self.lock:
            if (run := _found(self.runs, run)).state in (*ENDED, "CANCELING"):
                raise ApiError(409, "Conflict", f"A job run that is {run.state} can't be canceled.")
            run.cancel()
        return Reply(status=202)

    def delete_job_run(self, call, run):
        if (run := _found(self.runs, run)).state not in ENDED:
            raise ApiError(409, "Conflict", "The job run is in progress.")
        run.state = "DELETED"
        return Reply(status=204)

    def _once(self, call, create):
        """Applies a retry token, which stands for one request for as long as its result exists."""
        token, body = call.headers.get("opc-retry-token"), call.json()
        if token is not None and not 1 <= len(token) <= 64:
            raise invalid("opc-retry-token size must be between 1 and 64")
        with self.lock:
            first, made = self._by_token.get(token) or (body, create(body))
            if first != body or made.state == "DELETED":
                raise ApiError(409, "InvalidatedRetryToken", "The retry token has been used already.")
            if token:
                self._by_token[token] = body, made
        return Reply(made.resource())


def _found(resources, ocid, deleted_too=False):
    check_ocid(ocid, "id", *resources)
    if resources[ocid].state == "DELETED" and not deleted_too:
        raise not_found()
    return resources[ocid]


def _listed(resources, query):
    """Returns summaries, newest first. What was deleted stays in the list."""
    check_ocid(query.get("compartmentId"), "compartmentId", COMPARTMENT)
    filters = {"id", "projectId", "jobId", "displayName", "lifecycleState", "createdBy"} & set(query)
    summaries = [
        {key: value for key, value in resource.items() if _SUMMARY.fullmatch(key)}
        for resource in (each.resource() for each in list(resources.values()))
        if all(resource.get(key) == query[key] for key in filters)
    ]
    return page_of(summaries if query.get("sortOrder") == "ASC" else summaries[::-1], query)
