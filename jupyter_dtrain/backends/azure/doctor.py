"""Checks credentials, workspace, cluster and stores. It writes one small blob to staging, and removes it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ... import storage
from ...errors import DTrainError
from ...spec import JobSpec
from ...storage.azure_access import Container
from ..base import Check, ClusterState
from ..batch.client import ApiError
from ..batch.doctor import failed, try_writing
from . import request, rules
from .client import AzureClient


def checks(client: AzureClient, spec: JobSpec, cluster: str | None) -> Iterator[Check]:
    scope = client.api.scope
    try:
        region = client.api.workspace()["location"]
    except ApiError as error:
        yield failed("credentials" if error.status == 401 else "workspace", str(error))
        return
    yield Check("credentials", "accepted")
    yield Check("workspace", f"{scope.workspace} in {scope.group}, {region}")
    try:
        if cluster:
            found = client.clusters.one(cluster)
            has_failed = found.state == ClusterState.FAILED
            fix = f"Run `cluster down {cluster}`, then `cluster up`." if has_failed else ""
            yield Check("cluster", f"{cluster}: {found.shape}, {found.state} {found.activity}".strip(), fix)
    except DTrainError as error:
        yield failed("cluster", str(error))
    if spec.staging and (problem := rules.problem_with_staging(spec.staging)):
        yield Check("staging", f"{spec.staging} can't be used", problem)
    else:
        yield _check_store(spec.staging, client, region, is_staging=True)
    for uri in dict.fromkeys(filter(request.is_azure_uri, [*spec.data.values(), *spec.mount.values()])):
        yield _check_store(uri, client, region, is_staging=False)


def _check_store(uri: str | None, client: AzureClient, region: str, *, is_staging: bool) -> Check:
    subject = "staging" if is_staging else "data"
    try:
        location = storage.Location(request.in_full(uri or client.datastores.default()))
        container = Container.of(location.uri)
    except DTrainError as error:
        return failed(subject, str(error))
    try:
        if is_staging:
            try_writing(location.uri)
        elif not location.exists():
            return Check(subject, f"there is nothing at {location}", f"dtrain upload PATH {location}")
    except storage.StorageError as error:
        answered = isinstance(error, storage.NoBucket)  # so the account exists, in some subscription
        missing = None if answered else _missing_account(subject, container, client, region)
        return missing or Check(subject, f"{location} can't be used", str(error))
    if problem := client.datastores.problem_with(container):
        return failed(subject, problem)
    return Check(subject, f"{location} can be {'written' if is_staging else 'read'}")


def _missing_account(subject: str, container: Container, client: AzureClient, region: str) -> Check | None:
    """Reports a missing storage account. Its host name doesn't resolve, which looks like a network fault."""
    with contextlib.suppress(ApiError):
        if container.account not in client.api.storage_accounts():
            return Check(
                subject,
                f"there is no storage account {container.account} in this subscription",
                f"az storage account create --name {container.account} {client.api.scope.group_flags} "
                f"--location {region} --sku Standard_LRS\n{container.create_command}",
            )
    return None
