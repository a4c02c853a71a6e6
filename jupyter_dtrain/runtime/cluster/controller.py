"""The controller: the process on a cluster's head that runs a job, whether or not a follower is watching."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import re
import tarfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from ..output.store import STREAMS, PathStore, commands_in, is_safe_name
from ..protocol.agent_args import agent_command
from ..protocol.events import segment_path
from ..protocol.launch import CHECKPOINTS, KILL_FILE, STOP_FILE, TOKEN_VARIABLE, Launch
from ..system.network import host_and_port
from ..system.polling import poll_interval
from ..system.processes import in_background
from . import node_ops
from .staging_copy import StagingCopier
from .status import ARCHIVE, STATUS, ControllerStatus

_PART_BYTES = 16 << 20
_SECONDS_TO_SAVE = 600  # how long a stopped node may go on while no file moves
_SHORTEST_LEASE = 50  # seconds
_OUTPUT = re.compile(r"(streams|events|results|artifacts|checkpoints|ended)/.+", re.DOTALL)


class NodeLost(Exception):
    """Raised when a machine is gone. The text completes "its agent …", and names the machine."""


class Unsatisfiable(Exception):
    """Raised when the cluster will never have room for the job. Lines after the first are advice."""


class NodeProvider(Protocol):
    """Reserves a job's machines on an engine's cluster, and calls functions on them."""

    def reserve(self) -> str:
        """Returns, within a second, what the job is waiting for, or "" once each node has a machine."""

    def host(self, node: int) -> str:
        """Returns the address at which the other machines reach the node."""

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        """Runs a function of `node_ops` on the node's machine, once. Each node has a thread of its own."""


