"""Renders the CustomJob that Vertex is sent, as the JSON of its REST API."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

from ...errors import Refused
from ...images import JOB_FOLDER
from ...spec import Pool
from ...storage.hosts import is_loopback
from ..base import PlanInput, Request
from ..batch import images
from ..batch.options import ID_TAG
from ..batch.planning import GIB, present, time_limit, write_interval
from . import containers, machines, tpus
from .bootstrap import MOUNT, SECRET_REFERENCE
from .options import VertexOptions

UNKNOWN_PROJECT = "<the credentials' project>"
SDIST_MODULE = "dtrain_job"
LONGEST_FLEX = 7 * 24 * 3600

_POOL_NUMBERS = {"primary": 0, "worker": 1, "parameter-server": 2, "reduction-server": 2, "evaluator": 3}
_MOST_VARIABLES = 99  # of Vertex's 100, since one is the key to the secrets in staging
_USUAL_DISK = 100  # GB
_NCCL_SCRIPT = "/usr/local/gib/scripts/set_nccl_env.sh"
# A shell script whose arguments are the interpreter, the sdist, and those of start.py.
_INSTALL_SDIST = (
    'python=$1 sdist=$2 && shift 2 && site=`mktemp -d` && "$python" -m pip install --quiet --no-index '
    f'--no-deps --target "$site" "$sdist" && exec "$python" -I "$site/{SDIST_MODULE}/start.py" "$@"'
)
_SECRET = re.compile(r"(?:(projects/[\w.:-]+)/secrets/)?([\w-]{1,255})(?:(?:/versions/|:)([\w-]+))?")


def image_of(pool: Pool, plan_input: PlanInput, options: VertexOptions) -> str:
    return containers.image_for(pool, plan_input.launch.framework, options.known_region())


def render(attempt_id: str, plan_input: PlanInput, options: VertexOptions) -> Request:
    """Returns the request. Keys that start with an underscore are ours, and are not sent."""
    spec = plan_input.spec
    if tpus.is_tpu(plan_input.pools[0]):
        Refused.raise_for(tpus.problems(plan_input.pools[0], plan_input.launch.framework))
    parent = f"projects/{options.known_project() or UNKNOWN_PROJECT}/locations/{options.known_region()}"
    staging = (spec.staging or "").rstrip("/")
    package = images.package_of(spec)
    folder = f"{staging}/dtrain/jobs/{attempt_id}"

    last = max(_POOL_NUMBERS[pool.role] for pool in plan_input.pools)
    pools: list[dict[str, Any]] = [{} for _ in range(last + 1)]
    for pool in plan_input.pools:
        program = _program(pool, plan_input, options, package, folder)
        pools[_POOL_NUMBERS[pool.role]] = _machines(pool) | program
    ours = [pool for pool in plan_input.pools if pool.role != "reduction-server"]
    named = [pool.image for pool in ours if pool.image and not containers.is_prebuilt(pool.image)]
    tensorboard = options.tensorboard
    if tensorboard and tensorboard.isdigit():
        tensorboard = f"{parent}/tensorboards/{tensorboard}"
    job_spec = {
        "workerPoolSpecs": pools,
        "scheduling": _scheduling(plan_input, options),
        # All attempts share this folder, as Vertex's own restarts do.
        "baseOutputDirectory": {"outputUriPrefix": f"{staging}/dtrain/jobs/{plan_input.launch.job_id}/aip"},
        "serviceAccount": options.service_account,
        "network": options.network,
        "tensorboard": tensorboard,
    }
    job = {
        "displayName": plan_input.name,
        "labels": {ID_TAG: attempt_id, **options.label},
        "jobSpec": present(job_spec),
        "encryptionSpec": options.encryption_key and {"kmsKeyName": options.encryption_key},
    }
    return {
        "parent": parent,
        "customJob": present(job),
        "_package": package,
        "_credentials": options.key_file(),
        "_image": images.plan(spec, [image_of(pool, plan_input, options) for pool in ours], named),
    }


def completed(
    request: Request, project: str, variables: Mapping[str, str], pinned: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the CustomJob with what a plan can't hold: the project, the secrets' key and pinned images."""
    job: dict[str, Any] = copy.deepcopy(request["customJob"])
    if "tensorboard" in job["jobSpec"]:
        job["jobSpec"]["tensorboard"] = job["jobSpec"]["tensorboard"].replace(UNKNOWN_PROJECT, project)
    for pool in filter(None, job["jobSpec"]["workerPoolSpecs"]):
        program = pool.get("containerSpec") or pool["pythonPackageSpec"]
        if program.get("imageUri") in pinned:
            program["imageUri"] = pinned[program["imageUri"]]
        if "args" in program:  # a reducer runs nothing of ours
            planned = {each["name"]: each["value"] for each in program.get("env", ())}
            env = [{"name": name, "value": value} for name, value in {**planned, **variables}.items()]
            program |= present({"env": env})
    return job


