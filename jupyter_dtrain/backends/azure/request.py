"""Renders the command job or the cluster that Azure is sent, with the keys of its YAML schemas."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

from ... import storage
from ...errors import Refused
from ...images import JOB_FOLDER
from ...spec import Pool
from ...storage.azure_access import SERVICES, Container
from ..base import PlanInput, Request
from ..batch import images
from ..batch.options import ID_TAG
from ..batch.planning import present, time_limit, write_interval
from . import machines
from .options import AzureOptions, checked_cluster

DEFAULT_STORE = "<the workspace's store>"
OUR_CLUSTER = {"made-by": "jupyter-dtrain"}  # the tags of a cluster that we made
TIERS = {False: "dedicated", True: "low_priority"}  # by the value of --spot

_MPI_IMAGES = {  # by whether there are GPUs
    False: "mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04:latest",
    True: "mcr.microsoft.com/azureml/openmpi5.0-cuda12.4-ubuntu22.04:latest",
}
# The TTL is in ms. By default a mount caches attributes for ever, so a node would miss a request to stop.
_MOUNT_SETTINGS = {"DATASET_MOUNT_ATTRIBUTE_CACHE_TTL": "5000"}


def job_name(attempt_id: str) -> str:
    """Returns the job's name on Azure. It is fixed, so sending a job again can't make a second one."""
    return f"dtrain-{attempt_id}"


def image_of(pool: Pool, framework: str) -> str:
    gpus = bool(pool.accelerator and pool.accelerator.gpus)
    return pool.image or (_MPI_IMAGES[gpus] if framework == "mpi" else images.PYTHON_IMAGE)


def is_azure_uri(uri: str) -> bool:
    return uri.partition("://")[0] in SERVICES and storage.is_uri(uri)


def in_full(uri: str) -> str:
    """Returns the URI with its account, which may have come from this process's variables."""
    return f"{Container.of(uri)}/{storage.Location(uri).key}".rstrip("/")


def origin_of(uri: str) -> str:
    """Returns the URI as a path, so that the agent needs no driver. The bootstrap maps it to the mount."""
    return "/" + in_full(uri).replace("://", "/", 1)


def uri_of(origin: str) -> str | None:
    found = re.fullmatch(rf"/({'|'.join(SERVICES)})/([^/]+@.*)", origin, re.DOTALL)
    return found and f"{found[1]}://{found[2]}"


def render(attempt_id: str, plan_input: PlanInput, options: AzureOptions) -> Request:
    """Returns the request. Keys that start with _ are not sent. `create` turns URIs into datastore paths."""
    spec, launch, pool = plan_input.spec, plan_input.launch, plan_input.pools[0]
    staging = spec.staging and in_full(spec.staging)
    image = image_of(pool, launch.framework)
    nodes = sum(each.replicas for each in plan_input.pools)
    size = machines.known(pool.machine)

    mounts: dict[str, dict[str, Any]] = {
        "inputs": {},
        "outputs": {"staging": _folder(f"{staging or DEFAULT_STORE}/dtrain", "rw_mount")},
    }
    folder = "${{outputs.staging}}/jobs/" + attempt_id
    command = [shlex.quote(options.python or "python3"), "-I", f"{folder}/start.py", "--job", folder]
    command += ["--every", write_interval(options.poll)]
    command += ["--bundle", JOB_FOLDER] if images.package_of(spec) == "image" else []
    for number, (store, written) in enumerate(_stores(plan_input).items()):
        kind, name = "outputs" if written else "inputs", f"store{number}"
        mounts[kind][name] = _folder(store, "rw_mount" if written else "ro_mount")
        command += ["--store", origin_of(store), "${{" + f"{kind}.{name}" + "}}"]

    resources = {
        "instance_count": nodes,
        "instance_type": None if options.cluster else pool.machine,
        "shm_size": f"{size.memory // 2 if size else 8}g",  # data loaders outgrow Azure's 2g
    }
    job = {
        "name": job_name(attempt_id),
        "display_name": plan_input.name,
        "experiment_name": options.experiment,
        "tags": {ID_TAG: attempt_id},
        "command": " ".join(command),
        "environment": {"image": images.planned(spec, image)},
        "environment_variables": dict(_MOUNT_SETTINGS),
        **mounts,
        "compute": options.cluster,
        "resources": present(resources),
        "distribution": nodes > 1 and {"type": "pytorch", "process_count_per_instance": 1},
        "queue_settings": pool.spot and not options.cluster and {"job_tier": "spot"},
        "identity": _identity(options.identity),
        "limits": {"timeout": time_limit(plan_input)},
    }
    return {
        "workspace": options.scope().path,
        "job": present(job),
        "_staging": staging,
        "_token_file": options.token_file,
        "_expects": {"size": pool.machine, "spot": pool.spot},  # checked against --cluster
        "_image": images.plan(spec, [image], [image] if pool.image else []),
    }


def render_cluster(name: str, pools: Sequence[Pool], options: AzureOptions) -> Request:
    try:
        pool = machines.fill_in(pools[0])
    except ValueError as error:
        raise Refused(f"On Azure: {error}") from None
    most = options.max_nodes or max(options.min_nodes, sum(each.replicas for each in pools))
    if options.min_nodes > most:
        raise Refused(f"--min-nodes {options.min_nodes} is more than --max-nodes {most}. Change one.")
    compute = {
        "name": checked_cluster(name),
        "size": pool.machine,
        "min_instances": options.min_nodes,
        "max_instances": most,
        "idle_time_before_scale_down": math.ceil(options.idle_time),
        "tier": TIERS[pool.spot],
        "ssh_public_access_enabled": False,
        "tags": OUR_CLUSTER,
    }
    return {"workspace": options.scope().path, "compute": compute}


def _stores(plan_input: PlanInput) -> dict[str, bool]:
    """Returns the containers and shares to mount, each with whether it may be written.

    Each is mounted whole, so that no name in it has to pass through a shell.
    """
    stores: dict[str, bool] = {}
    for source in plan_input.launch.data.values():
        if uri := uri_of(source.origin):
            store = str(Container.of(uri))
            stores[store] = stores.get(store, False) or not source.copied
    return stores


def _folder(uri: str, mode: str) -> dict[str, str]:
    return {"type": "uri_folder", "path": f"{uri}/", "mode": mode}


def _identity(who: str | None) -> dict[str, str] | None:
    named = {"user": {"type": "user_identity"}, "managed": {"type": "managed"}}
    return named.get(who, {"type": "managed", "client_id": who}) if who else None