class JobController:
    """Runs one job's agents and stores their output. Call `add_checkpoint`, `run` and `finish` in turn."""

    def __init__(
        self,
        launch: Launch,
        folder: Path,
        bundle: Path,
        request: Mapping[str, Any],
        env: Mapping[str, str],
        on_change: Callable[[str], object] = lambda name: None,
    ) -> None:
        """`folder` is the job's store, with the job's archive in it. `bundle` holds at least the runtime.

        `request` comes from `backends.cluster.controller_request`. `env` is for the agents, and holds the
        job's secrets. `on_change` gets the name of each object that an agent has written or removed.
        """
        self._launch, self._folder, self._request, self._observer = launch, folder, request, on_change
        self.env = dict(env)
        self._store, self._status = PathStore(folder), ControllerStatus()
        self._copier = StagingCopier(bundle, request["bucket"], env) if request["bucket"] else None
        self._token, self._suffix = os.urandom(32).hex(), os.urandom(4).hex()
        self._published = b""
        self._commands: list[str] = []
        self._started = time.monotonic()
        self._stopping_since = math.inf
        self._moved_at = -math.inf  # when any node's file was last on its way here, or to --staging
        self._leader: Future[str] = Future()

    def add_checkpoint(self) -> None:
        """Adds to the archive the checkpoint files that came by reference.

        The backend has linked the files that were on the head into `bundle/`. The others are in --staging.
        """
        files = {self._folder / "bundle" / name: key for name, key in self._request["references"].items()}
        if self._copier:
            for file, key in files.items():
                if not file.exists():
                    self._copier.load(key, file)
            self._copier.wait()
        if not all(file.exists() for file in files):
            why = self._copier.error if self._copier else "It is no longer on the head."
            self._status.error = f"the checkpoint to start from could not be fetched\n{why}"
        elif files:
            with tarfile.open(self._folder / ARCHIVE, "a") as archive:
                for file in files:
                    archive.add(file, str(file.relative_to(self._folder)))
                    file.unlink()

    def run(self, nodes: NodeProvider) -> bool:
        """Runs the job, collects its output and cleans up the nodes. Returns whether the job succeeded."""
        self._nodes, status = nodes, self._status
        try:
            if not status.error and self._reserve():
                self._run_nodes()
        except Unsatisfiable as error:
            status.error = str(error)
        return len(status.exited) == len(self._launch.nodes) and not any(status.exited.values())

    def finish(self) -> str:
        """Marks the store as complete. Returns the error from copying it to --staging, or ""."""
        self._status.activity, self._status.sending, self._status.finished = "", False, True
        self._publish_status()
        if not self._copier:
            return ""
        self._copier.wait()  # the status comes last, since it says that all else is there
        self._copier.save(self._folder / STATUS, self._key_of(STATUS)).result()
        return self._copier.error

    def _reserve(self) -> bool:
        """Waits for machines. Returns False if the job is stopped first."""
        while not self._read_commands():
            self._status.activity = self._nodes.reserve()
            if not self._status.activity:
                return True
            self._publish_status()
            if time.monotonic() - self._started > (timeout := self._launch.timeout or math.inf):
                raise Unsatisfiable(
                    f"the job was still {self._status.activity} at its timeout of {timeout:g} s\n"
                    "Ask for less, or give it longer with --timeout."
                )
        return False

    def _run_nodes(self) -> None:
        exits: queue.Queue[tuple[int, str]] = queue.Queue()
        threads = [in_background(self._run_node, node, exits) for node in range(len(self._launch.nodes))]
        while len(self._status.exited) < len(threads):
            self._status.sending = time.monotonic() - self._moved_at < self._launch.limits.heartbeat
            self._publish_status()
            if self._read_commands() or any(self._status.exited.values()):
                self._stopping_since = min(self._stopping_since, time.monotonic())
            with contextlib.suppress(queue.Empty):
                node, how = exits.get(timeout=self._pause(0.02, 0.2))
                self._status.exited[str(node)] = how
        for thread in threads:
            thread.join(timeout=30)

    def _run_node(self, node: int, exits: queue.Queue[tuple[int, str]]) -> None:
        name = f"dtrain-{self._launch.job_id}-{node}-{self._suffix}"
        try:
            exits.put((node, self._relay(node, name) if self._start(node, name) else ""))
        except NodeLost as error:
            exits.put((node, str(error)))
        except Exception as error:
            exits.put((node, f"could not work on {self._nodes.host(node)}: {error}"))
        with contextlib.suppress(Exception):
            self._nodes.call(node, "clear", name)

    def _start(self, node: int, name: str) -> bool:
        """Sends the archive and starts the agent. Returns False if the job is stopped first."""
        with open(self._folder / ARCHIVE, "rb") as file:
            while not self._is_stopping and (part := file.read(_PART_BYTES)):
                self._nodes.call(node, "receive", name, file.tell() - len(part), part)
        while node and not self._leader.done() and not self._is_stopping:
            time.sleep(0.01)
        if self._is_stopping:
            return False
        host, leader = self._nodes.host(node), self._leader.result() if node else ""
        lease = max(_SHORTEST_LEASE, 5 * self._launch.limits.heartbeat)
        env = {**self.env, TOKEN_VARIABLE: self._token}
        port = self._nodes.call(node, "start", name, env, _agent_command(node), host, leader, lease)
        if not node:
            self._leader.set_result(host_and_port(host, port))
        return True

    def _relay(self, node: int, name: str) -> str:
        """Relays commands and output until the agent ends. Returns how the agent failed, or ""."""
        receiver, limits = RelayReceiver(self._folder, self._note_change), self._launch.limits
        delivered, heard_at = set[str](), math.inf
        while True:
            now, commands = time.monotonic(), {*self._commands}
            if self._is_stopping:
                commands.add(STOP_FILE)
                is_frozen = now - heard_at > 2 * limits.heartbeat  # a living agent keeps writing events
                waited = now - max(self._stopping_since, self._moved_at)
                if is_frozen or waited > 2 * limits.stop_grace + _SECONDS_TO_SAVE:
                    commands.add(KILL_FILE)
            confirmed = receiver.take_confirmed()
            wait = 0.02 if receiver.is_busy else self._pause(0.1, 1)
            news = (sorted(commands - delivered), confirmed, receiver.received, wait)
            chunks, how = self._nodes.call(node, "report", name, *news)
            delivered |= commands
            heard_at = time.monotonic() if chunks else heard_at
            if receiver.is_busy or any(not chunk[1].startswith("events/") for chunk in chunks):
                self._moved_at = time.monotonic()
            receiver.receive(chunks)
            if how is not None:
                if how:
                    self._fetch_unsent_events(node, name)
                return str(how)

    def _fetch_unsent_events(self, node: int, name: str) -> None:
        """Adds a last piece with the events that a killed agent had written and not yet sent."""
        stream = f"{self._launch.attempt}-{node}-0"
        pieces = (self._store / "events" / stream).sizes()
        if rest := self._nodes.call(node, "read_events", name, stream, sum(pieces.values())):
            piece = str(segment_path(Path("events", stream), len(pieces)))
            for each, content in ((f"{STREAMS}/{stream}", b"\n"), (piece, rest)):
                (self._store / each).write(content)
                self._note_change(each)

    def _note_change(self, name: str) -> Future[None] | None:
        """Starts copying an object to --staging. Returns a future for a checkpoint, whose commit waits."""
        self._observer(name)
        copy = self._copier.save(self._folder / name, self._key_of(name)) if self._copier else None
        return copy if name.startswith(f"{CHECKPOINTS}/") else None

    def _key_of(self, name: str) -> str:
        return f"jobs/{self._request['id']}/out/{name}"

    def _read_commands(self) -> bool:
        """Reads the commands in the store, and returns whether the job has been told to stop."""
        self._commands = commands_in(self._store) + [KILL_FILE] * (self._store / KILL_FILE).exists()
        self._status.cancelled |= STOP_FILE in self._commands
        return self._status.cancelled

    @property
    def _is_stopping(self) -> bool:
        return self._stopping_since < math.inf

    def _pause(self, shortest: float, longest: float) -> float:
        return poll_interval(time.monotonic() - self._started, shortest, longest)

    def _publish_status(self) -> None:
        if (status := self._status.to_json()) != self._published:
            (self._store / STATUS).write(status)
            self._published = status


