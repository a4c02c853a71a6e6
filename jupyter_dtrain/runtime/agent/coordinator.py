"""Node 0's second job: it takes the roll call, spreads the word to stop, and holds the final barrier.

agent → coordinator    ready(address, port), joined, daemon(node, command), stop, vacated, dismiss, done
coordinator → agent    roster(peers), assembled, daemon(command), stop(lost, fate | dismissed), empty, release

It also leads the `checkpoints.agreement` and the `probes`.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Collection
from typing import Any

from ..checkpoints import commit_protocol
from ..protocol.launch import Launch
from ..system.peer_connection import Message, PeerConnection
from ..system.processes import in_background


class Coordinator:
    def __init__(self, launch: Launch, token: str) -> None:
        self._launch, self._token = launch, token
        self._all_nodes = set(range(len(launch.nodes)))
        self._lock = threading.Lock()
        self._connections: dict[int, PeerConnection] = {}
        self._peers: dict[int, Message] = {}
        self._joined: set[int] = set()  # the cluster of Ray or Dask
        self._ranks_ended: set[int] = set()  # their ranks have ended
        self._done: set[int] = set()
        self._stopping = self._all_ranks_ended = False
        self._commits = commit_protocol.CommitCoordinator(self._all_nodes, self._send)
        self._prober = Prober(self._send)

    def local_connection(self) -> PeerConnection:
        """The connection for node 0's own agent."""
        ours, theirs = socket.socketpair()
        in_background(self._serve, 0, PeerConnection(ours))
        return PeerConnection(theirs)

    def listen(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(self._authenticate, PeerConnection(listener.accept()[0]))

    def _authenticate(self, connection: PeerConnection) -> None:
        node = connection.authenticate(self._token, 0)
        if node is not None and node in self._all_nodes:
            self._serve(node, connection)
        connection.close()

    def _serve(self, node: int, connection: PeerConnection) -> None:
        with self._lock:
            if node in self._connections:  # restarted by the platform; its ranks can't rejoin their group
                connection.send("stop")
                connection.send("release")
                return
            self._connections[node] = connection
            if self._stopping:
                connection.send("stop")
        for message in connection.messages(self._launch.limits.heartbeat):
            with self._lock:
                self._receive(node, message)
        with self._lock:
            if node not in self._done:
                self._prober.note_lost(node, connection.close_reason)
                self._stop(lost=node, reason=connection.close_reason)
                self._finish(node)

    def _receive(self, node: int, message: Message) -> None:
        if message["kind"] == "ready":
            self._peers[node] = {"address": message["address"], "port": message["port"]}
            if self._peers.keys() == self._all_nodes:
                if len(self._all_nodes) > 1:  # node 0 is to be found where its peers found it
                    self._peers[0]["address"] = self._connections[1].own_address
                self._broadcast("peers", peers=[self._peers[index] for index in sorted(self._peers)])
        elif message["kind"] == "joined":
            self._joined.add(node)
            if self._joined == self._all_nodes:
                self._broadcast("cluster_formed")
        elif message["kind"] == "daemon" and node == 0:
            self._send(message["node"], "daemon", command=message["command"])
        elif message["kind"] in commit_protocol.TO_COORDINATOR:
            self._commits.receive(node, message)
        elif message["kind"] in ("probe", "pong"):
            self._prober.receive(node, message["kind"], self._connections.keys() - self._done)
        elif message["kind"] == "ranks_ended":
            self._note_ranks_ended(node)
        elif message["kind"] == "stop":
            self._stop(overdue=message["overdue"])
        elif message["kind"] == "dismiss":
            self._stop(dismissed=True)
        elif message["kind"] == "done":
            self._finish(node)

    def _stop(self, **reason: Any) -> None:
        if not self._stopping:
            self._stopping = True
            self._broadcast("stop", **reason)

    def _note_ranks_ended(self, node: int) -> None:
        self._ranks_ended.add(node)
        if not self._all_ranks_ended and self._ranks_ended >= self._connections.keys():
            self._all_ranks_ended = (
                self._connections.keys() == self._all_nodes
            )  # or a latecomer would never hear
            self._broadcast("all_ranks_ended")

    def _finish(self, node: int) -> None:
        self._commits.receive(node, {"kind": "left"})
        self._note_ranks_ended(node)
        self._done.add(node)
        # After a stop, nodes that never turned up are not waited for.
        waited_for = (set(self._connections) if self._stopping else self._all_nodes) - self._done
        if not waited_for:
            self._broadcast("release")
        elif all(self._launch.serves(other) for other in waited_for):
            self._stop(dismissed=True)

    def _send(self, node: int, kind: str, **fields: Any) -> None:
        self._connections[node].send(kind, **fields)

    def _broadcast(self, kind: str, **fields: Any) -> None:
        # Node 0 last: it may exit as soon as it hears, and this thread with it.
        for node in sorted(self._connections, reverse=True):
            self._connections[node].send(kind, **fields)


class Prober:
    """Pings the nodes on the coordinator's behalf. A node that gives no answer ends as a lost one."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._askers: set[int] = set()  # of the pings that are out
        self._next_askers: set[int] = set()  # their failures are newer than those pings
        self._unanswered: set[int] = set()
        self._loss: dict[str, object] = {}

    def receive(self, node: int, kind: str, working: Collection[int]) -> None:
        """Handles one message. `working` are the nodes that have connected and are not done."""
        if kind == "probe":
            self._next_askers.add(node)
        else:
            self._unanswered.discard(node)
        self._advance(working)

    def note_lost(self, node: int, reason: str) -> None:
        self._loss = self._loss or {"lost": node, "reason": reason}
        self._advance(())

    def _advance(self, working: Collection[int]) -> None:
        if self._loss:
            for asker in self._askers | self._next_askers:
                self._send(asker, "unanswered", **self._loss)
            self._askers, self._next_askers = set(), set()
        elif self._unanswered.isdisjoint(working):
            for asker in self._askers:
                self._send(asker, "answered")
            self._askers, self._next_askers = self._next_askers, set()
            self._unanswered = set(working) if self._askers else set()
            for node in self._unanswered:
                self._send(node, "ping")
