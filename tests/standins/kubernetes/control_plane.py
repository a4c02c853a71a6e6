"""A real kube-apiserver and etcd on loopback, with RBAC and a file of tokens."""

import contextlib
import json
import os
import ssl
import subprocess

import urllib3
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from jupyter_dtrain.runtime.system.network import ReservedPort
from tests.support.jobs import require, until

INSTALL = "micromamba create -p DIR -c conda-forge kubernetes-server etcd"
USERS = ("admin", "alice", "bob")
# Without their schemas, which are megabytes. So they check nothing.
CUSTOM = {
    "rayclusters": ("ray.io/v1", "RayCluster"),
    "rayjobs": ("ray.io/v1", "RayJob"),
    "localqueues": ("kueue.x-k8s.io/v1beta1", "LocalQueue"),
    "workloads": ("kueue.x-k8s.io/v1beta1", "Workload"),
    "routes": ("route.openshift.io/v1", "Route"),
    "httproutes": ("gateway.networking.k8s.io/v1", "HTTPRoute"),
    "gateways": ("gateway.networking.k8s.io/v1", "Gateway"),
}
KINDS = {
    **CUSTOM,
    **{f"{kind.lower()}s": ("v1", kind) for kind in ("Namespace", "Pod", "Event", "Service", "Secret")},
    "ingresses": ("networking.k8s.io/v1", "Ingress"),
    "roles": ("rbac.authorization.k8s.io/v1", "Role"),
    "rolebindings": ("rbac.authorization.k8s.io/v1", "RoleBinding"),
    "customresourcedefinitions": ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
}


class Rejected(Exception):
    pass


class Namespace:
    """Calls the API as the administrator, in one namespace or, with "", outside them all."""

    def __init__(self, plane, name):
        self._plane, self.name = plane, name

    def all(self, plural):
        return self._plane.call("GET", self._path(plural))["items"]

    def names(self, plural):
        return [each["metadata"]["name"] for each in self.all(plural)]

    def get(self, plural, name):
        return next((each for each in self.all(plural) if each["metadata"]["name"] == name), None)

    def create(self, plural, name, *, owner=None, labels=None, annotations=None, status=None, **fields):
        version, kind = KINDS[plural]
        metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
        if owner:
            reference = {key: owner["metadata"][key] for key in ("name", "uid")}
            metadata["ownerReferences"] = [
                {"apiVersion": owner["apiVersion"], "kind": owner["kind"], **reference}
            ]
        body = {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
        made = self._plane.call("POST", self._path(plural), body)
        return self.patch(plural, f"{name}/status", status=status) if status else made

    def patch(self, plural, name, **fields):
        return self._plane.call("PATCH", f"{self._path(plural)}/{name}", fields)

    def delete(self, plural, name):
        with contextlib.suppress(Rejected):
            self._plane.call("DELETE", f"{self._path(plural)}/{name}?gracePeriodSeconds=0")

    def _path(self, plural):
        version = KINDS[plural][0]
        scope = f"/namespaces/{self.name}" if self.name else ""
        return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}"


class ControlPlane:
    def __init__(self, folder):
        self._folder, self._processes = folder, []
        self.tokens = {user: os.urandom(12).hex() for user in USERS}
        self._ports = [ReservedPort() for _ in range(3)]  # its own, and etcd's two
        self.port = self._ports[0].number
        self.server = f"https://127.0.0.1:{self.port}"
        # It makes a certificate for 127.0.0.1 and localhost, which the stand-ins use too.
        self.certificate, self.key = str(folder / "apiserver.crt"), str(folder / "apiserver.key")

    def start(self):
        clients, peers = (f"http://127.0.0.1:{port.number}" for port in self._ports[1:])
        self._run(
            "etcd",
            data_dir=self._folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
        )
        tokens, key = self._folder / "tokens.csv", self._folder / "accounts.pem"
        tokens.write_text(
            "".join(
                f"{token},{user},{user},{'system:masters' if user == 'admin' else 'users'}\n"
                for user, token in self.tokens.items()
            )
        )
        key.write_bytes(_new_key())
        self._run(
            "kube-apiserver",
            etcd_servers=clients,
            cert_dir=self._folder,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_account_issuer="https://localhost",
            service_cluster_ip_range="10.96.0.0/16",
            disable_admission_plugins="ServiceAccount",
        )
        self.pool = urllib3.PoolManager(ca_certs=self.certificate, maxsize=8, retries=False, timeout=60)
        until(lambda: self._answers("/readyz"), timeout=240)
        for plural, (version, kind) in CUSTOM.items():
            self._define(plural, *version.split("/"), kind)
        for plural, (version, _) in CUSTOM.items():
            until(lambda path=f"/apis/{version}/{plural}": self._answers(path))

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for port in self._ports:
            port.release()

    def request(self, method, path, body=None, user="admin"):
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.tokens[user]}", "Content-Type": form}
        return self.pool.request(method, self.server + path, body=body and json.dumps(body), headers=headers)

    def call(self, method, path, body=None):
        if (reply := self.request(method, path, body)).status >= 300:
            raise Rejected(reply.data.decode())
        return reply.json()

    def _answers(self, path):
        assert all(each.poll() is None for each in self._processes), f"see the logs in {self._folder}"
        with contextlib.suppress(urllib3.exceptions.HTTPError, ssl.SSLError):
            return self.request("GET", path).status == 200

    def _define(self, plural, group, version, kind):
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"served": True, "storage": True, "subresources": {"status": {}}}
        Namespace(self, "").create(
            "customresourcedefinitions",
            f"{plural}.{group}",
            annotations={"api-approved.kubernetes.io": "unapproved, a stand-in"},
            spec={
                "group": group,
                "scope": "Namespaced",
                "names": {"plural": plural, "kind": kind},
                "versions": [{"name": version, "schema": {"openAPIV3Schema": anything}, **served}],
            },
        )

    def _run(self, program, **flags):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with open(self._folder / f"{program}.log", "wb") as log:
            self._processes.append(
                subprocess.Popen([require(program, INSTALL), *words], stdout=log, stderr=log)
            )


def _new_key():
    return rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
