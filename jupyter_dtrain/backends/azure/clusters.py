"""Manages compute clusters, which grow for a job and shrink when they are idle."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from ...errors import DTrainError, Refused
from ..base import Cluster, ClusterState, ProgressFn
from ..batch.client import ApiError, Resource
from . import errors, machines
from .api import Api
from .options import checked_cluster
from .request import OUR_CLUSTER, TIERS

_STATES = {
    "Succeeded": ClusterState.READY,
    "Deleting": ClusterState.STOPPING,
    "Failed": ClusterState.FAILED,
    "Canceled": ClusterState.FAILED,
}


class ComputeClusters:
    def __init__(self, api: Api, poll: float) -> None:
        self._api, self._poll = api, poll

    def up(self, wanted: dict[str, Any], wait: bool, progress: ProgressFn) -> Cluster:
        """Creates the cluster. If one of that name, size and priority exists, it gets the new limits."""
        name = wanted["name"]
        if before := self._api.find("computes", name):
            _require_alike(before, wanted)
        progress("changing its limits" if before else "creating it")
        try:
            creating = self._send(wanted)
            while wait and (reason := self._why_not_ready(name, creating)):
                progress(reason)
                time.sleep(self._poll)
        except DTrainError as error:
            raise Refused(str(error) + ("" if before else self._roll_back(name))) from None
        return self.one(name)

    def all(self) -> list[Cluster]:
        return [_describe(each) for each in self._api.all("computes") if _is_cluster(each)]

    def one(self, name: str) -> Cluster:
        compute = self._require(name)
        if compute["properties"].get("provisioningState") != "Succeeded":
            return _describe(compute)
        with self._api.sdk() as client:
            return _describe(compute, tuple(map(_node_line, client.compute.list_nodes(name))))

    def down(self, name: str, progress: ProgressFn) -> None:
        if not _is_ours(self._require(name)):
            raise Refused(
                f"Cluster {name} was not made by jupyter-dtrain, so others may use it.\nTo remove it all the "
                f"same: az ml compute delete --name {name} --workspace-name {self._api.scope.workspace} "
                f"{self._api.scope.group_flags}"
            )
        with self._api.sdk() as client:
            deleting = client.compute.begin_delete(name)
            while self._api.find("computes", name):
                progress("releasing its nodes")
                deleting.wait(0)  # raises if Azure has given up
                time.sleep(self._poll)

    def check(self, name: str, nodes: int, size: str | None, spot: bool) -> None:
        """Raises `Refused` if the job does not fit. Azure would queue it for ever, or use other machines."""
        compute = self._require(name)
        cluster, facts = _describe(compute), _facts(compute)
        if compute["properties"].get("provisioningState") in ("Deleting", "Failed", "Canceled"):
            raise Refused(f"Cluster {name} is {cluster.state}. {cluster.activity}\nChoose another --cluster.")
        if (
            nodes > facts["scaleSettings"]["maxNodeCount"]
            or (size and size.lower() != facts["vmSize"].lower())
            or (spot and not _is_spot(compute))
        ):
            asked = f"{nodes} × {size or 'its size'}{', low priority' * spot}"
            raise Refused(
                f"Cluster {name} has {cluster.shape}, but the job asks for {asked}.\n"
                "Change --nodes, --machine or --spot, or leave out --cluster to run serverless."
            )

    def _send(self, wanted: dict[str, Any]) -> Any:
        from azure.ai.ml.entities import AmlCompute

        with self._api.sdk() as client:
            return client.compute.begin_create_or_update(AmlCompute(**wanted))

    def _why_not_ready(self, name: str, creating: Any) -> str:
        """Returns why the cluster is not ready yet, or "" if it is. Raises if it never will be."""
        try:
            if not (compute := self._api.find("computes", name)):
                with self._api.sdk():
                    creating.wait(60)  # raises the reason why the cluster was not created
        except ApiError as error:
            if error.permanent:
                raise
            return f"lost contact: {str(error).splitlines()[0]}"
        cluster = _describe(compute or self._require(name))
        if cluster.state not in (ClusterState.STARTING, ClusterState.READY):
            raise Refused(errors.failure(cluster.activity or f"it is {cluster.state}", [], self._api.scope))
        return cluster.activity if cluster.state == ClusterState.STARTING else ""

    def _roll_back(self, name: str) -> str:
        """Removes a cluster that failed to come up, and returns a line that says so."""
        with contextlib.suppress(DTrainError), self._api.sdk() as client:
            if not self._api.find("computes", name):
                return ""
            client.compute.begin_delete(name)
            return "\nThe cluster was removed again."
        return f"\nIf `cluster list` shows it, run `cluster down {name}`."

    def _require(self, name: str) -> Resource:
        compute = self._api.find("computes", checked_cluster(name))
        if not (compute and _is_cluster(compute)):
            raise Refused(
                f"There is no cluster {name} in {self._api.scope.workspace}.\n"
                f"`cluster list` shows those that there are, and `cluster up {name}` makes one."
            )
        return compute


def _require_alike(compute: Resource, wanted: dict[str, Any]) -> None:
    name = compute["name"]
    if not (_is_cluster(compute) and _is_ours(compute)):
        raise Refused(
            f"There is a cluster {name} already, which was not made by jupyter-dtrain.\n"
            f"Use it as it is with `submit --cluster {name}`, or choose another name."
        )
    if (cluster := _describe(compute)).state == ClusterState.STOPPING:
        raise Refused(f"An earlier cluster {name} is still stopping.\nTry again once it has gone.")
    size, tier = _facts(compute)["vmSize"], TIERS[_is_spot(compute)]
    if size.lower() != wanted["size"].lower() or tier != wanted["tier"]:
        raise Refused(
            f"There is a cluster {name} already ({cluster.shape}), whose size and priority can't change.\n"
            f"Jobs may be running on it. Choose another name, or first run `cluster down {name}`."
        )


def _describe(compute: Resource, nodes: tuple[str, ...] = ()) -> Cluster:
    facts = _facts(compute)
    state = _STATES.get(compute["properties"].get("provisioningState"), ClusterState.STARTING)
    least, most = (facts.get("scaleSettings", {}).get(key, 0) for key in ("minNodeCount", "maxNodeCount"))
    faults = compute["properties"].get("provisioningErrors") or facts.get("errors") or ()
    activity = "; ".join(
        "{code}: {message}".format_map({"code": "", "message": ""} | each.get("error", each))
        for each in faults
    )
    if state == ClusterState.READY and (up := facts.get("currentNodeCount") or 0) < least:
        state = ClusterState.FAILED if faults else ClusterState.STARTING
        activity = activity or f"{up} of {least} nodes are up"
    size = known.name if (known := machines.known(facts["vmSize"])) else facts["vmSize"]
    count = least if least == most else f"{least} to {most}"
    shape = f"{count} × {size}{', low priority' * _is_spot(compute)}"
    activity = activity or ("provisioning" if state == ClusterState.STARTING else "")
    return Cluster(compute["name"], state, shape, activity, nodes=nodes, ours=_is_ours(compute))


def _node_line(node: Any) -> str:
    """Describes a node. Depending on its version, the SDK has the REST API's names or Python's."""
    facts = {name.replace("_", "").lower(): value for name, value in vars(node).items() if value}
    return "  ".join(
        str(facts[key]) for key in ("nodeid", "nodestate", "privateipaddress", "runid") if key in facts
    )


def _facts(compute: Resource) -> Resource:
    return dict(compute["properties"].get("properties") or {})


def _is_cluster(compute: Resource) -> bool:
    return str(compute["properties"].get("computeType")).lower() == "amlcompute"


def _is_spot(compute: Resource) -> bool:
    return str(_facts(compute).get("vmPriority")).lower() == "lowpriority"


def _is_ours(compute: Resource) -> bool:
    return OUR_CLUSTER.items() <= (compute.get("tags") or {}).items()
