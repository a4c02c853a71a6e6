"""Checks credentials, project, jobs and bucket. It writes one small object, and removes it."""

from __future__ import annotations

from collections.abc import Iterator

from ... import storage
from ..base import Check
from ..batch.client import ApiError
from ..batch.doctor import check_staging, failed
from . import errors
from .client import OciClient
from .options import URI, OciOptions


def checks(client: OciClient, options: OciOptions, staging: str | None) -> Iterator[Check]:
    try:
        identity = client.api.identity
    except storage.StorageError as error:
        yield failed("credentials", str(error))
        return
    try:
        project = list(_check_project(client, options))
    except ApiError as error:
        if error.status == 401:
            yield failed("credentials", str(error))
            return
        project = [failed("project", errors.refusal(error) or f"{error}\nCheck the network and --region.")]
    yield Check("credentials", f"{identity.auth}: {identity.who}")
    yield Check("region", identity.region)
    yield from project
    yield _check_bucket(staging, options.compartment or "OCID")


def _check_project(client: OciClient, options: OciOptions) -> Iterator[Check]:
    if not (project := options.known_project()):
        create = f"oci data-science project create --compartment-id {options.compartment or 'OCID'}"
        yield Check("project", "none is set", f"{create}\nThen add --project OCID, or put it in dtrain.toml.")
        return
    yield Check("project", client.api.call("get_project", project).get("displayName") or project)
    try:
        client.api.call("list_job_runs", client.compartment, limit=1)
        shapes = {each["name"] for each in client.api.listed("list_job_shapes", client.compartment)}
    except ApiError as error:
        policies = [
            f"allow group GROUP to manage {kind} in compartment id {client.compartment}"
            for kind in ("data-science-jobs", "data-science-job-runs")
        ]
        yield Check("jobs", f"can't be listed: {error}", "\n".join(["Add these policies:", *policies]))
    else:
        yield Check("jobs", f"can be listed; {len(shapes)} shapes are offered")


def _check_bucket(staging: str | None, compartment: str) -> Check:
    if not (staging and URI.fullmatch(staging)):
        return Check(
            "bucket",
            f"{staging} is not like oci://BUCKET@NAMESPACE" if staging else "none is set",
            f"oci os bucket create --compartment-id {compartment} --name dtrain\n"
            "Then add --staging oci://dtrain@NAMESPACE, or put it in dtrain.toml.",
        )
    return check_staging(staging, "bucket")
