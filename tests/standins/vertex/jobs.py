"""JobService: create, get, list, cancel and delete."""

import time

from google.cloud.aiplatform_v1.types import CustomJob

from .containers import host_variables
from .filters import compile_filter
from .lifecycle import Job
from .protocol import PARENT, ApiError, LostReply, RateLimit, canonical, finished_operation, new_id, page_of
from .secrets import DEFAULT_ACCOUNT
from .validation import check_bucket, check_job

SERVICE = "aiplatform.googleapis.com"
FIELDS = r"display_name|state|create_time|labels\..+"


class Jobs:
    def __init__(self, folder, faults, logs, storage, endpoints):
        """`endpoints` holds the variables that point a replica at the stand-in."""
        self.folder, self.faults, self.logs, self.storage = folder, faults, logs, storage
        self.endpoints, self.by_id = endpoints, {}
        self._limit = RateLimit(SERVICE, "Job or LRO submission requests")

    def create(self, body):
        self._limit.spend(self.faults.create_quota)
        request = canonical(body, CustomJob)
        check_job(request, self.storage.exists)
        check_bucket(request["jobSpec"], self.storage.buckets)
        self.faults.check_create(request["jobSpec"])
        host = host_variables() | self.endpoints
        if "serviceAccount" not in request["jobSpec"]:
            host["GCE_METADATA_HOST"] += DEFAULT_ACCOUNT
        job = Job(request, self.folder, self.faults, self.logs, self.storage, host)
        self.by_id[job.id], reply = job, job.resource()
        job.start()
        if self.faults.lose_create_replies:
            self.faults.lose_create_replies -= 1
            raise LostReply
        return reply

    def get(self, job_id):
        return self._find(job_id).resource()

    def list(self, query):
        wanted = compile_filter(query.get("filter", ""), FIELDS)
        newest = time.monotonic() - self.faults.list_lag
        listed = [job.resource() for job in self.by_id.values() if job.created <= newest]
        return page_of("customJobs", filter(wanted, listed), query)

    def cancel(self, job_id):
        job = self._find(job_id)
        if job.finished:
            raise _wrong_state(job, "canceled")
        job.cancel()
        return {}

    def delete(self, job_id):
        job = self._find(job_id)
        if not job.finished:
            raise _wrong_state(job, "deleted")
        del self.by_id[job_id]
        return finished_operation(f"{PARENT}/operations/{new_id()}")

    def newest_with(self, task):
        for job in reversed([*self.by_id.values()]):
            if task in job.tasks and not job.finished:
                return job
        raise LookupError(f"no live job has a replica {task}")

    def _find(self, job_id):
        if not job_id.isdigit():
            raise ApiError("INVALID_ARGUMENT", f"Invalid CustomJob resource ID: {job_id}")
        if job_id not in self.by_id:
            raise ApiError("NOT_FOUND", "The CustomJob does not exist.")
        return self.by_id[job_id]


def _wrong_state(job, verb):
    resource = job.resource()
    return ApiError(
        "FAILED_PRECONDITION",
        f'The CustomJob "{resource["name"]}" is in state "{resource["state"]}", and cannot be {verb}.',
    )
