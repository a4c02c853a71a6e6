"""Reports a cluster's state and why it is not ready, which KubeRay's own state does not say."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from ...errors import Refused
from ...wording import counted
from ..base import ClusterState, ProgressFn
from .api import Api, Object, Unreachable, condition, dig
from .manifests import QUEUE, container_of, groups_of
from .options import CodeFlareOptions

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_PULL_NEVER_WORKS = ("InvalidImageName", "ErrImageNeverPull")
_NORMAL_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class NotReadyReason:
    text: str
    queued: bool = False  # the cluster is in a queue, so --start-timeout is not running yet
    permanent: bool = False  # waiting will not help


def state_of(cluster: Object) -> ClusterState:
    status = cluster.get("status") or {}
    if dig(cluster, "metadata.deletionTimestamp"):
        return ClusterState.STOPPING
    if dig(cluster, "spec.suspend") or status.get("state") == "suspended":
        return ClusterState.SUSPENDED
    if condition(status, "HeadPodReady").get("status") == "False":  # "ready" and "provisioned" never reset
        return ClusterState.STARTING
    if status.get("state") == "ready" or condition(status, "RayClusterProvisioned").get("status") == "True":
        return ClusterState.READY
    return ClusterState.FAILED if status.get("state") == "failed" else ClusterState.STARTING


def is_ready(cluster: Object) -> bool:
    return state_of(cluster) == ClusterState.READY


def shape_of(cluster: Object) -> str:
    head, *others = groups_of(cluster)
    parts = [f"head{_gpus(head)}"]
    for group in others:
        if count := group.get("replicas"):
            parts.append(counted(count, "worker") + _gpus(group))
    return " + ".join(parts)


def node_lines(api: Api, cluster: Object) -> tuple[str, ...]:
    """Returns a line for each pod, with its resources, its Kubernetes node and its state."""
    lines = []
    for pod in _pods(api, cluster):
        resources = container_of({"template": pod}).get("resources") or {}
        asked, most = resources.get("requests") or {}, resources.get("limits") or {}
        amounts = (
            f"{key} {':'.join(dict.fromkeys(str(side[key]) for side in (asked, most) if key in side))}"
            for key in sorted({*asked, *most})
        )
        problem = _pod_problem(pod)
        phase = problem.text if problem else str(dig(pod, "status.phase") or "pending").lower()
        place = f" on {node}" if (node := dig(pod, "spec.nodeName")) else ""
        lines.append(f"{dig(pod, 'metadata.name')} ({', '.join(amounts)}){place}: {phase}")
    return tuple(lines)


def why_not_admitted(api: Api, owner: Object) -> NotReadyReason | None:
    """Returns why Kueue holds a RayCluster or a RayJob back, or None if it does not."""
    if not dig(owner, "spec.suspend"):
        return None
    if not (queue := (dig(owner, "metadata.labels") or {}).get(QUEUE)):
        return NotReadyReason("suspended, and in no queue", queued=True)
    message = ""
    for workload in api.visible("workloads", f"kueue.x-k8s.io/job-uid={dig(owner, 'metadata.uid')}"):
        quota = condition(workload.get("status"), "QuotaReserved")
        message = quota.get("message", "") if quota.get("status") == "False" else ""
    unknown = message.startswith("LocalQueue") and "doesn't exist" in message
    text = f"not admitted by the queue {queue}" + f": {message}" * bool(message)
    return NotReadyReason(text, queued=True, permanent=unknown)


def why_not_ready(api: Api, cluster: Object) -> NotReadyReason:
    if held := why_not_admitted(api, cluster):
        return held
    pods = _pods(api, cluster)
    if problems := list(filter(None, map(_pod_problem, pods))):
        return max(problems, key=lambda each: each.permanent)
    failure = condition(cluster.get("status"), "ReplicaFailure")
    if failure.get("status") == "True":  # such as a namespace's quota
        return NotReadyReason(f"its pods can't be made: {failure.get('message')}")
    if state_of(cluster) == ClusterState.FAILED:
        return NotReadyReason(dig(cluster, "status.reason") or "KubeRay calls it failed", permanent=True)
    stage = "starting Ray" if pods else "waiting for its pods"
    return _latest_event(api, cluster, pods) or NotReadyReason(stage)


def await_ready(
    api: Api, options: CodeFlareOptions, fetch: Callable[[], Object | NotReadyReason], progress: ProgressFn
) -> Object:
    """Waits until the cluster is ready, and returns it. `fetch` returns it, or why it doesn't exist yet."""
    since, reason = time.monotonic(), NotReadyReason("nothing was heard of it")
    while True:
        try:
            found = fetch()
            if not isinstance(found, NotReadyReason) and is_ready(found):
                return found
            reason = found if isinstance(found, NotReadyReason) else why_not_ready(api, found)
            progress(reason.text)
        except Unreachable as error:
            progress(f"lost contact: {str(error).splitlines()[0]}")
        if reason.permanent:
            raise Refused(f"The cluster can't start: {reason.text}")
        if reason.queued:
            since = time.monotonic()
        elif time.monotonic() - since > options.start_timeout:
            raise Refused(
                f"The cluster did not start within {options.start_timeout:g} s: {reason.text}\n"
                "Fix that, or wait longer with --start-timeout."
            )
        time.sleep(options.poll)


def _pods(api: Api, cluster: Object) -> list[Object]:
    return api.visible("pods", f"ray.io/cluster={dig(cluster, 'metadata.name')}")


def _gpus(group: Object) -> str:
    limits = dig(container_of(group), "resources.limits") or {}
    count = sum(int(amount) for key, amount in limits.items() if key.endswith("/gpu"))
    return f" × {counted(count, 'GPU')}" if count else ""


def _pod_problem(pod: Object) -> NotReadyReason | None:
    status = pod.get("status") or {}
    scheduled = condition(status, "PodScheduled")
    if scheduled.get("reason") == "SchedulingGated":
        return NotReadyReason("not admitted: its pods are held at a scheduling gate", queued=True)
    if scheduled.get("status") == "False":
        return NotReadyReason(f"unschedulable: {scheduled.get('message')}")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        reason, message = dig(container, "state.waiting.reason"), dig(container, "state.waiting.message")
        if reason in _PULL_ERRORS:
            text = f"the image {container.get('image')} can't be pulled: {message or reason}"
            return NotReadyReason(text, permanent=reason in _PULL_NEVER_WORKS)
        if dig(container, "lastState.terminated.reason") == "OOMKilled" and not container.get("ready"):
            return NotReadyReason(f"{container.get('name')} ran out of memory; raise --memory")
        if reason and reason not in _NORMAL_WAITS:
            return NotReadyReason(f"{container.get('name')} can't start: {message or reason}")
    return None


def _latest_event(api: Api, cluster: Object, pods: list[Object]) -> NotReadyReason | None:
    """Returns a reason that only events show: a slow pull, a failed mount, or a spec that KubeRay rejects."""
    waiting = [pod for pod in pods if dig(pod, "status.phase") != "Running"]
    subjects = {dig(each, "metadata.uid") for each in (cluster, *waiting)}
    events = [each for each in api.visible("events") if dig(each, "involvedObject.uid") in subjects]
    latest = max(events, key=lambda each: each.get("lastTimestamp") or "", default={})
    if latest.get("type") != "Warning" and latest.get("reason") != "Pulling":
        return None
    is_invalid = latest["reason"].startswith("InvalidRayCluster")
    return NotReadyReason(latest.get("message", ""), permanent=is_invalid)
