"""Renders the job definition and the run that OCI is sent, as the JSON of its REST API."""

from __future__ import annotations

import copy
import itertools
import math
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from ...errors import Refused
from ...images import JOB_FOLDER
from ...spec import Pool
from ..base import PlanInput, Request
from ..batch import images
from ..batch.options import ID_TAG, STAGING_TAG
from ..batch.planning import GIB, leader_port, present, time_limit, write_interval
from . import machines
from .bootstrap import STORES
from .options import URI, OciOptions

UNKNOWN_COMPARTMENT = "<the project's compartment>"
ARTIFACT = "dtrain_job"  # OCI wants an archive to be named after the one folder that it holds
# Of the conda environments that Oracle lists as active, the one nearest to the kernel's Python.
DEFAULT_CONDA = (
    "generalml_p312_cpu_x86_64_v1" if sys.version_info >= (3, 12) else "generalml_p311_cpu_x86_64_v3"
)
LONGEST_MINUTES = 30 * 24 * 60

_USUAL_DISK = 100
_BLOCK_STORAGE = "/home/datascience"
_MOUNTS = "/mnt"
_MOST_MOUNTS = 5
_IN_STORE = re.compile(rf"{STORES}([^/]+@[^/]+)")


def render(attempt_id: str, plan_input: PlanInput, options: OciOptions) -> Request:
    """Returns the request. Keys that start with an underscore are ours, and are not sent."""
    spec, staging = plan_input.spec, (plan_input.spec.staging or "").rstrip("/")
    common = {
        "projectId": options.known_project(),
        "compartmentId": options.compartment or UNKNOWN_COMPARTMENT,
        "displayName": plan_input.name,
        "freeformTags": {ID_TAG: attempt_id, STAGING_TAG: staging, **options.tag},
    }
    mounts = [_mount("dtrain", f"{staging}/dtrain/")]
    mounts += [_mount(name, f"oci://{bucket}") for bucket, name in _buckets(plan_input, options).items()]
    logging = {
        "enableLogging": True,
        "enableAutoLogCreation": not options.log,
        **present({"logGroupId": options.log_group, "logId": options.log}),
    }
    job = {
        **common,
        **_nodes(attempt_id, plan_input, options),
        "jobStorageMountConfigurationDetailsList": mounts,
        "jobLogConfigurationDetails": options.log_group and logging,
    }
    named = [pool.image for pool in plan_input.pools if pool.image]
    return {
        "job": present(job),
        "jobRun": {**common, "jobId": "<that job>"},
        "_sync_to": options.sync_to and f"{options.sync_to.rstrip('/')}/{plan_input.launch.job_id}",
        "_login": options.login(),
        "_image": images.plan(spec, [pool.image or images.PYTHON_IMAGE for pool in plan_input.pools], named),
    }


