"""Builds the requests for a job and for a cluster. It runs in the kernel, with no SDK and no network.

In a new cluster the primary pool is the head, and each other pool is a group of workers.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...errors import Refused
from ...runtime.protocol.environment import looks_secret
from ...spec import JobSpec, Pool
from ...spec.values import Range
from ..base import PlanInput, PlanNotes, Request
from ..ray import request as ray_request
from .options import CodeFlareOptions, cluster_name, is_label_value, object_name

_ARRIVAL = 1800  # seconds that a job's own cluster waits for the job's upload
_MARGIN = 3600  # seconds for installing packages and saving, which the job's timeout may not count
_JOINING = 30  # seconds; a pod that is ready may not have joined Ray yet
DEFAULT_PYTHON = min(sys.version_info[:2], (3, 12))  # the SDK has an image for 3.11 and for 3.12

_GIB = 1 << 30
_HEAD = Range(1, 2), Range(5 * _GIB, 8 * _GIB)  # the SDK's own sizes
_RANK = Range(3 * _GIB, 6 * _GIB)
_WORKER = Range(1, 1), _RANK
# The product labels that NVIDIA's GPU operator puts on nodes, by model.
_PRODUCTS = {
    "T4": ["Tesla-T4"],
    "L4": ["NVIDIA-L4"],
    "L40": ["NVIDIA-L40"],
    "L40S": ["NVIDIA-L40S"],
    "A10": ["NVIDIA-A10", "NVIDIA-A10G"],
    "A10G": ["NVIDIA-A10G"],
    "P100": ["Tesla-P100-PCIE-16GB", "Tesla-P100-SXM2-16GB"],
    "V100": [f"Tesla-V100-{form}-{size}GB" for form in ("SXM2", "PCIE") for size in (16, 32)],
    "A100": ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"],
    "A100-80GB": ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"],
    "H100": ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"],
    "H200": ["NVIDIA-H200", "NVIDIA-H200-NVL"],
    "B200": ["NVIDIA-B200"],
}
GPU = "nvidia.com/gpu"


def job_request(job_id: str, plan_input: PlanInput, options: CodeFlareOptions) -> Request:
    """Returns the Ray backend's request, with the cluster to use or to create."""
    references = _references(plan_input.spec)
    Refused.raise_for(_job_problems(plan_input.pools, options))
    build = functools.partial(ray_request.build, job_id, plan_input, options.start_timeout, patience=_JOINING)
    if options.cluster:
        return build(off_head=options.spare_head) | {
            "cluster": options.cluster,
            "secrets": references,
            "_images": sorted({pool.image for pool in plan_input.pools if pool.image}),
        }
    waits = {"start": options.start_timeout, "arrival": _ARRIVAL, "grace": options.grace}
    deadline = options.start_timeout + _ARRIVAL + (plan_input.launch.timeout or 0) + _MARGIN + options.grace
    return build(inherited=references) | {
        "nodes": [] if plan_input.launch.attached else _needs_of(plan_input.pools),
        "own_cluster": _cluster_config(plan_input.spec, plan_input.pools, options, envs={}),
        "lifetime": waits | {"deadline": deadline},
    }


def cluster_request(name: str, spec: JobSpec, pools: Sequence[Pool], options: CodeFlareOptions) -> Request:
    problems = list(_pool_problems(pools))
    try:
        cluster_name(name)
    except ValueError as error:
        problems.append(f"A cluster can't be named {name!r}: {error}")
    Refused.raise_for(problems)
    # Values that look secret go into a Kubernetes Secret, and not into the cluster's manifest.
    hidden = {key for key, value in spec.env.items() if looks_secret(key, value)} | spec.secret.keys()
    plain = {key: value for key, value in spec.env.items() if key not in hidden}
    config = _cluster_config(spec, pools, options, plain)
    given = {key: {"name": secret_of(name), "key": key} for key in sorted(hidden)}
    return {"name": name, "cluster": config | {"secrets": given | config["secrets"]}}


def notes_for(plan_input: PlanInput, options: CodeFlareOptions) -> PlanNotes:
    if options.cluster:
        return PlanNotes(notes=ray_request.notes_on_shape(plan_input))
    grace = _in_words(options.grace)
    when = (
        f"once the output is saved to {plan_input.spec.staging}"
        if plan_input.spec.staging
        else f"once the output is fetched, or {grace} after the job's end (--grace). "
        "What is not fetched by then is lost, unless you give --staging"
    )
    return PlanNotes(notes=(f"The job gets a cluster of its own, which goes away {when}.",))


def _job_problems(pools: Sequence[Pool], options: CodeFlareOptions) -> Iterator[str]:
    if not options.cluster:
        yield from _pool_problems(pools)
        given = {"--dashboard": options.dashboard, "--spare-head": options.spare_head}
        yield from (f"{flag} is for a running cluster. Add --cluster NAME." for flag in given if given[flag])
        return
    asked = {"--machine": any(pool.machine for pool in pools), "--disk": any(pool.disk for pool in pools)}
    yield from (
        f"{flag} can't be honoured on the running cluster {options.cluster}. Give it to `cluster up`, "
        "or leave out --cluster."
        for flag in asked
        if asked[flag]
    )


