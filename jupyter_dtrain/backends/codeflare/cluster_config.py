"""From pools to what a new cluster is to be: the SDK's settings, and what it has no setting for.

The primary is the head, and each other pool is a group of workers. Nothing here needs the SDK or the network.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...spec import JobSpec, Pool
from ...spec.values import Range
from .options import CodeFlareOptions, is_label_value, object_name

DEFAULT_PYTHON = min(sys.version_info[:2], (3, 12))  # the SDK has an image for 3.11 and for 3.12

_GIB = 1 << 30
_HEAD = Range(1, 2), Range(5 * _GIB, 8 * _GIB)  # the SDK's own sizes
_RANK = Range(3 * _GIB, 6 * _GIB)
_WORKER = Range(1, 1), _RANK
# As NVIDIA's GPU operator labels the nodes.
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


def references(spec: JobSpec) -> dict[str, dict[str, str]]:
    """By variable, the Secret and the key that --secret NAME=SECRET[/KEY] names."""
    split = {name: reference.partition("/") for name, reference in spec.secret.items() if reference}
    return {name: {"name": secret, "key": key or name} for name, (secret, _, key) in split.items()}


def secret_of(cluster: str) -> str:
    """The Secret that holds the values that `cluster up` was given."""
    return f"{cluster}-dtrain"


def problems_with_references(spec: JobSpec) -> Iterator[str]:
    for variable, reference in references(spec).items():
        try:
            object_name(reference["name"])
        except ValueError:  # never repeated, since it may be the value itself
            yield f"--secret {variable}=…: expected SECRET or SECRET/KEY, the name of a Kubernetes Secret."


def problems(pools: Sequence[Pool]) -> Iterator[str]:
    for pool in pools:
        if _gpus(pool) and pool.accelerator and pool.accelerator.type not in ("gpu", *_PRODUCTS):
            yield (
                f"--accelerator {pool.accelerator}: the known models are {', '.join(_PRODUCTS)}. "
                f"For another, give gpu:{pool.accelerator.count} and a --node-selector."
            )
        if pool.machine and not is_label_value(pool.machine):
            yield f"--machine {pool.machine}: expected a node's instance type, such as g5.xlarge."


def draw(
    spec: JobSpec, pools: Sequence[Pool], options: CodeFlareOptions, envs: Mapping[str, str]
) -> dict[str, Any]:
    head, *others = pools
    return {
        "configuration": {
            **{f"head_{key}": value for key, value in _size(head, *_HEAD).items()},
            "head_extended_resource_requests": {GPU: _gpus(head)} if _gpus(head) else {},
            "image": head.image or "",
            "image_pull_secrets": list(options.image_pull_secret),
            "envs": {name: value.replace("$", "$$") for name, value in envs.items()},  # or $(X) expands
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
        "secrets": references(spec),
        "queue": options.queue,
        "token_auth": options.token_auth,
    }


def resource_of(role: str) -> str:
    """A Ray resource that only the pods of that pool have."""
    return f"dtrain-{role}"


def needs_of(pools: Sequence[Pool]) -> list[dict[str, int]]:
    """What a job asks of the cluster that was made for it. Kubernetes has seen to the rest."""
    return [
        {resource_of(pool.role): 1} | ({"GPU": _gpus(pool)} if _gpus(pool) else {})
        for pool in pools
        for _ in range(pool.replicas)
    ]


def _gpus(pool: Pool) -> int:
    return pool.accelerator.count if pool.accelerator else 0


def _size(pool: Pool, cpus: Range, memory: Range) -> dict[str, Any]:
    ranks = pool.procs or _gpus(pool) or 1  # by default each has a core, and a worker's memory
    cpus = pool.cpus or Range(max(cpus.request, ranks), max(cpus.limit, ranks))
    # KubeRay sizes /dev/shm by it too, which data loaders and NCCL fill.
    more = ranks - 1
    memory = pool.memory or Range(memory.request + more * _RANK.request, memory.limit + more * _RANK.limit)
    return {
        "cpu_requests": _cores(cpus.request),
        "cpu_limits": _cores(cpus.limit),
        "memory_requests": _bytes(memory.request),
        "memory_limits": _bytes(memory.limit),
    }


def _placement(pool: Pool, options: CodeFlareOptions) -> dict[str, Any]:
    """Fields of the pod's spec."""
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
