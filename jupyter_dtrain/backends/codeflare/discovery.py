"""The jobs in a namespace, from any machine: those on its clusters, and those that have none at present."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...errors import DTrainError, Refused
from ..base import ClusterState
from ..ray.jobs import RayJobs
from . import diagnosis, job_cluster, preflight
from .api import Api, Object, dig
from .dashboard_access import reach
from .manifests import OURS
from .options import CodeFlareOptions

Found = list[dict[str, Any]]


def discover(api: Api, options: CodeFlareOptions, job_id: str | None) -> Found:
    failures: list[DTrainError] = []

    def ask(cluster: Object) -> Found:
        name = cluster["metadata"]["name"]
        found = RayJobs(reach(api, options, cluster)).discover(job_id, "codeflare", {"cluster": name})
        is_a_jobs = (dig(cluster, "metadata.labels") or {}).get(OURS) == "job"
        for each in () if is_a_jobs else found:  # such as one that came by the backend `ray`
            each["record"]["request"] = {**each["record"].get("request", {}), "cluster": name}
        return [each for each in found if not (is_a_jobs and _is_watchman(each["record"], cluster))]

    def ask_if_open(cluster: Object) -> Found:
        try:
            return ask(cluster)
        except DTrainError as error:  # not every cluster is this user's to look into
            failures.append(error)
            return []

    if options.cluster:
        return ask(preflight.require_cluster(api, options.cluster))
    if options.dashboard:
        raise Refused("--dashboard is one cluster's. Add --cluster NAME.")
    ready = [each for each in preflight.all_clusters(api) if diagnosis.state_of(each) == ClusterState.READY]
    with ThreadPoolExecutor(8) as pool:
        running = [each for found in pool.map(ask_if_open, ready) for each in found]
    others = [
        job_cluster.listing_of(job) for job in api.visible("rayjobs", OURS) if job_cluster.papers_of(job)
    ]
    by_id = {each["record"]["id"]: each for each in others if job_id in (None, each["record"]["id"])}
    if failures and len(failures) == len(ready) and not by_id:  # which must not look like "no jobs"
        raise failures[0]
    return list((by_id | {each["record"]["id"]: each for each in running}).values())


def _is_watchman(record: dict[str, Any], cluster: Object) -> bool:
    """KubeRay names it after the RayJob."""
    owners = dig(cluster, "metadata.ownerReferences") or ()
    return any(record["request"].get("submission_id", "").startswith(f"{each['name']}-") for each in owners)
