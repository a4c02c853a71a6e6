"""Takes one job through its scenario, and keeps a record of what was really done to it."""

import contextlib
import random
import shlex
import threading
import time
from collections import Counter

import psutil

import jupyter_dtrain as dtrain
from tests.soak import notes, victims
from tests.support.jobs import until
from tests.support.kernel import Kernel

PATIENCE = 240  # seconds for any one thing to happen, with several jobs on a busy machine


class Desk:
    """A user's kernel, which is replaced once it has been killed."""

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


class Services:
    """The ways to cut what lies between a follower and its backend."""

    def __init__(self, ingress, google):
        self._switches = {
            "ray api": (ingress, "canned", (503, {}, b"cut")),
            "ray reply": (ingress, "loses_a_submit", True),
            "vertex api": (google.faults, "outage", 503),
            "vertex storage": (google.faults, "storage_outage", 503),
            "vertex reply": (google.faults, "lose_create_replies", 1),
        }
        self._turns = {kind: threading.Lock() for kind in self._switches}

    def cut(self, kind, seconds):
        owner, name, value = self._switches[kind]
        with self._turns[kind]:
            setattr(owner, name, value)
            time.sleep(seconds)
            setattr(owner, name, None)

    def lose_a_reply(self, kind):
        """To the next submit, of whichever job."""
        setattr(*self._switches[kind])

    def has_lost_it(self, kind):
        return not getattr(*self._switches[kind][:2])


class Ordeal:
    def __init__(self, scenario, flags, folder, store, services):
        self.scenario, self.name = scenario, f"soak-{scenario.number}"
        self.notes = folder / self.name
        self.job = None
        self.struck = Counter()
        self.cancelled = False
        self.seen = []  # each time, the lines that were in the store
        self._flags, self._store, self._services = flags, store, services
        self._dice = random.Random(repr(scenario))

    def run(self, desk):
        scenario = self.scenario
        self.notes.mkdir()
        replies = {fault.kind for fault in scenario.faults if fault.kind.endswith("reply")}
        faults = [fault for fault in scenario.faults if fault.kind not in replies]
        for kind in replies:
            self._services.lose_a_reply(kind)
        if faults and faults[0].kind == "kernel":
            self._submit_and_die(desk, faults.pop(0).delay / 5)
        self.job = self.job or self._submit(desk)

        for fault in faults:
            if not fault.late:
                self._strike(fault, desk)
        time.sleep(scenario.ends_after)
        self._end(desk)
        for fault in faults:
            if fault.late:
                self._strike(fault, desk)
        until(self._look, PATIENCE)
        self.struck.update(kind for kind in replies if self._services.has_lost_it(kind))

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
        return f"%%dtrain submit {shlex.join(words)}{notes.PROGRAM}"

    def _submit(self, desk):
        output, waits = desk.kernel.start(self._cell(), self.name), self.scenario.fate == "abandon"
        desk.kernel.read_until(lambda: output.done or (waits and self._recorded()), PATIENCE)
        assert not output.error, output.error
        return self._recorded()

    def _submit_and_die(self, desk, delay):
        """The job is then recorded or it is not. If not, it is submitted again, and must run only once."""
        desk.kernel.start(self._cell(), cell_id=self.name)
        time.sleep(delay)
        desk.kill()
        self.struck["kernel"] += 1
        self.job = self._recorded()

    def _recorded(self):
        ids = [each.id for each in self._store.newest_first() if each.record.name == self.name]
        assert len(ids) <= 1, f"it was recorded twice: {ids}"
        return dtrain.get_job(ids[0]) if ids else None

    def _end(self, desk):
        fate = self.scenario.fate
        self.cancelled = fate in ("cancel", "abandon")
        if fate == "abandon":
            desk.kill()
            self.struck["kernel"] += 1
        elif fate == "cancel":
            self._store.folder(self.job.id).request_cancel()  # `Job.cancel` would wait
        else:
            notes.tell_to_end(self.notes, fate)

    def _look(self):
        """As any reader does, which also replaces a dead follower. Returns whether the job has ended."""
        ended = self.job.state.finished
        lines = notes.lines_in(self.job.logs())
        if not self.seen or lines != self.seen[-1]:
            self.seen.append(lines)
        time.sleep(0 if ended else 0.2)
        return ended

    def _strike(self, fault, desk):
        find = {
            "follower": lambda: victims.followers(self._store.folder(self.job.id).path),
            "agent": lambda: victims.agents(self.notes),
            "rank": lambda: victims.ranks(self.notes),
        }.get(fault.kind)
        if find and not fault.late:
            until(lambda: find() or self._look(), PATIENCE)
        time.sleep(fault.delay)
        if self._look():
            return
        if find:
            if not self._kill_one(find()):
                return
        elif fault.kind == "kernel":
            desk.kill()
        else:
            self._services.cut(fault.kind, fault.seconds)
        self.struck[fault.kind] += 1

    def _kill_one(self, processes):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self._dice.choice(processes).kill()
            return True
        return False