def completed(
    request: Request, compartment: str, variables: Mapping[str, str], pinned: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the job with what a plan can't hold: the compartment, the secrets' key and pinned images."""
    job: dict[str, Any] = copy.deepcopy(request["job"]) | {"compartmentId": compartment}
    for group in groups(job):
        settings = group["jobConfigurationDetails"]
        settings["environmentVariables"] = {**settings.get("environmentVariables", {}), **variables}
        container = group.get("jobEnvironmentConfigurationDetails", {})
        if image := pinned.get(container.get("image", "")):
            container |= _pinned(container["image"], image)
    return job


def groups(job: Mapping[str, Any]) -> list[Any]:
    """Returns the job's node groups. A job of one node has the fields of a group itself."""
    return list(job.get("jobNodeConfigurationDetails", {}).get("jobNodeGroupConfigurationDetailsList", [job]))


def _nodes(attempt_id: str, plan_input: PlanInput, options: OciOptions) -> dict[str, Any]:
    minutes = min(math.ceil(time_limit(plan_input) / 60), LONGEST_MINUTES)
    limit, subnet = {"maximumRuntimeInMinutes": minutes}, present({"subnetId": options.subnet})
    if len(plan_input.launch.nodes) == 1:
        job = _program(attempt_id, plan_input.pools[0], [], plan_input, options)
        job["jobConfigurationDetails"] |= limit
        kind = {"jobInfrastructureType": "STANDALONE" if subnet else "ME_STANDALONE"}
        return job | {"jobInfrastructureConfigurationDetails": kind | _machine(plan_input.pools[0]) | subnet}

    found, first = [], 0
    port = leader_port(attempt_id)
    for (machine, _), alike in itertools.groupby(plan_input.pools, lambda pool: (_machine(pool), pool.image)):
        pools = list(alike)
        count = sum(pool.replicas for pool in pools)
        position = ["--port", str(port), "--ranks", str(first), str(first + count - 1)]
        found.append(
            {
                "name": "nodes" if len(pools) == len(plan_input.pools) else pools[0].role,
                "replicas": count,
                "jobInfrastructureConfigurationDetails": {"jobInfrastructureType": "MULTI_NODE"} | machine,
                **_program(attempt_id, pools[0], position, plan_input, options),
            }
        )
        first += count
    network = {"jobNetworkType": "CUSTOM_NETWORK" if subnet else "DEFAULT_NETWORK"} | subnet
    return {
        "jobNodeConfigurationDetails": {
            "jobNodeType": "MULTI_NODE",
            "startupOrder": "IN_PARALLEL",
            **limit,
            "jobNetworkConfiguration": network,
            "jobNodeGroupConfigurationDetailsList": found,
        }
    }


def _machine(pool: Pool) -> dict[str, Any]:
    disk = math.ceil(pool.disk / GIB) if pool.disk else _USUAL_DISK
    machine: dict[str, Any] = {"shapeName": pool.machine, "blockStorageSizeInGBs": disk}
    if machines.is_flexible(pool.machine or ""):
        cores, memory = machines.flexible_size(pool)
        machine["jobShapeConfigDetails"] = {"ocpus": cores, "memoryInGBs": memory}
    return machine


def _program(
    attempt_id: str, pool: Pool, position: list[str], plan_input: PlanInput, options: OciOptions
) -> dict[str, Any]:
    folder = f"{_MOUNTS}/dtrain/jobs/{attempt_id}"
    arguments = ["--job", folder, "--every", write_interval(options.poll), *position]
    arguments += ["--sync-every", f"{options.sync_every:g}", "--disk", _BLOCK_STORAGE]
    arguments += ["--needs-disk"] if pool.disk else []
    if options.sync_to:
        arguments += ["--sync-to", f"{origin_of(options.sync_to).rstrip('/')}/{plan_input.launch.job_id}"]
    for bucket, name in _buckets(plan_input, options).items():
        arguments += ["--store", bucket, f"{_MOUNTS}/{name}"]
    baked = images.package_of(plan_input.spec) == "image"
    if not (baked or pool.image):
        arguments += ["--python", options.python] if options.python else []
        variables = {"JOB_RUN_ENTRYPOINT": f"{ARTIFACT}/start.py", **_conda(options.conda or DEFAULT_CONDA)}
        settings = {"environmentVariables": variables, "commandLineArguments": shlex.join(arguments)}
        return {"jobConfigurationDetails": {"jobType": "DEFAULT", **settings}}
    return {
        "jobConfigurationDetails": {"jobType": "DEFAULT"},
        "jobEnvironmentConfigurationDetails": {
            "jobEnvironmentType": "OCIR_CONTAINER",
            "image": images.planned(plan_input.spec, pool.image or images.PYTHON_IMAGE),
            "entrypoint": [options.python or "python3", "-I", f"{folder}/start.py"],
            "cmd": [*arguments, *["--bundle", JOB_FOLDER] * baked],
        },
    }


def _conda(environment: str) -> dict[str, str]:
    if not (published := URI.fullmatch(environment)):
        return {"CONDA_ENV_TYPE": "service", "CONDA_ENV_SLUG": environment}
    return {
        "CONDA_ENV_TYPE": "published",
        "CONDA_ENV_NAMESPACE": published["namespace"],
        "CONDA_ENV_BUCKET": published["bucket"],
        "CONDA_ENV_OBJECT_NAME": published["key"],
    }


def _pinned(planned: str, pinned: str) -> dict[str, str]:
    """Returns the fields for a pinned image. OCI wants its tag, and the digest separately."""
    repository, _, digest = pinned.partition("@")
    named = planned.partition("@")[0]
    tag = f"job-{digest.removeprefix('sha256:')[:16]}" if "@<" in planned else "latest"  # `publish`'s own tag
    has_tag = re.search(r":[\w.-]+$", named)
    return {"image": named if has_tag else f"{repository}:{tag}", "imageDigest": digest}


def origin_of(uri: str) -> str:
    """Returns the URI as a path, so that the agent does not take it for something to download."""
    return STORES + uri.removeprefix("oci://")


def uri_of(origin: str) -> str | None:
    return f"oci://{origin.removeprefix(STORES)}" if _IN_STORE.match(origin) else None


def _buckets(plan_input: PlanInput, options: OciOptions) -> dict[str, str]:
    """Returns the buckets that are mounted whole, each with the name of its folder."""
    places = [*(each.origin for each in plan_input.launch.data.values()), origin_of(options.sync_to or "")]
    buckets = dict.fromkeys(found[1] for found in map(_IN_STORE.match, places) if found)
    if len(buckets) >= _MOST_MOUNTS:
        raise Refused(
            f"--data, --mount and --sync-to name {len(buckets)} buckets, and beside staging a job can mount "
            f"{_MOST_MOUNTS - 1}. Put the data in fewer."
        )
    return {bucket: f"dtrain-{number}" for number, bucket in enumerate(buckets)}


def _mount(name: str, uri: str) -> dict[str, Any]:
    found = URI.fullmatch(uri)
    assert found
    where = {"namespace": found["namespace"], "bucket": found["bucket"], "prefix": found["key"]}
    place = {"destinationPath": _MOUNTS, "destinationDirectoryName": name}
    return {"storageType": "OBJECT_STORAGE", **present(where), **place}