class RelayReceiver:
    """Carries out, in the job's folder, the requests of one agent's `RelayStore`."""

    def __init__(self, folder: Path, on_change: Callable[[str], Future[None] | None]) -> None:
        """`on_change` gets each changed object's name. The agent waits for any future that it returns."""
        self._folder, self._on_change = folder, on_change
        self.received: dict[str, int] = {}  # bytes, by request
        self._complete: dict[str, Future[None] | None] = {}

    @property
    def is_busy(self) -> bool:
        """Tells whether the agent is waiting for a fully received request to be confirmed."""
        return bool(self._complete)

    def take_confirmed(self) -> list[str]:
        """Returns, once each, the requests that have been carried out."""
        confirmed = [request for request, copy in self._complete.items() if not copy or copy.done()]
        for request in confirmed:
            del self._complete[request], self.received[request]
        return confirmed

    def receive(self, chunks: Iterable[node_ops.Chunk]) -> None:
        for request, name, size, data in chunks:
            if not (_OUTPUT.fullmatch(name) and is_safe_name(name) and request.isalnum()):
                raise ValueError(f"its agent sent {name!r}, which is not a name of a job's output")
            self.received[request] = self.received.get(request, 0) + len(data)
            target, draft = self._folder / name, self._folder / f"{request}.incoming"
            if size is None:
                target.unlink(missing_ok=True)
            else:
                with draft.open("ab") as file:
                    file.write(data)
                if self.received[request] < size:
                    continue
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
            self._complete[request] = self._on_change(name)


def _agent_command(node: int) -> list[str]:
    """Returns the agent's command without --leader, and with placeholders for the node's paths."""
    folder = Path(node_ops.FOLDER)
    bundle, launch, out, own = (folder / name for name in ("bundle", "launch.json", "out", "node"))
    flags = (f"--relay={folder / node_ops.RELAY}", "--every=1")
    return agent_command(node_ops.PYTHON, bundle, launch, out, own, node, *flags)
