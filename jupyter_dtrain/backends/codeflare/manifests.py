"""Builds the RayCluster and RayJob manifests. Only this module imports the SDK, which takes seconds."""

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
from .request import DEFAULT_PYTHON, resource_of

MADE_BY = "jupyter-dtrain/made"  # a label, whose value is "cluster" or "job"
CONFIG_DIGEST = "jupyter-dtrain/shape"  # an annotation, by which `cluster up` recognises the same settings
QUEUE = "kueue.x-k8s.io/queue-name"  # a label

_LONGEST_DEADLINE = 2**31 - 1


def digest_of(config: Request) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:32]


def groups_of(cluster: Object) -> list[Object]:
    return [dig(cluster, "spec.headGroupSpec") or {}, *(dig(cluster, "spec.workerGroupSpecs") or ())]


def container_of(group: Object) -> Object:
    """Returns the group's container that runs Ray."""
    return next(iter(dig(group, "template.spec.containers") or ()), {})


def ray_cluster(api: Api, name: str, config: Request) -> Object:
    """Builds a RayCluster. The SDK's own apply would alter a cluster of the same name, and hide errors."""
    cluster = _build(api, name, config["configuration"])
    del cluster["spec"]["workerGroupSpecs"][0]  # the SDK's own first group, which has no replicas
    secrets = [{"name": key, "valueFrom": {"secretKeyRef": at}} for key, at in config["secrets"].items()]
    for group, extras in zip(groups_of(cluster), config["groups"], strict=True):
        group["template"]["spec"].update(extras["pod"])
        # Quoted twice, since KubeRay puts the value on a shell's command line.
        group["rayStartParams"]["resources"] = json.dumps(json.dumps({resource_of(extras["role"]): 1}))
        container = container_of(group)
        container["env"] = [*container.get("env", ()), *secrets]
        if disk := extras["disk"]:
            container["resources"]["requests"]["ephemeral-storage"] = disk
    if config["token_auth"]:
        cluster["spec"]["authOptions"] = {"mode": "token"}
    metadata = cluster["metadata"]
    metadata["labels"] |= {MADE_BY: "cluster"} | ({QUEUE: config["queue"]} if config["queue"] else {})
    metadata["annotations"] = {**metadata.get("annotations", {}), CONFIG_DIGEST: digest_of(config)}
    return cluster


def ray_job(cluster: Object, lifetime: Request, annotations: dict[str, str]) -> Object:
    """Returns a RayJob for the cluster. KubeRay itself removes the cluster when the entrypoint ends."""
    entrypoint = Path(__file__).with_name("rayjob_entrypoint.py").read_text()
    name, labels = cluster["metadata"]["name"], cluster["metadata"]["labels"]
    arguments = [name, lifetime["arrival"], lifetime["grace"], int(lifetime["staged"])]
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {
            "name": name,
            "labels": {MADE_BY: "job"} | ({QUEUE: labels[QUEUE]} if QUEUE in labels else {}),
            "annotations": annotations,
        },
        "spec": {
            "rayClusterSpec": cluster["spec"],
            "entrypoint": shlex.join(["python", "-c", entrypoint, *map(str, arguments)]),
            "submissionMode": "HTTPMode",  # this mode needs no submitter pod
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
