"""Checks credentials, API, region and bucket. It writes one small object, and removes it."""

from __future__ import annotations

from collections.abc import Iterator

from ... import storage
from ...errors import DTrainError
from ..base import Check
from ..batch.client import ApiError
from ..batch.doctor import check_staging, failed
from . import bucket, errors
from .api import Api


def checks(api: Api, staging: str | None) -> Iterator[Check]:
    try:
        yield Check("credentials", api.account())
        yield Check("project", api.project)
    except DTrainError as error:
        yield Check("credentials", "not usable", str(error))
        return
    yield from _service(api)
    yield _bucket(api, staging)


def _service(api: Api) -> Iterator[Check]:
    try:
        api.find_jobs(most=1)
    except ApiError as error:
        if error.status in (400, 404, 501) or error.code == "ConnectionError":
            yield Check(
                "region",
                f"{api.region}: {error}",
                "Check the network, and choose a --region such as us-central1.",
            )
        else:
            advice = (
                errors.refusal(error.status, str(error), api.project, api.region) or f"{error}\nTry again."
            )
            yield failed("API", advice)
        return
    yield Check("API", "enabled")
    yield Check("region", api.region)


def _bucket(api: Api, staging: str | None) -> Check:
    if not staging or not staging.startswith("gs://") or storage.problem_with(staging):
        advice = bucket.advice(api.project, api.region)
        return Check("bucket", "none is set", f"{advice}, or put that in dtrain.toml.")
    if problem := bucket.problem_with(staging, api.project, api.region):
        return failed("bucket", problem)
    return check_staging(staging, "bucket")
