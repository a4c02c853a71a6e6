"""Drives one job through its scenario, and records which faults were really injected."""

import contextlib
import random
import shlex
import threading
import time
from collections import Counter

import psutil

import jupyter_dtrain as dtrain
from tests.soak import ground_truth, processes
from tests.support.jobs import until
from tests.support.kernel import Kernel

TIMEOUT = 240  # seconds for any one thing to happen, with several jobs on a busy machine


class UserKernel:
    """Holds a user's kernel, and starts a new one after it has been killed."""

    def __init__(self, project, headless=False):
        self._project, self._headless, self._kernel = project, headless, None

    @property
    def kernel(self):
        self._kernel = self._kernel or Kernel(self._project, headless=self._headless)
        return self._kernel

    def kill(self):
        self.kernel.kill()
        self.close()

    def close(self):
        if self._kernel:
            self._kernel.close()
        self._kernel = None


class ApiFaults:
    """Makes a backend's API or storage fail, or lose a reply."""

    def __init__(self, ingress, google):
        self._switches = {
            "ray api": (ingress, "canned", (503, {}, b"cut")),
            "ray reply": (ingress, "loses_submit_reply", True),
            "vertex api": (google.faults, "outage", 503),
            "vertex storage": (google.faults, "storage_outage", 503),
            "vertex reply": (google.faults, "lose_create_replies", 1),
        }
        self._locks = {kind: threading.Lock() for kind in self._switches}

    def cause_outage(self, kind, seconds):
        owner, name, value = self._switches[kind]
        with self._locks[kind]:
            setattr(owner, name, value)
            time.sleep(seconds)
            setattr(owner, name, None)

    def lose_a_reply(self, kind):
        """Drops the reply to the next submit, whichever job makes it."""
        setattr(*self._switches[kind])

    def reply_was_lost(self, kind):
        return not getattr(*self._switches[kind][:2])


class JobDriver:
    def __init__(self, scenario, flags, folder, store, api_faults):
        self.scenario, self.name = scenario, f"soak-{scenario.number}"
        self.notes = folder / self.name
        self.job = None
        self.injected = Counter()
        self.cancelled = False
        self.seen = []  # the log lines that each poll found in the store
        self._flags, self._store, self._api_faults = flags, store, api_faults
        self._random = random.Random(repr(scenario))

    def run(self, user):
        scenario = self.scenario
        self.notes.mkdir()
        replies = {fault.kind for fault in scenario.faults if fault.kind.endswith("reply")}
        faults = [fault for fault in scenario.faults if fault.kind not in replies]
        for kind in replies:
            self._api_faults.lose_a_reply(kind)
        if faults and faults[0].kind == "kernel":
            self._submit_and_kill_kernel(user, faults.pop(0).delay / 5)
        self.job = self.job or self._submit(user)

        for fault in faults:
            if not fault.late:
                self._inject(fault, user)
        time.sleep(scenario.ends_after)
        self._end(user)
        for fault in faults:
            if fault.late:
                self._inject(fault, user)
        until(self._poll, TIMEOUT)
        self.injected.update(kind for kind in replies if self._api_faults.reply_was_lost(kind))

    def _cell(self):
        scenario = self.scenario
        flags = {
            **self._flags,
            "name": self.name,
            "framework": "none",
            "pull": "none",  # or a cell would wait for the job before it, which writes the same files
            "nodes": scenario.nodes,
            "retries": scenario.retries,
            "env": f"SOAK_NOTES={self.notes}",
        }
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        return f"%%dtrain submit {shlex.join(words)}{ground_truth.PROGRAM}"

    def _submit(self, user):
        output, waits = user.kernel.start(self._cell(), self.name), self.scenario.ending == "abandon"
        user.kernel.read_until(lambda: output.done or (waits and self._recorded()), TIMEOUT)
        assert not output.error, output.error
        return self._recorded()

    def _submit_and_kill_kernel(self, user, delay):
        """Kills the kernel during a submit. If the job was not recorded, `run` submits it again."""
        user.kernel.start(self._cell(), cell_id=self.name)
        time.sleep(delay)
        user.kill()
        self.injected["kernel"] += 1
        self.job = self._recorded()

    def _recorded(self):
        ids = [each.id for each in self._store.newest_first() if each.record.name == self.name]
        assert len(ids) <= 1, f"it was recorded twice: {ids}"
        return dtrain.get_job(ids[0]) if ids else None

    def _end(self, user):
        ending = self.scenario.ending
        self.cancelled = ending in ("cancel", "abandon")
        if ending == "abandon":
            user.kill()
            self.injected["kernel"] += 1
        elif ending == "cancel":
            self._store.folder(self.job.id).request_cancel()  # `Job.cancel` would wait
        else:
            ground_truth.tell_to_end(self.notes, ending)

    def _poll(self):
        """Returns whether the job has ended. Like any reader, this replaces a dead follower."""
        ended = self.job.state.finished
        lines = ground_truth.lines_in(self.job.logs())
        if not self.seen or lines != self.seen[-1]:
            self.seen.append(lines)
        time.sleep(0 if ended else 0.2)
        return ended

    def _inject(self, fault, user):
        find = {
            "follower": lambda: processes.followers(self._store.folder(self.job.id).path),
            "agent": lambda: processes.agents(self.notes),
            "rank": lambda: processes.ranks(self.notes),
        }.get(fault.kind)
        if find and not fault.late:
            until(lambda: find() or self._poll(), TIMEOUT)
        time.sleep(fault.delay)
        if self._poll():
            return
        if find:
            if not self._kill_one(find()):
                return
        elif fault.kind == "kernel":
            user.kill()
        else:
            self._api_faults.cause_outage(fault.kind, fault.seconds)
        self.injected[fault.kind] += 1

    def _kill_one(self, candidates):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self._random.choice(candidates).kill()
            return True
        return False
