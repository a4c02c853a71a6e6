"""Reports a node's resource use while the job runs, and the ranks' stacks on request."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ..diagnostics.stack_collector import StackCollector
from ..protocol.launch import STACK_REQUESTS, TIMEOUT_REQUEST
from ..system import machine
from ..system.gpus import Gpus
from ..system.processes import in_background
from .context import NodeContext
from .rank_group import RankGroup
from .usage import UsageSampler

_POLL = 0.25  # seconds between checks for a request
_WAIT_FOR_PEERS = 1  # seconds for other nodes to take their last stacks, before our ranks end


class Monitor:
    def __init__(self, context: NodeContext, ranks: RankGroup) -> None:
        launch, args, workspace = context.launch, context.args, context.workspace
        self._launch, self._args, self._root = launch, args, workspace.root
        self._ranks, self._events, self._masker = ranks, context.events, context.masker
        node = launch.nodes[args.node]
        self._cores = node.cores or machine.usable_cores()
        self._collector, self._sampler = StackCollector(context.processes.scratch), UsageSampler()
        self._gpus = Gpus({**os.environ, **workspace.shipped_env, **node.env, **launch.env})
        self._closed = threading.Event()
        self._lock = threading.RLock()  # so that no event follows the last reading

    def start(self) -> None:
        in_background(self._answer_requests)
        in_background(self._take_readings)

    def take_last_stacks(self) -> None:
        """Takes the stacks of a job that has timed out, just before its ranks are stopped."""
        peers_done = time.monotonic() + _WAIT_FOR_PEERS
        self._take_stacks(TIMEOUT_REQUEST)
        if len(self._launch.nodes) > 1:
            time.sleep(max(0, peers_done - time.monotonic()))

    def close(self) -> None:
        with self._lock:
            with contextlib.suppress(OSError):  # by now, only a cluster can have processes left to find
                reading = self._sampler.read_last(search=self._launch.forms_cluster)
                self._write("usage", cores=self._cores, **reading, last=True)
            self._closed.set()
        self._gpus.close()

    def _answer_requests(self) -> None:
        folder, answered = self._args.out / STACK_REQUESTS, set[str]()
        while not self._closed.wait(_POLL):
            with contextlib.suppress(OSError):
                names = {name for name in os.listdir(folder) if not name.startswith(".")}
                if new := names - answered:
                    answered |= new
                    self._take_stacks(max(new))

    def _take_stacks(self, request: str) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or threads
            samples = self._collector.collect()  # before the import, which would delay the samples
            from ..diagnostics.stack_locations import StackFormatter, group_by_location

            formatter = StackFormatter(self._args.bundle, self._root, self._masker)
            fields = group_by_location(self._launch, self._ranks.pids(), samples, formatter)
            self._write("stacks", ask=request, **fields)

    def _take_readings(self) -> None:
        if gpus := self._gpus.read():  # read at once, so that even a short job's GPU hours are counted
            self._write("usage", gpus=[{"id": gpu["id"]} for gpu in gpus])
        every = self._launch.limits.usage
        pause = every * (1 + self._args.node / len(self._launch.nodes)) / 2  # nodes take turns
        while not self._closed.wait(pause):
            pause, gpus = every, self._gpus.read()
            with self._lock, contextlib.suppress(OSError):
                self._write("usage", cores=self._cores, **self._sampler.read(), gpus=gpus)
                self._collector.remove_dead()

    def _write(self, kind: str, **fields: object) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._events.write(kind, **fields)
