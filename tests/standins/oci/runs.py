"""A job run's life: its nodes as processes, and the list through which they find each other."""

import contextlib
import functools
import json
import threading
import time

from ..vertex.containers import host_variables
from ..vertex.replicas import Replica
from .nodes import prepare
from .protocol import COMPARTMENT, LOG_GROUP, PROJECT, TENANCY, USER, new_ocid, timestamp
from .rules import groups_of

ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "DELETED")
_STEP = 0.4  # seconds between two forms of the node list
_GRACE = 2


class Run:
    def __init__(self, body, job, cloud):
        self.id, self.job, self._cloud = new_ocid("datasciencejobrun"), job, cloud
        self.body = {**body, "id": self.id, "timeAccepted": timestamp(), "createdBy": USER}
        self.nodes = [group for group in groups_of(job.body) for _ in range(group.get("replicas", 1))]
        self.state, self.details, self._log = "ACCEPTED", "", None
        logging = job.body.get("jobLogConfigurationDetails") or {}
        if logging.get("enableLogging"):
            self._log = logging.get("logId") or new_ocid("log")
            cloud.logs.records.setdefault(self._log, [])
            self.body["logDetails"] = {"logGroupId": LOG_GROUP, "logId": self._log}
        self._folder, self._replicas, self._lost = cloud.folder / self.id[-12:], [], None
        self._cancelled, self._grace = threading.Event(), _GRACE
        self._thread = threading.Thread(target=self._live, daemon=True)
        self._thread.start()

    def resource(self):
        state = {"lifecycleState": self.state, "lifecycleDetails": self.details}
        groups = [{"name": group["name"], **state} for group in groups_of(self.job.body)]
        return {**self.body, **state, "nodeGroupDetailsList": groups}

    def cancel(self):
        self.state = "CANCELING"
        self._cancelled.set()

    def abandon(self):
        self._grace = 0
        self._cancelled.set()
        self._thread.join()

    def lose_node(self, rank):
        """Kills a node. It is blamed for the failure, even if a peer is seen to exit first."""
        self._lost = self._replicas[rank]
        self._lost.kill()

    def _live(self):
        faults = self._cloud.faults
        while not self._cancelled.wait(0.1) and faults.queued:
            self.details = "Infrastructure provisioning."
        if self._cancelled.is_set():
            outcome = "CANCELED", ""
        elif faults.no_capacity:
            outcome = "FAILED", "Infrastructure provisioning failed: Out of host capacity."
        else:
            outcome = self._run()
            self._stop_nodes()
        self.body["timeFinished"] = timestamp()
        with self._cloud.lock:
            self.details, self.state = outcome[1], outcome[0]

    def _run(self):
        self._folder.mkdir(parents=True)
        self._replicas = [
            Replica(functools.partial(self._prepare, rank), self._write_log)
            for rank in range(len(self.nodes))
        ]
        self.body["timeStarted"] = timestamp()
        with self._cloud.lock:
            if self.state == "ACCEPTED":
                self.state, self.details = "IN_PROGRESS", "Job run artifact execution in progress."
        lists, due = self._node_lists(), time.monotonic() + _STEP
        while not self._cancelled.wait(0.05):
            if lists and time.monotonic() > due:
                (self._folder / "nodes.json").write_text(lists.pop(0))
                due = time.monotonic() + _STEP
            if self._boot_volume_is_full():
                return "FAILED", "Job run artifact execution failed: No space left on device."
            statuses = [replica.status for replica in self._replicas]
            if failed := next(
                (each for each in self._replicas if each.status and self._lost in (None, each)), None
            ):
                if failed.reason == "StartError":
                    return "FAILED", "Job run bootstrap failed."
                return "FAILED", f"Job run artifact execution failed with exit code {failed.status}."
            if None not in statuses:
                return "SUCCEEDED", ""
        return "CANCELED", ""

    def _boot_volume_is_full(self):
        with contextlib.suppress(OSError):  # a file has gone meanwhile
            used = sum(path.lstat().st_size for path in self._folder.glob("*/tmp/**/*"))
            return used > self._cloud.faults.boot_volume
        return False

    def _node_lists(self):
        """Gives the node list in stages: cut off, then without node 0, then whole but out of order."""
        nodes = [{"Rank": rank, "IPAddress": f"127.0.0.{rank + 1}"} for rank in range(len(self.nodes))][::-1]
        return [json.dumps(nodes)[:20], json.dumps(nodes[:-1]), json.dumps(nodes)]

    def _prepare(self, rank):
        variables = {
            "JOB_OCID": self.job.id,
            "JOB_RUN_OCID": self.id,
            "JOB_RUN_COMPARTMENT_OCID": COMPARTMENT,
            "PROJECT_OCID": PROJECT,
            "TENANCY_OCID": TENANCY,
            **({"JOB_ARTIFACT_FILE_NAME": self.job.artifact[0]} if self.job.artifact else {}),
            **host_variables(),
            **self._cloud.node_variables,
        }
        if "jobNodeConfigurationDetails" in self.job.body:
            variables |= {
                "NODE_RANK": str(rank),
                "INITIAL_CLUSTER_SIZE": str(len(self.nodes)),
                "CLUSTER_NODES_METADATA_FILE": str(self._folder / "nodes.json"),
            }
        return prepare(self.job, self.nodes[rank], self._folder / str(rank), self._cloud.objects, variables)

    def _write_log(self, text, severity):
        if self._log:
            self._cloud.logs.add(self._log, self.id, text, severity)

    def _stop_nodes(self):
        for replica in self._replicas:
            replica.terminate()
        asked = time.monotonic()
        while time.monotonic() - asked < self._grace and any(each.status is None for each in self._replicas):
            time.sleep(0.05)
        for replica in self._replicas:
            replica.kill()
            replica.wait()
