"""Works out whether a Ray cluster has room for a job, or may grow to have it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ....wording import counted

Resources = dict[str, float]

_TYPE = "accelerator_type:"
_RAYS_NAMES = {"A10": ("A10", "A10G"), "A100": ("A100", "A100-40G")}
_SIZED = re.compile(r"(.+)-(\d+)GB")
_USABLE = 0.9  # a driver reports at least this share of a GPU's nominal memory


def bundle_for(needs: Mapping[str, Any], machines: Iterable[Resources]) -> Resources:
    """Returns a node's placement group bundle, with the name that this cluster uses for the GPU model."""
    bundle = {"CPU": 1, **needs}
    if wanted := bundle.pop("accelerator_type", None):
        present = {key[len(_TYPE) :] for machine in machines for key in machine if key.startswith(_TYPE)}
        names = _RAYS_NAMES.get(wanted, (wanted,))
        usual = names[0]
        if sized := _SIZED.fullmatch(wanted):  # only an administrator's label has the size, never Ray's own
            names, usual = (wanted, wanted[:-1]), sized[1]
        bundle[_TYPE + next((name for name in names if name in present), usual)] = 0.001
    return bundle


def least_gpu_memory(needs: Mapping[str, Any]) -> float:
    """Returns the MiB that each GPU must have, which is 0 unless the model's name has a size."""
    sized = _SIZED.fullmatch(needs.get("accelerator_type", ""))
    return int(sized[2]) * 1024 * _USABLE if sized else 0


def without_model(machine: Resources) -> Resources:
    return {key: amount for key, amount in machine.items() if not key.startswith(_TYPE)}


def fits(bundles: Sequence[Resources], machines: Iterable[Resources]) -> bool:
    """Tells whether an idle cluster has room. The largest bundle goes first, to the smallest machine."""
    free = [dict(machine) for machine in machines]
    for bundle in sorted(bundles, key=_size, reverse=True):
        roomy = [each for each in free if all(each.get(key, 0) >= amount for key, amount in bundle.items())]
        if not roomy:
            return False
        machine = min(roomy, key=_size)
        for key, amount in bundle.items():
            machine[key] -= amount
    return True


def describe(nodes: Iterable[Resources], keys: Iterable[str] = ("CPU", "GPU", "memory")) -> str:
    """Returns a phrase such as "2 × (4 CPUs, 1 A100 GPU)"."""
    shown = {"CPU", "GPU", *keys}
    kinds = Counter(
        _describe({key: each[key] for key in each if key in shown or _TYPE in key}) for each in nodes
    )
    return " + ".join(f"{count} × ({kind})" for kind, count in kinds.items()) or "no node for ranks"


def may_grow(client: Any, group_id: str) -> bool | None:
    """Tells whether the autoscaler may add nodes for the placement group, or returns None if unknown."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    state = GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=30)).autoscaling_state
    if state.autoscaler_state_version:
        return not any(group_id in each.details for each in state.infeasible_gang_resource_requests)
    status = json.loads(client.internal_kv_get(b"__autoscaling_status", None) or "{}")  # autoscaler v1
    if not (report := status.get("autoscaler_report")):
        return False
    if all(kind.startswith("node_") for kind in report["active_nodes"]):  # the cluster has a fixed size
        return False
    return True if report["pending_nodes"] or report["pending_launches"] else None


def _size(resources: Resources) -> list[float]:
    return [resources.get(key, 0) for key in ("GPU", "CPU", "memory")]


def _describe(resources: Resources) -> str:
    cpus, gpus, memory = (resources.get(key, 0) for key in ("CPU", "GPU", "memory"))
    kind = "".join(f"{key.removeprefix(_TYPE)} " for key in resources if key.startswith(_TYPE))
    parts = [
        counted(cpus, "CPU"),
        counted(gpus, f"{kind}GPU") if gpus else "",
        f"{memory / 2**30:.4g} GiB" if memory else "",
    ]
    return ", ".join(filter(None, parts))
