"""The objects that are sent to Kubernetes. Only this imports the SDK, which takes seconds."""

from __future__ import annotations

import hashlib
import json
import math
import shlex
from pathlib import Path
from typing import Any

from ...errors import Refused
from ..base import Request
from .api import Api, Object, dig
from .cluster_config import DEFAULT_PYTHON, resource_of

OURS = "jupyter-dtrain/made"  # a label, whose value is "cluster" or "job"
SHAPE = "jupyter-dtrain/shape"
QUEUE = "kueue.x-k8s.io/queue-name"

_LONGEST_DEADLINE = 2**31 - 1


def shape_of(blueprint: Request) -> str:
    return hashlib.sha256(json.dumps(blueprint, sort_keys=True).encode()).hexdigest()[:32]


def groups_of(cluster: Object) -> list[Object]:
    return [dig(cluster, "spec.headGroupSpec") or {}, *(dig(cluster, "spec.workerGroupSpecs") or ())]


def container_of(group: Object) -> Object:
    """The one that runs Ray."""
    return next(iter(dig(group, "template.spec.containers") or ()), {})


def ray_cluster(api: Api, name: str, blueprint: Request) -> Object:
    """Built by the SDK, but not applied by it: it would reshape a cluster of that name, and hide errors."""
    cluster = _build(api, name, blueprint["configuration"])
    del cluster["spec"]["workerGroupSpecs"][0]  # the SDK's own first group, which has no replicas
    secrets = [{"name": key, "valueFrom": {"secretKeyRef": at}} for key, at in blueprint["secrets"].items()]
    for group, extras in zip(groups_of(cluster), blueprint["groups"], strict=True):
        group["template"]["spec"].update(extras["pod"])
        # Quoted twice, since KubeRay puts it on a shell's command line.
        group["rayStartParams"]["resources"] = json.dumps(json.dumps({resource_of(extras["role"]): 1}))
        container = container_of(group)
        container["env"] = [*container.get("env", ()), *secrets]
        if disk := extras["disk"]:
            container["resources"]["requests"]["ephemeral-storage"] = disk
    if blueprint["token_auth"]:
        cluster["spec"]["authOptions"] = {"mode": "token"}
    metadata = cluster["metadata"]
    metadata["labels"] |= {OURS: "cluster"} | ({QUEUE: blueprint["queue"]} if blueprint["queue"] else {})
    metadata["annotations"] = {**metadata.get("annotations", {}), SHAPE: shape_of(blueprint)}
    return cluster


def ray_job(cluster: Object, lifetime: Request, annotations: dict[str, str]) -> Object:
    """The operator removes a RayJob's cluster when its entrypoint ends, with no help from this machine."""
    watchman = Path(__file__).with_name("rayjob_entrypoint.py").read_text()
    name, labels = cluster["metadata"]["name"], cluster["metadata"]["labels"]
    arguments = [name, lifetime["arrival"], lifetime["grace"], int(lifetime["staged"])]
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {
            "name": name,
            "labels": {OURS: "job"} | ({QUEUE: labels[QUEUE]} if QUEUE in labels else {}),
            "annotations": annotations,
        },
        "spec": {
            "rayClusterSpec": cluster["spec"],
            "entrypoint": shlex.join(["python", "-c", watchman, *map(str, arguments)]),
            "submissionMode": "HTTPMode",  # which needs no further pod
            "shutdownAfterJobFinishes": True,
            "preRunningDeadlineSeconds": _deadline(lifetime["start"]),
            "activeDeadlineSeconds": _deadline(lifetime["deadline"]),
        },
    }


def _deadline(seconds: float) -> int:
    return min(math.ceil(seconds), _LONGEST_DEADLINE)


def _build(api: Api, name: str, settings: dict[str, Any]) -> Object:
    try:
        from codeflare_sdk import Cluster, ClusterConfiguration
        from codeflare_sdk.common.utils.utils import get_ray_image_for_python_version
        from codeflare_sdk.ray.cluster.config import WorkerGroup
        from kubernetes.client import ApiClient

        settings = json.loads(json.dumps(settings))  # the SDK changes what it is given
        default = get_ray_image_for_python_version(".".join(map(str, DEFAULT_PYTHON)))
        groups = [
            WorkerGroup(**{**group, "image": group["image"] or default})
            for group in settings["additional_worker_groups"]
        ]
        settings |= {"image": settings["image"] or default, "additional_worker_groups": groups}
        configuration = ClusterConfiguration(name=name, namespace=api.namespace, num_workers=0, **settings)
        return dict(Cluster(configuration, api_client=ApiClient(api.login.configuration)).resource_yaml)
    except (ImportError, TypeError, ValueError) as error:
        raise Refused(
            f"codeflare-sdk could not describe the cluster: {error}\n"
            "Check its version: pip install --upgrade 'jupyter-dtrain[codeflare]'"
        ) from None
