"""Kubernetes with KubeRay: a real API server and real Ray nodes, with stand-ins for what lies between."""

import contextlib
import os
import re
from pathlib import Path

import yaml

from tests.support.jobs import until

from .control_plane import ControlPlane, Namespace
from .operators import Habits, Operator
from .proxies import Gateways

MANUAL = Path(__file__).parents[3] / "docs/how-to/backends/codeflare.md"


def rules_of_the_manual():
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])["rules"]


class Tenancy(Namespace):
    """A new namespace. The user alice has the manual's role in it, and bob what `grant` gives him."""

    def __init__(self, kubernetes, **habits):
        super().__init__(kubernetes.plane, f"team-{os.urandom(3).hex()}")
        self._kubernetes = kubernetes
        Namespace(kubernetes.plane, "").create("namespaces", self.name)
        self.habits = kubernetes.operator.habits[self.name] = Habits(**habits)
        self.grant("alice")
        self.flags = {
            "backend": "codeflare",
            "kubeconfig": str(self.kubeconfig("alice")),
            "ca": kubernetes.plane.certificate,
            "poll": 0.25,
        }

    def grant(self, user, without=()):
        """Gives a user the manual's role, without some pairs of a verb and a resource."""
        rules = [
            {"apiGroups": rule["apiGroups"], "resources": [resource], "verbs": [verb]}
            for rule in rules_of_the_manual()
            for resource in rule["resources"]
            for verb in rule["verbs"]
            if (verb, resource) not in without
        ]
        self.create("roles", user, rules=rules)
        subjects = [{"kind": "User", "name": user}]
        self.create("rolebindings", user, subjects=subjects, roleRef={"kind": "Role", "name": user})
        # The authoriser hears of both a little later.
        until(lambda: self._plane.request("GET", self._path("rayclusters"), user=user).status == 200)

    def kubeconfig(self, user):
        plane, path = self._kubernetes.plane, self._kubernetes.folder / f"{self.name}-{user}"
        server = {"server": self._kubernetes.gateways.api.url, "certificate-authority": plane.certificate}
        context = {"cluster": "test", "user": user, "namespace": self.name}
        content = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": plane.tokens[user]}}],
            "contexts": [{"name": "work", "context": context}],
            "current-context": "work",
        }
        path.write_text(yaml.safe_dump(content))
        return path

    def clusters(self):
        """Returns all objects that hold machines, or will."""
        return [*self.names("rayjobs"), *self.names("rayclusters")]

    def clear(self):
        for plural in ("rayjobs", "rayclusters"):
            for name in self.names(plural):
                self.delete(plural, name)


class Kubernetes(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.plane = folder, ControlPlane(folder)
        self.dashboards = {}  # what answers for each, by namespace and cluster

    def start(self):
        self.callback(self.plane.stop)
        self.plane.start()
        self.gateways = Gateways(self.plane, self.dashboards)
        self.callback(self.gateways.close)
        self.operator = Operator(self.plane, self.gateways, self.dashboards)
        self.callback(self.operator.stop)
        return self
