"""Stands in for KubeRay, Kueue, the scheduler, the kubelet and the garbage collector, by polling."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from jupyter_dtrain.backends.ray.dashboard import Dashboard

from .control_plane import Namespace, Rejected
from .machines import NodeCache, groups_of, variables_of
from .proxies import empty_dashboard, relay_to

QUEUE = "kueue.x-k8s.io/queue-name"
MISSING_IMAGE = "localhost/missing:1"
SLOW_IMAGE = "localhost/huge:1"
GPUS_A_NODE = 4


@dataclass
class Habits:
    """Holds how the operators behave in one namespace. A test may change that at any time."""

    runs_ray: bool = False  # else a dashboard only says its version
    publishes: bool = True  # a Route for each cluster, as OpenShift AI does
    full_queues: set = field(default_factory=set)


class Operator:
    def __init__(self, plane, gateways, dashboards):
        self._plane, self._gateways, self._dashboards = plane, gateways, dashboards
        self.habits, self.rays, self.faults = {}, {}, []  # by namespace; by namespace and cluster
        self._nodes, self._stopping = NodeCache(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()
        self._nodes.close()

    def dashboard(self, namespace, cluster):
        ray = self.rays[namespace, cluster]
        return Dashboard(ray.url, lambda: {"Authorization": f"Bearer {ray.token}"} if ray.token else {})

    def _run(self):
        everywhere, known = Namespace(self._plane, ""), {}
        while not self._stopping.wait(0.25):
            try:
                found = [*everywhere.all("rayjobs"), *everywhere.all("rayclusters")]
                present = {each["metadata"]["uid"]: each for each in found}
                for uid in known.keys() - present.keys():
                    self._collect(known[uid])
                known = present
                for each in found:
                    namespace = Namespace(self._plane, each["metadata"]["namespace"])
                    with contextlib.suppress(Rejected):  # it has just been deleted
                        if namespace.name in self.habits and self._admit(namespace, each):
                            (self._run_job if each["kind"] == "RayJob" else self._run_cluster)(
                                namespace, each
                            )
            except Exception as error:
                self.faults.append(error)

    def _collect(self, owner):
        namespace = Namespace(self._plane, owner["metadata"]["namespace"])
        for plural in ("rayclusters", "pods", "routes", "secrets", "workloads"):
            for each in namespace.all(plural):
                if owner["metadata"]["uid"] in str(each["metadata"].get("ownerReferences")):
                    namespace.delete(plural, each["metadata"]["name"])
        self._dashboards.pop(key := (namespace.name, owner["metadata"]["name"]), None)
        if key in self.rays:
            dashboard = self.dashboard(*key)
            for job in dashboard.jobs():
                if job["submission_id"]:
                    dashboard.stop(job["submission_id"])
                    while dashboard.job(job["submission_id"])["status"] in ("PENDING", "RUNNING"):
                        time.sleep(0.1)
                    dashboard.delete(job["submission_id"])
            self._nodes.take_back(self.rays.pop(key))

    def _admit(self, namespace, owner):
        metadata, plural = owner["metadata"], f"{owner['kind'].lower()}s"
        if not (queue := metadata.get("labels", {}).get(QUEUE)) or metadata.get("ownerReferences"):
            return True
        why = ""
        if queue not in namespace.names("localqueues"):
            why = f"LocalQueue {queue} doesn't exist"
        elif queue in self.habits[namespace.name].full_queues:
            why = "couldn't assign flavors to pod set head: insufficient unused quota for cpu"
        if why and not namespace.get("workloads", metadata["name"]):
            status = {"conditions": [{"type": "QuotaReserved", "status": "False", "message": why}]}
            labels = {"kueue.x-k8s.io/job-uid": metadata["uid"]}
            namespace.create("workloads", metadata["name"], owner=owner, labels=labels, status=status)
        if bool(why) != owner["spec"].get("suspend", False):
            namespace.patch(plural, metadata["name"], spec={"suspend": bool(why)})
        return not why

    def _run_job(self, namespace, job):
        name, spec, status = job["metadata"]["name"], job["spec"], job.get("status", {})
        phase, cluster = status.get("jobDeploymentStatus"), status.get("rayClusterName")

        def report(**news):
            namespace.patch("rayjobs", f"{name}/status", status=news)

        if not phase:
            assert (
                len(name) <= 47 and spec["submissionMode"] == "HTTPMode" and spec["activeDeadlineSeconds"] > 0
            )
            cluster, copied = f"{name}-{os.urandom(3).hex()[:5]}", job["metadata"]["labels"]
            namespace.create("rayclusters", cluster, owner=job, labels=copied, spec=spec["rayClusterSpec"])
            report(jobDeploymentStatus="Initializing", rayClusterName=cluster, startTime=_now())
        elif phase == "Initializing" and (namespace.name, cluster) in self.rays:
            submission = {
                "submission_id": f"{name}-{os.urandom(3).hex()[:5]}",
                "entrypoint": spec["entrypoint"],
                # A pod sees only its own cluster. Here Ray would pick any of those on the machine.
                "runtime_env": {
                    "env_vars": {"RAY_API_SERVER_ADDRESS": self.rays[namespace.name, cluster].url}
                },
            }
            self.dashboard(namespace.name, cluster).submit(submission)
            report(jobDeploymentStatus="Running", jobId=submission["submission_id"])
        elif phase == "Running" and (namespace.name, cluster) in self.rays:
            state = self.dashboard(namespace.name, cluster).job(status["jobId"])["status"]
            if state not in ("PENDING", "RUNNING"):
                phase = "Complete" if state == "SUCCEEDED" else "Failed"
                report(jobDeploymentStatus=phase, jobStatus=state, endTime=_now())
        elif phase in ("Complete", "Failed") and spec.get("shutdownAfterJobFinishes"):
            namespace.delete("rayclusters", cluster)

    def _run_cluster(self, namespace, cluster):
        name, habits = cluster["metadata"]["name"], self.habits[namespace.name]
        if cluster.get("status", {}).get("state") == "ready" or not _run_pods(namespace, cluster):
            return
        answer = empty_dashboard
        if habits.runs_ray:
            self.rays[namespace.name, name] = ray = self._nodes.lend(cluster, namespace)
            answer = relay_to(ray.url)
            if ray.token:
                namespace.create("secrets", name, owner=cluster, stringData={"auth_token": ray.token})
        self._dashboards[namespace.name, name] = answer
        if habits.publishes:
            to = {"to": {"name": f"{name}-head-svc"}, "port": {"targetPort": "dashboard"}}
            spec = {**to, "path": f"/ray/{namespace.name}/{name}", "tls": {"termination": "edge"}}
            status = admitted(self._gateways.router.host)
            namespace.create("routes", f"ray-dashboard-{name}", owner=cluster, spec=spec, status=status)
        namespace.patch("rayclusters", f"{name}/status", status={"state": "ready"})


def admitted(host, verdict="True"):
    """Returns the status of a Route that has been admitted."""
    return {"ingress": [{"host": host, "conditions": [{"type": "Admitted", "status": verdict}]}]}


def _run_pods(namespace, cluster):
    """Starts the pods, and tells whether all run. They are real objects, so the API server checks them."""
    name, present, phases = cluster["metadata"]["name"], namespace.names("pods"), []
    for group, count in groups_of(cluster):
        spec = group["template"]["spec"]
        status = _status_of(spec["containers"][0], namespace)
        for pod in (f"{name}-{group.get('groupName', 'head')}-{number}" for number in range(count)):
            if pod not in present:
                made = namespace.create(
                    "pods", pod, owner=cluster, labels={"ray.io/cluster": name}, spec=spec
                )
                if spec["containers"][0]["image"] == SLOW_IMAGE:
                    about = {key: made["metadata"][key] for key in ("name", "namespace", "uid")}
                    news = {"reason": "Pulling", "message": f'Pulling image "{SLOW_IMAGE}"'}
                    namespace.create("events", pod, involvedObject=about, **news)
            namespace.patch("pods", f"{pod}/status", status={"containerStatuses": None, **status})
            phases.append(status["phase"])
    return set(phases) == {"Running"}


def _status_of(container, namespace):
    def waiting(reason, message=""):
        state = {"waiting": {"reason": reason, "message": message}}
        about = {"name": container["name"], "image": container["image"], "state": state}
        return {"phase": "Pending", "containerStatuses": [about]}

    if int(container["resources"]["limits"].get("nvidia.com/gpu", 0)) > GPUS_A_NODE:
        why = {
            "reason": "Unschedulable",
            "message": "0/3 nodes are available: 3 Insufficient nvidia.com/gpu.",
        }
        return {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "False", **why}]}
    if container["image"] == MISSING_IMAGE:
        return waiting("ImagePullBackOff", "manifest unknown")
    if container["image"] == SLOW_IMAGE:
        return waiting("ContainerCreating")
    try:
        variables_of(container, namespace)
    except LookupError:
        return waiting("CreateContainerConfigError", "secret not found")
    return {"phase": "Running"}


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
