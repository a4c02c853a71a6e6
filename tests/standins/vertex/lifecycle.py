"""One CustomJob, from the queue to its end."""

import functools
import itertools
import queue
import threading
import time

from .cluster import Cluster
from .containers import prepare
from .protocol import PARENT, PROJECT_NUMBER, REGION, new_id, seconds, timestamp
from .replicas import Replica
from .validation import WEEK, is_reducer

PRIMARY = "workerpool0-0"
TICK = 0.02
RESTARTS, RESTARTS_ON_SPOT = 3, 6  # after a stockout, which disableRetries does not cover
CANCELLED = "CANCELLED", {"code": 1, "message": "CANCELED"}
STOCKOUT = (
    "FAILED",
    {
        "code": 14,
        "message": f"Resources are insufficient in region: {REGION}. Please try a different region.",
    },
)


class Job:
    def __init__(self, request, folder, faults, logs, storage, host):
        self.id, self.created, self.spec = new_id(), time.monotonic(), request["jobSpec"]
        self._folder, self._faults, self._logs, self._storage, self._host = (
            folder,
            faults,
            logs,
            storage,
            host,
        )
        self._resource = request | {"name": f"{PARENT}/customJobs/{self.id}", "createTime": timestamp()}
        self._cluster = Cluster(self.id, self.spec)
        self.tasks = {f"workerpool{pool}-{index}": (pool, index) for pool, index in self._cluster.tasks}
        self._waiting, self._replicas, self._runs = list(self.tasks), {}, itertools.count()
        self._next_start, self._deadline, self._error, self._ended_at = 0, float("inf"), None, 0
        self._lock, self._orders = threading.RLock(), queue.SimpleQueue()
        self._cancelled, self._abandoned = False, False
        self._enter("QUEUED")
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self):
        self._thread.start()

    @property
    def finished(self):
        return "endTime" in self._resource

    def resource(self):
        with self._lock:
            delay = self._faults.error_delay if self._resource["state"] == "JOB_STATE_FAILED" else 0
            known = self._error and time.monotonic() >= self._ended_at + delay
            return self._resource | ({"error": self._error} if known else {})

    def cancel(self):
        with self._lock:
            if not self.finished:
                self._cancelled = True
                self._enter("CANCELLING")

    def abandon(self):
        self._cancelled = self._abandoned = True
        self._thread.join(60)

    def restart(self, task, sigterm):
        self._order(functools.partial(self._restart, sigterm=sigterm), task)

    def preempt(self, task):
        self._order(lambda _: STOCKOUT, task)

    def out_of_memory(self, task):
        self._order(self._out_of_memory, task)

    def _order(self, action, task):
        """Has the job's own thread act, so that it can't take the kill for a failure."""
        done = threading.Event()
        self._orders.put((action, task, done))
        while not done.wait(TICK) and self._thread.is_alive():
            pass

    def _run(self):
        try:
            state, error = self._try_until_there_are_machines()
        except Exception as problem:
            state, error = "FAILED", {"code": 13, "message": f"The stand-in broke: {problem!r}"}
        self._stop(self._replicas.values(), gently=state != "SUCCEEDED")
        self._cluster.release()
        self._storage.sync()
        if state == "FAILED":
            self._say(error["message"], "ERROR")
        self._say({"SUCCEEDED": "Job completed successfully."}.get(state, f"Job {state.lower()}."))
        with self._lock:
            self._error, self._ended_at = error, time.monotonic()
            self._enter(state, endTime=timestamp())

    def _try_until_there_are_machines(self):
        is_spot = self.spec.get("scheduling", {}).get("strategy") == "SPOT"
        for _ in range(1 + (RESTARTS_ON_SPOT if is_spot else RESTARTS)):
            if (outcome := self._provision() or self._supervise()) != STOCKOUT:
                break
            self._stop(self._replicas.values(), gently=True)
            self._waiting, self._replicas = list(self.tasks), {}
        return outcome

    def _provision(self):
        self._say("Waiting for job to be provisioned.")
        time.sleep(TICK)
        while self._faults.stay_queued and not self._cancelled:
            time.sleep(TICK)
        with self._lock:
            if self._cancelled:
                return CANCELLED
            self._enter("PENDING")
        self._say("Job is preparing.")
        if self._faults.stockout:
            self._faults.stockout -= 1
            return STOCKOUT
        return None

    def _supervise(self):
        while not self._cancelled:
            self._start_next()
            while not self._orders.empty():
                action, task, done = self._orders.get()
                outcome = action(task)
                done.set()
                if outcome:
                    return outcome
            self._note_if_running()
            for task, replica in self._replicas.items():
                if replica.status:
                    what = f"exited with a non-zero status of {replica.status}"
                    details = "".join(f"\n{line}" for line in replica.last_errors)
                    return self._failure(task, f"{what}. Termination reason: {replica.reason}. {details}")
            if PRIMARY in self._replicas and self._replicas[PRIMARY].status == 0:
                return "SUCCEEDED", None
            if time.monotonic() > self._deadline:
                self.cancel()
            time.sleep(TICK)
        return CANCELLED

    def _start_next(self):
        ready = [task for task in self._waiting if task not in self._faults.hold_replicas]
        if not ready or time.monotonic() < self._next_start:
            return
        task = ready[-1]  # the primary comes last, since nothing promises that it is up first
        self._waiting.remove(task)
        self._next_start = time.monotonic() + self._faults.stagger
        if not is_reducer(self.spec["workerPoolSpecs"][self.tasks[task][0]]):
            log = functools.partial(self._logs.write, self.id, task)
            self._replicas[task] = Replica(functools.partial(self._container, task), log)

    def _container(self, task):
        if self._faults.start_error:
            raise OSError("unable to start container process: executable file not found in $PATH")
        pool, index = self.tasks[task]
        root = self._folder / self.id / f"{task}.{next(self._runs)}"  # a restart loses the disk
        variables = self._cluster.variables(pool, index)
        return prepare(
            self.spec["workerPoolSpecs"][pool],
            root,
            self._storage,
            variables,
            self._host,
            not self._faults.no_internet,
        )

    def _note_if_running(self):
        with self._lock:
            all_up = not self._waiting and all(replica.up for replica in self._replicas.values())
            if all_up and self._resource["state"] == "JOB_STATE_PENDING":
                timeout = self.spec.get("scheduling", {}).get("timeout", f"{WEEK}s")
                self._deadline = time.monotonic() + seconds(timeout)
                self._enter("RUNNING", startTime=timestamp())
                self._say("Job is running.")

    def _restart(self, task, sigterm):
        scheduling = self.spec.get("scheduling", {})
        everyone = scheduling.get("restartJobOnWorkerRestart") and not scheduling.get("disableRetries")
        tasks = [each for each in self._replicas if everyone or each == task]
        self._stop([self._replicas.pop(each) for each in tasks], gently=sigterm)
        self._waiting += tasks

    def _out_of_memory(self, task):
        if task in self._replicas:
            self._replicas[task].kill()
        return self._failure(task, "ran out of memory and exited with a non-zero status of 137(SIGKILL).")

    def _failure(self, task, what):
        link = f"https://console.cloud.google.com/logs/viewer?project={PROJECT_NUMBER}"
        link += f"&resource=ml_job%2Fjob_id%2F{self.id}"
        advice = f"To find out more about why your job exited please check the logs: {link}"
        return "FAILED", {"code": 3, "message": f"The replica {task} {what}\n{advice}"}

    def _stop(self, replicas, gently):
        asked = time.monotonic()
        if gently and not self._abandoned:
            for replica in replicas:
                replica.terminate()
        while gently and time.monotonic() - asked < self._faults.stop_grace and not self._abandoned:
            if all(replica.status is not None for replica in replicas):
                break
            time.sleep(TICK)
        for replica in replicas:
            replica.kill()
        for replica in replicas:
            replica.wait()

    def _enter(self, state, **times):
        self._resource = self._resource | {"state": f"JOB_STATE_{state}", "updateTime": timestamp(), **times}

    def _say(self, text, severity="INFO"):
        self._logs.write(self.id, "service", text, severity)
