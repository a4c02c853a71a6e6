"""The follower's share of a core, and its memory, while 1,024 ranks each print ten lines a second.

It is a real follower of a `local` job whose agents are stood in for: this process holds their locks and
writes their events. Each line is an event, and reports a loss. Metrics come once a second a rank.
"""

import contextlib
import itertools
import json
import os
import resource
import socket
import subprocess
import sys
import time

import psutil

from jupyter_dtrain.client.job_handle import JobHandle
from jupyter_dtrain.context import Origin
from jupyter_dtrain.locks import Lock
from jupyter_dtrain.runtime.protocol.events import segment_path
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from jupyter_dtrain.store.job_folder import JobFolder
from jupyter_dtrain.store.record import Record
from jupyter_dtrain.store.store import JobStore, new_id

from .common import report, scratch

RANKS, LINES_A_SECOND, SECONDS = 1024, 10, 20
MOST_GROWTH = 16 << 20  # in the second half of the run


def record_job(nodes: int) -> JobFolder:
    store, job_id = JobStore(), new_id()
    record = Record(
        id=job_id,
        name="many ranks",
        submitted_at=time.time(),
        origin=Origin(os.getcwd()),
        python=sys.executable,
        backend="local",
        backend_class="jupyter_dtrain.backends.local:LocalBackend",
        options={},
        request={"host": socket.gethostname(), "commands": [[]] * nodes},
        framework="none",
        shape=f"{nodes} nodes",
    )
    with store.draft(job_id) as draft:
        draft.create(record, Launch(job_id, "none", (Node(procs=RANKS // nodes),) * nodes))
        draft.paths.private.mkdir()
        return store.publish(draft)


class Agent:
    """Writes a step's events at once, or this process could not keep the pace for all of them."""

    def __init__(self, folder: JobFolder, node: int, stack: contextlib.ExitStack) -> None:
        stream = folder.paths.out / "events" / f"0-{node}-0"
        stream.mkdir(parents=True)
        stack.enter_context(Lock(folder.paths.private / f"{node}.lock"))
        self._file = stack.enter_context(segment_path(stream, 0).open("ab", buffering=0))
        self._ranks, self._numbers = folder.launch.ranks_of(node), itertools.count()
        self.tell(kind="node", state="up")
        self.tell_for_each_rank(kind="rank", state="running")

    def tell(self, **event: object) -> None:
        self._file.write(
            json.dumps({"n": next(self._numbers), "time": time.time(), **event}).encode() + b"\n"
        )

    def tell_for_each_rank(self, **event: object) -> None:
        rest = json.dumps({"time": time.time(), **event})[1:]
        lines = (f'{{"n":{next(self._numbers)},"rank":{rank},{rest}\n' for rank in self._ranks)
        self._file.write("".join(lines).encode())

    def step(self, step: int) -> None:
        loss = 1 / (step + 1)
        self.tell_for_each_rank(kind="log", text=f"epoch 1 step {step} loss={loss:.4f} lr=3e-04 12.5 it/s\n")
        if step % LINES_A_SECOND == 0:
            self.tell_for_each_rank(kind="metrics", step=step, values={"accuracy": 1 - loss})


def measure(nodes: int) -> bool:
    folder = record_job(nodes)
    handle, steps = JobHandle(JobStore(), folder), SECONDS * LINES_A_SECOND
    with contextlib.ExitStack() as stack:
        agents = [Agent(folder, node, stack) for node in range(nodes)]
        while handle.snapshot().state != "running":
            time.sleep(0.1)
        follower = next(each for each in psutil.process_iter(["cmdline"]) if _follows(each, folder))
        subprocess.run(["prlimit", f"--pid={follower.pid}", "--nofile=256"], check=True)  # as on macOS
        start, used = time.monotonic(), sum(follower.cpu_times()[:2])
        for step in range(steps):
            time.sleep(max(0, start + step / LINES_A_SECOND - time.monotonic()))
            for agent in agents:
                agent.step(step)
            if step == steps // 2:
                halfway = follower.memory_info().rss
        written = time.monotonic()
        while handle.snapshot().log_lines < steps * RANKS:
            time.sleep(0.05)
        lag, memory = time.monotonic() - written, follower.memory_info().rss
        share = (sum(follower.cpu_times()[:2]) - used) / SECONDS
        for agent in agents:
            agent.tell(kind="node", state="ended", succeeded=True)
    handle.await_end()
    handle.raise_unless_succeeded()
    growth = memory - halfway
    return report(
        f"follower, {nodes} × {RANKS // nodes} ranks",
        f"{share:.2f} of a core, {lag:.1f} s behind, {memory >> 20} MiB ({growth / 2**20:+.1f} lately)",
        "≤ 0.5 of a core, bounded memory",
        share <= 0.5 and growth < MOST_GROWTH,
    )


def _follows(process: psutil.Process, folder: JobFolder) -> bool:
    return str(folder.path) in (process.info["cmdline"] or ())


def main() -> int:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * RANKS, most_files), most_files))  # for the locks
    with scratch():
        return [measure(128), measure(1024)].count(False)


if __name__ == "__main__":
    sys.exit(main())
