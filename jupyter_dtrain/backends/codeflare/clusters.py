"""Creates, lists and removes long-lived clusters, for the verb `cluster`."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Mapping

from ...errors import DTrainError, Refused
from ..base import Cluster, ClusterState, ProgressFn, Request
from . import addresses, diagnosis, manifests, preflight
from .api import Api, Denied, Object, Unreachable, dig
from .dashboard import NoAddress, await_dashboard, named_address
from .diagnosis import await_ready
from .manifests import CONFIG_DIGEST, MADE_BY
from .options import CodeFlareOptions
from .request import secret_of

_SECONDS_TO_DELETE = 300


def create_once(api: Api, plural: str, manifest: Object) -> Object:
    """Creates the object, or returns the one of that name that exists, so that a repeat is harmless."""
    try:
        return api.create(plural, manifest)
    except (Unreachable, Denied) as error:
        if isinstance(error, Denied) and error.code != 409:
            raise
    return api.get(plural, manifest["metadata"]["name"]) or api.create(plural, manifest)


def check_token_auth(config: Request, spec: Object) -> None:
    if config["token_auth"] and not spec.get("authOptions"):  # dropped as an unknown field
        raise Refused("This KubeRay is too old for --token-auth.\nLeave that out, or have KubeRay upgraded.")


class Clusters:
    def __init__(self, api: Api, options: CodeFlareOptions) -> None:
        self._api, self._options = api, options

    def up(self, request: Request, secrets: Mapping[str, str], wait: bool, progress: ProgressFn) -> Cluster:
        api, name, config = self._api, request["name"], request["cluster"]
        if existing := api.get("rayclusters", name):
            self._require_same(existing, config, secrets)
            return self._await(name, progress) if wait else self._describe(existing)
        preflight.check_new(api, "rayclusters", config, given=secrets)
        progress("describing it to Kubernetes")
        manifest = manifests.ray_cluster(api, name, config)
        try:
            cluster = create_once(api, "rayclusters", manifest)
        except Unreachable as error:
            advice = f"It may have been made all the same, so run `cluster down {name}` when you can."
            raise Refused(f"{error}\n{advice}") from None
        self._require_same(cluster, config, {})
        try:
            check_token_auth(config, cluster["spec"])
            if secrets:
                self._store_secrets(cluster, secrets)
            return self._await(name, progress) if wait else self._describe(cluster)
        except DTrainError as error:
            raise Refused(f"{error}\n{self._roll_back(cluster)}") from None

    def find(self, name: str | None) -> list[Cluster]:
        if name:
            return [self._describe(preflight.require_cluster(self._api, name))]
        return [self._describe(each, in_full=False) for each in preflight.all_clusters(self._api)]

    def down(self, name: str, progress: ProgressFn) -> None:
        api, cluster = self._api, preflight.require_cluster(self._api, name)
        if not _is_ours(cluster):
            raise Refused(
                f"The cluster {name} was not made by jupyter-dtrain, so it is left as it is.\n"
                f"If it is yours to remove: kubectl -n {api.namespace} delete raycluster {name}"
            )
        owners = [each for each in dig(cluster, "metadata.ownerReferences") or () if each["kind"] == "RayJob"]
        api.delete(*(("rayjobs", {"metadata": owners[0]}) if owners else ("rayclusters", cluster)))
        limit = time.monotonic() + _SECONDS_TO_DELETE
        while dig(left := api.get("rayclusters", name), "metadata.uid") == cluster["metadata"]["uid"]:
            held_by = ", ".join(dig(left, "metadata.finalizers") or ()) or "its operator"
            if time.monotonic() > limit:
                raise DTrainError(
                    f"The cluster {name} is marked for removal, but is still held by {held_by}."
                )
            progress(f"stopping, and waiting for {held_by}")
            time.sleep(self._options.poll)

    def _require_same(self, cluster: Object, config: Request, secrets: Mapping[str, str]) -> None:
        name = cluster["metadata"]["name"]
        if not _is_ours(cluster):
            raise Refused(
                f"There is a cluster {name} already, which was not made by jupyter-dtrain.\n"
                f"Use it as it is with `submit --cluster {name}`, or choose another name."
            )
        if diagnosis.state_of(cluster) == ClusterState.STOPPING:
            raise Refused(f"An earlier cluster {name} is still stopping.\nTry again once it has gone.")
        same = (dig(cluster, "metadata.annotations") or {}).get(CONFIG_DIGEST) == manifests.digest_of(config)
        if not same or any(self._api.secret(**config["secrets"][key]) != secrets[key] for key in secrets):
            raise Refused(
                f"There is a cluster {name} already ({diagnosis.shape_of(cluster)}), with other settings.\n"
                f"Jobs may be running on it. Choose another name, or first run `cluster down {name}`."
            )

    def _store_secrets(self, cluster: Object, secrets: Mapping[str, str]) -> None:
        """Puts the secrets in a Secret that is deleted with the cluster. The pods wait for it to exist."""
        name, uid = cluster["metadata"]["name"], cluster["metadata"]["uid"]
        owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": name, "uid": uid}
        metadata = {"name": secret_of(name), "labels": {MADE_BY: "cluster"}, "ownerReferences": [owner]}
        self._api.create("secrets", {"metadata": metadata, "stringData": dict(secrets)})

    def _await(self, name: str, progress: ProgressFn) -> Cluster:
        api, options = self._api, self._options
        cluster = await_ready(api, options, lambda: preflight.require_cluster(api, name), progress)
        try:
            await_dashboard(api, options, cluster, progress)
        except NoAddress as error:  # keep the cluster, so that the user can forward its port
            return dataclasses.replace(self._describe(cluster), activity=str(error))
        return self._describe(cluster)

    def _roll_back(self, cluster: Object) -> str:
        """Deletes a cluster that did not start, and returns a sentence on how that went."""
        with contextlib.suppress(DTrainError):
            self._api.delete("rayclusters", cluster)
            return "The cluster was removed again."
        return f"It could not be removed, so run `cluster down {cluster['metadata']['name']}` when you can."

    def _describe(self, cluster: Object, in_full: bool = True) -> Cluster:
        api, state = self._api, diagnosis.state_of(cluster)
        named = named_address(self._options, cluster) if in_full else None
        is_waiting = state not in (ClusterState.READY, ClusterState.STOPPING)
        return Cluster(
            name=cluster["metadata"]["name"],
            state=state,
            shape=diagnosis.shape_of(cluster),
            activity=diagnosis.why_not_ready(api, cluster).text if is_waiting else "",
            link=named or next(iter(addresses.published(api, cluster)), ""),
            nodes=diagnosis.node_lines(api, cluster) if in_full else (),
            ours=_is_ours(cluster),
        )


def _is_ours(cluster: Object) -> bool:
    return MADE_BY in (dig(cluster, "metadata.labels") or {})
