"""Checks a Ray cluster's dashboard, nodes and log folder, for `doctor`."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import metadata

from ...errors import DTrainError
from ...runtime.cluster.ray.capacity import describe
from ..base import Check
from .dashboard import Dashboard


def checks(dashboard: Dashboard) -> Iterator[Check]:
    subject = "dashboard"
    try:
        yield Check(subject, f"Ray {dashboard.supported_version()} at {dashboard.url}")
        subject = "nodes"
        nodes = dashboard.nodes()
        yield Check(subject, describe(node["resources_total"] for node in nodes))
        subject = "output"
        for head in (node for node in nodes if node["is_head_node"]):
            dashboard.files(head["node_id"], "dtrain")
            yield Check(subject, "the head's log folder can be read")
    except DTrainError as error:
        finding, _, advice = str(error).partition("\n")
        yield Check(subject, finding, advice or "Check the cluster, and the proxy in front of it.")


def private_cluster(install: str) -> Check:
    try:
        return Check(
            "private cluster", f"Ray {metadata.version('ray')}. --address checks an existing cluster."
        )
    except metadata.PackageNotFoundError:
        return Check("private cluster", "Ray is not installed", install)
