"""What a cluster is like, and why it is not ready. KubeRay's own state says neither."""

from __future__ import annotations

from dataclasses import dataclass

from ...wording import counted
from ..base import ClusterState
from .api import Api, Object, condition, dig
from .manifests import QUEUE, container_of, groups_of

_PULLING = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_USUAL = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class NotReadyReason:
    text: str
    queued: bool = False  # so the time to start is not running yet
    hopeless: bool = False


def state_of(cluster: Object) -> ClusterState:
    status = cluster.get("status") or {}
    if dig(cluster, "metadata.deletionTimestamp"):
        return ClusterState.STOPPING
    if dig(cluster, "spec.suspend") or status.get("state") == "suspended":
        return ClusterState.SUSPENDED
    if condition(status, "HeadPodReady").get("status") == "False":  # the other two never go back
        return ClusterState.STARTING
    if status.get("state") == "ready" or condition(status, "RayClusterProvisioned").get("status") == "True":
        return ClusterState.READY
    return ClusterState.FAILED if status.get("state") == "failed" else ClusterState.STARTING


def outline(cluster: Object) -> str:
    head, *others = groups_of(cluster)
    parts = [f"head{_gpus(head)}"]
    for group in others:
        if count := group.get("replicas"):
            parts.append(counted(count, "worker") + _gpus(group))
    return " + ".join(parts)


def node_lines(api: Api, cluster: Object) -> tuple[str, ...]:
    lines = []
    for pod in _pods(api, cluster):
        resources = container_of({"template": pod}).get("resources") or {}
        asked, most = resources.get("requests") or {}, resources.get("limits") or {}
        amounts = (
            f"{key} {':'.join(dict.fromkeys(str(side[key]) for side in (asked, most) if key in side))}"
            for key in sorted({*asked, *most})
        )
        trouble = _trouble_of(pod)
        phase = trouble.text if trouble else str(dig(pod, "status.phase") or "pending").lower()
        place = f" on {node}" if (node := dig(pod, "spec.nodeName")) else ""
        lines.append(f"{dig(pod, 'metadata.name')} ({', '.join(amounts)}){place}: {phase}")
    return tuple(lines)


def admission(api: Api, owner: Object) -> NotReadyReason | None:
    """Why Kueue holds a RayCluster or a RayJob back, if it does."""
    if not dig(owner, "spec.suspend"):
        return None
    if not (queue := (dig(owner, "metadata.labels") or {}).get(QUEUE)):
        return NotReadyReason("suspended, and in no queue", queued=True)
    said = ""
    for workload in api.visible("workloads", f"kueue.x-k8s.io/job-uid={dig(owner, 'metadata.uid')}"):
        quota = condition(workload.get("status"), "QuotaReserved")
        said = quota.get("message", "") if quota.get("status") == "False" else ""
    unknown = said.startswith("LocalQueue") and "doesn't exist" in said
    return NotReadyReason(f"not admitted by the queue {queue}" + f": {said}" * bool(said), True, unknown)


def hindrance(api: Api, cluster: Object) -> NotReadyReason:
    if held := admission(api, cluster):
        return held
    pods = _pods(api, cluster)
    if troubles := list(filter(None, map(_trouble_of, pods))):
        return max(troubles, key=lambda each: each.hopeless)
    failure = condition(cluster.get("status"), "ReplicaFailure")
    if failure.get("status") == "True":  # such as a namespace's quota
        return NotReadyReason(f"its pods can't be made: {failure.get('message')}")
    if state_of(cluster) == ClusterState.FAILED:
        return NotReadyReason(dig(cluster, "status.reason") or "KubeRay calls it failed", hopeless=True)
    return _latest_news(api, cluster, pods) or NotReadyReason(
        "starting Ray" if pods else "waiting for its pods"
    )


def _pods(api: Api, cluster: Object) -> list[Object]:
    return api.visible("pods", f"ray.io/cluster={dig(cluster, 'metadata.name')}")


def _gpus(group: Object) -> str:
    limits = dig(container_of(group), "resources.limits") or {}
    count = sum(int(amount) for key, amount in limits.items() if key.endswith("/gpu"))
    return f" × {counted(count, 'GPU')}" if count else ""


def _trouble_of(pod: Object) -> NotReadyReason | None:
    status = pod.get("status") or {}
    scheduled = condition(status, "PodScheduled")
    if scheduled.get("reason") == "SchedulingGated":
        return NotReadyReason("not admitted: its pods are held at a scheduling gate", queued=True)
    if scheduled.get("status") == "False":
        return NotReadyReason(f"unschedulable: {scheduled.get('message')}")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        reason, said = dig(container, "state.waiting.reason"), dig(container, "state.waiting.message")
        if reason in _PULLING:
            text = f"the image {container.get('image')} can't be pulled: {said or reason}"
            return NotReadyReason(text, hopeless=reason in _HOPELESS)
        if dig(container, "lastState.terminated.reason") == "OOMKilled" and not container.get("ready"):
            return NotReadyReason(f"{container.get('name')} ran out of memory; raise --memory")
        if reason and reason not in _USUAL:
            return NotReadyReason(f"{container.get('name')} can't start: {said or reason}")
    return None


def _latest_news(api: Api, cluster: Object, pods: list[Object]) -> NotReadyReason | None:
    """Only events tell of a slow pull, a volume that won't mount, or a spec that KubeRay won't take."""
    waiting = [pod for pod in pods if dig(pod, "status.phase") != "Running"]
    subjects = {dig(each, "metadata.uid") for each in (cluster, *waiting)}
    events = [each for each in api.visible("events") if dig(each, "involvedObject.uid") in subjects]
    latest = max(events, key=lambda each: each.get("lastTimestamp") or "", default={})
    if latest.get("type") != "Warning" and latest.get("reason") != "Pulling":
        return None
    return NotReadyReason(
        latest.get("message", ""), hopeless=latest["reason"].startswith("InvalidRayCluster")
    )