def _machines(pool: Pool) -> dict[str, Any]:
    machine: dict[str, Any] = {"machineType": pool.machine}
    if pool.topology:
        machine["tpuTopology"] = pool.topology
    elif pool.accelerator and pool.accelerator.type in machines.API_NAMES:
        machine["acceleratorType"] = machines.API_NAMES[pool.accelerator.type]
        machine["acceleratorCount"] = pool.accelerator.count
    kind, size = machines.boot_disk_type(pool.machine or ""), math.ceil((pool.disk or 0) / GIB)
    disk = (kind or size) and present({"bootDiskType": kind, "bootDiskSizeGb": size or _USUAL_DISK})
    return present({"machineSpec": machine, "replicaCount": str(pool.replicas), "diskSpec": disk})


def _program(
    pool: Pool, plan_input: PlanInput, options: VertexOptions, package: str, folder: str
) -> dict[str, Any]:
    image = image_of(pool, plan_input, options)
    if pool.role == "reduction-server":
        return {"containerSpec": {"imageUri": image}}
    mounted = MOUNT + folder.removeprefix("gs://")
    arguments = ["--job", mounted, "--mount", MOUNT, "--every", write_interval(options.poll)]
    arguments += _hardware_arguments(pool, plan_input, options)
    arguments += ["--secret-manager", options.endpoint or ""] if is_loopback(options.endpoint) else []
    arguments += ["--bundle", JOB_FOLDER] if package == "image" else []
    common = present({"args": [*map(_literal, arguments)], "env": _secrets(plan_input)})
    if package == "sdist" and containers.is_prebuilt(image):  # only prebuilt images install sdists
        sdist = {"packageUris": [f"{folder}/{SDIST_MODULE}.tar.gz"], "pythonModule": f"{SDIST_MODULE}.start"}
        return {"pythonPackageSpec": {"executorImageUri": image, **sdist, **common}}
    image = images.planned(plan_input.spec, image)
    python = options.python or "python3"
    command = [python, "-I", f"{mounted}/start.py"]
    if package == "sdist":
        command = ["sh", "-c", _INSTALL_SDIST, "sh", python, f"{mounted}/{SDIST_MODULE}.tar.gz"]
    return {"containerSpec": {"imageUri": image, "command": [*map(_literal, command)], **common}}


def _hardware_arguments(pool: Pool, plan_input: PlanInput, options: VertexOptions) -> list[str]:
    """Returns the arguments that have start.py prepare a node for its TPU or its network."""
    if tpus.is_tpu(pool):
        is_chosen = pool.image or plan_input.spec.dockerfile or options.python
        if plan_input.launch.framework != "tensorflow" or is_chosen:
            return ["--tpu"]
        return ["--tpu", "--libtpu", *["--pjrt"] * (tpus.generation_of(pool) == "TPU-V5E")]
    if not pool.accelerator:
        return []
    # NCCL loads one plug-in, so reducers rule RDMA out. Google's training images have the reducers' plug-in.
    if any(each.role == "reduction-server" for each in plan_input.pools):
        return [] if containers.is_prebuilt(pool.image or "") else ["--reduction-server"]
    return ["--nccl-script", _NCCL_SCRIPT] if pool.accelerator.type in machines.WITH_RDMA else []


def _secrets(plan_input: PlanInput) -> list[dict[str, str]]:
    references = {name: plan_input.spec.secret.get(name) for name in plan_input.launch.secret_names}
    variables = [
        {"name": SECRET_REFERENCE + name, "value": _secret_version(name, reference)}
        for name, reference in references.items()
        if reference
    ]
    if len(variables) > _MOST_VARIABLES:
        raise Refused(f"A Vertex job can have {_MOST_VARIABLES} secrets. Put several into one.")
    return variables


def _secret_version(name: str, reference: str) -> str:
    if found := _SECRET.fullmatch(reference):
        return f"{found[1] or 'projects/-'}/secrets/{found[2]}/versions/{found[3] or 'latest'}"
    raise Refused(
        f"--secret {name}=…: after = comes a secret's name in Secret "
        "Manager, and not its value. Write NAME, NAME:VERSION or projects/P/secrets/NAME."
    )


def _scheduling(plan_input: PlanInput, options: VertexOptions) -> dict[str, Any]:
    timeout = time_limit(plan_input)
    # disableRetries covers only internal errors. Vertex still restarts a job that lacks or loses machines.
    scheduling: dict[str, Any] = {"timeout": f"{timeout}s", "disableRetries": True}
    if options.flex_start:
        wait = options.max_wait and f"{math.ceil(options.max_wait)}s"
        scheduling |= {
            "timeout": f"{min(timeout, LONGEST_FLEX)}s",
            "strategy": "FLEX_START",
            "maxWaitDuration": wait,
        }
    elif any(pool.spot for pool in plan_input.pools):
        scheduling["strategy"] = "SPOT"
    return present(scheduling)


def _literal(text: str) -> str:
    """Escapes $(NAME), which Vertex would replace with a variable's value."""
    return text.replace("$(", "$$(")
