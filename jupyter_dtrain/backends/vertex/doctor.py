"""Checks credentials, API, region and bucket. It writes one small object, and removes it."""

from __future__ import annotations

from collections.abc import Iterator

from ... import storage
from ...errors import DTrainError
from ..base import Check
from ..batch.client import ApiError
from ..batch.doctor import check_staging, failed
from . import bucket
from .api import Api


def checks(api: Api, staging: str | None) -> Iterator[Check]:
    try:
        yield Check("credentials", api.account())
        yield Check("project", api.project)
    except DTrainError as error:
        yield Check("credentials", "not usable", str(error))
        return
    yield from _check_service(api)
    yield _check_bucket(api, staging)


def _check_service(api: Api) -> Iterator[Check]:
    try:
        api.find_jobs(most=1)
    except ApiError as error:
        if error.status in (400, 404, 501) or error.code == "ConnectionError":
            fix = "Check the network, and choose a --region such as us-central1."
            yield Check("region", f"{api.region}: {error}", fix)
        else:
            yield failed("API", api.explain(error) or f"{error}\nTry again.")
        return
    yield Check("API", "enabled")
    yield Check("region", api.region)


def _check_bucket(api: Api, staging: str | None) -> Check:
    if not staging or not staging.startswith("gs://") or storage.problem_with(staging):
        advice = bucket.advice(api.project, api.region)
        return Check("bucket", "none is set", f"{advice}, or put that in dtrain.toml.")
    if problem := bucket.problem_with(staging, api.project, api.region):
        return failed("bucket", problem)
    return check_staging(staging, "bucket")
