"""Runs a cluster's pods as real Ray nodes, sized as the RayCluster says."""

import base64
import json
import os
import shlex
import sys

from tests.support.ray import RayCluster


def groups_of(cluster):
    """Returns the cluster's groups, each with the number of its pods."""
    spec = cluster["spec"]
    return [(spec["headGroupSpec"], 1), *((each, each["replicas"]) for each in spec["workerGroupSpecs"])]


def variables_of(container, namespace):
    """Returns a pod's variables as the kubelet makes them. Raises `LookupError` if a Secret is missing."""
    variables = {}
    for each in container.get("env", ()):
        if reference := each.get("valueFrom", {}).get("secretKeyRef"):
            data = (namespace.get("secrets", reference["name"]) or {})["data"]
            variables[each["name"]] = base64.b64decode(data[reference["key"]]).decode()
        else:
            variables[each["name"]] = each["value"].replace("$$", "$")
    return variables


class _Ray(RayCluster):
    def __init__(self, token, image):
        super().__init__(token)
        self._env = image  # and nothing of the test that happens to be running


class NodeCache:
    """Keeps a deleted cluster's nodes for the next of the same shape, since starting Ray is slow."""

    def __init__(self):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self._image = {**os.environ, "PATH": path, "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
        self._shapes, self._idle = {}, []

    def lend(self, cluster, namespace):
        nodes = [
            {
                "cpus": int(group["rayStartParams"]["num-cpus"]),
                "gpus": int(group["rayStartParams"]["num-gpus"]),
                "resources": json.loads(*shlex.split(group["rayStartParams"]["resources"])),
                "env": variables_of(group["template"]["spec"]["containers"][0], namespace),
            }
            for group, count in groups_of(cluster)
            for _ in range(count)
        ]
        shape = (nodes, "authOptions" in cluster["spec"])
        for ray in self._idle:
            if self._shapes[ray] == shape:
                self._idle.remove(ray)
                return ray
        self._scrap(self._idle)
        ray = _Ray(os.urandom(16).hex() if shape[1] else None, self._image)
        self._shapes[ray] = shape
        ray.start_head(**nodes[0])
        for node in nodes[1:]:
            ray.start_worker(**node)
        return ray.wait()

    def take_back(self, ray):
        self._idle.append(ray)

    def close(self):
        self._scrap(self._shapes)

    def _scrap(self, rays):
        for ray in list(rays):
            ray.stop()
            del self._shapes[ray]
        self._idle = []
