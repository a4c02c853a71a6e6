"""Describes a job's machines for the verb `status`. The agents add their addresses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base import Request
from .request import groups


def details_of(request: Request, job_id: str, run: Mapping[str, Any]) -> dict[str, str]:
    job = request["job"]
    network = job.get("jobNodeConfigurationDetails", {}).get("jobNetworkConfiguration")
    subnet = (network or job["jobInfrastructureConfigurationDetails"]).get("subnetId")
    found = {
        "job run": run["id"],
        "project": job["projectId"],
        "subnet": subnet or "managed by OCI",
        **{f"group {each['name']}" if "name" in each else "machine": _group(each) for each in groups(job)},
        "log": (run.get("logDetails") or {}).get("logId"),
        "files": request["_sync_to"] or f"{request['_staging']}/dtrain/jobs/{job_id}/out/artifacts",
    }
    return {name: value for name, value in found.items() if value}


def _group(group: Mapping[str, Any]) -> str:
    machine = group["jobInfrastructureConfigurationDetails"]
    variables = group["jobConfigurationDetails"].get("environmentVariables", {})
    size = machine.get("jobShapeConfigDetails")
    parts = [
        f"{group.get('replicas', 1)} × {machine['shapeName']}",
        size and f"{size['ocpus']} OCPUs, {size['memoryInGBs']} GB of memory",
        f"{machine['blockStorageSizeInGBs']} GB of disk",
        group.get("jobEnvironmentConfigurationDetails", {}).get("image", "").partition("@<")[0],
        variables.get("CONDA_ENV_SLUG") or variables.get("CONDA_ENV_OBJECT_NAME"),
    ]
    return ", ".join(filter(None, parts))