def _in_words(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{round(seconds / size, 1):g} {unit}"


def _references(spec: JobSpec) -> dict[str, dict[str, str]]:
    """Returns, by variable, the Secret and the key that --secret NAME=SECRET[/KEY] names."""
    split = {name: reference.partition("/") for name, reference in spec.secret.items() if reference}
    return {name: {"name": secret, "key": key or name} for name, (secret, _, key) in split.items()}


def secret_of(cluster: str) -> str:
    """Returns the name of the Secret that holds the secrets given to `cluster up`."""
    return f"{cluster}-dtrain"


def reference_problems(spec: JobSpec) -> Iterator[str]:
    for variable, reference in _references(spec).items():
        try:
            object_name(reference["name"])
        except ValueError:  # the reference is not shown, since it may be the secret itself
            yield f"--secret {variable}=…: expected SECRET or SECRET/KEY, the name of a Kubernetes Secret."


def _pool_problems(pools: Sequence[Pool]) -> Iterator[str]:
    for pool in pools:
        if _gpus(pool) and pool.accelerator and pool.accelerator.type not in ("gpu", *_PRODUCTS):
            yield (
                f"--accelerator {pool.accelerator}: the known models are {', '.join(_PRODUCTS)}. "
                f"For another, give gpu:{pool.accelerator.count} and a --node-selector."
            )
        if pool.machine and not is_label_value(pool.machine):
            yield f"--machine {pool.machine}: expected a node's instance type, such as g5.xlarge."


def _cluster_config(
    spec: JobSpec, pools: Sequence[Pool], options: CodeFlareOptions, envs: Mapping[str, str]
) -> dict[str, Any]:
    """Describes a new cluster: the SDK's settings under "configuration", and the rest beside them."""
    head, *others = pools
    return {
        "configuration": {
            **{f"head_{key}": value for key, value in _size(head, *_HEAD).items()},
            "head_extended_resource_requests": {GPU: _gpus(head)} if _gpus(head) else {},
            "image": head.image or "",
            "image_pull_secrets": list(options.image_pull_secret),
            "envs": {name: value.replace("$", "$$") for name, value in envs.items()},  # or $(X) would expand
            "additional_worker_groups": [
                {"group_name": pool.role, "replicas": pool.replicas, "image": pool.image}
                | _size(pool, *_WORKER)
                | ({"gpu_type": GPU, "gpu_count": _gpus(pool)} if _gpus(pool) else {})
                for pool in others
            ],
        },
        "groups": [
            {"role": pool.role, "pod": _placement(pool, options), "disk": pool.disk and _bytes(pool.disk)}
            for pool in pools
        ],
        "secrets": _references(spec),
        "queue": options.queue,
        "token_auth": options.token_auth,
    }


def resource_of(role: str) -> str:
    """Returns the name of a Ray resource that only the pods of that pool have."""
    return f"dtrain-{role}"


def _needs_of(pools: Sequence[Pool]) -> list[dict[str, int]]:
    """Returns what each node reserves on a job's own cluster, whose pods already have the right size."""
    return [
        {resource_of(pool.role): 1} | ({"GPU": _gpus(pool)} if _gpus(pool) else {})
        for pool in pools
        for _ in range(pool.replicas)
    ]


def _gpus(pool: Pool) -> int:
    return pool.accelerator.count if pool.accelerator else 0


def _size(pool: Pool, cpus: Range, memory: Range) -> dict[str, Any]:
    ranks = pool.procs or _gpus(pool) or 1  # by default, each rank adds a core and `_RANK` of memory
    cpus = pool.cpus or Range(max(cpus.request, ranks), max(cpus.limit, ranks))
    # The memory also sets the size of /dev/shm, which data loaders and NCCL fill.
    more = ranks - 1
    memory = pool.memory or Range(memory.request + more * _RANK.request, memory.limit + more * _RANK.limit)
    return {
        "cpu_requests": _cores(cpus.request),
        "cpu_limits": _cores(cpus.limit),
        "memory_requests": _bytes(memory.request),
        "memory_limits": _bytes(memory.limit),
    }


def _placement(pool: Pool, options: CodeFlareOptions) -> dict[str, Any]:
    """Returns the fields of a pod's spec that choose its Kubernetes node."""
    fields: dict[str, Any] = {}
    machine = {"node.kubernetes.io/instance-type": pool.machine} if pool.machine else {}
    if selector := {**options.node_selector, **machine}:
        fields["nodeSelector"] = selector
    if _gpus(pool) and pool.accelerator:
        fields["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
        if products := _PRODUCTS.get(pool.accelerator.type):
            term = {"matchExpressions": [{"key": f"{GPU}.product", "operator": "In", "values": products}]}
            required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
            fields["affinity"] = {"nodeAffinity": required}
    return fields


def _cores(amount: float) -> str:
    return str(int(amount)) if amount == int(amount) else f"{math.ceil(round(amount * 1000, 6))}m"


def _bytes(amount: float) -> str:
    return f"{int(amount // _GIB)}Gi" if amount % _GIB == 0 else f"{math.ceil(amount / (1 << 20))}Mi"
