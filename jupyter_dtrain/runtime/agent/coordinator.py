"""Runs on node 0: holds the start barrier, relays the order to stop, and holds the final barrier.

agent → coordinator    ready(address, port), joined, daemon(node, command), ranks_ended, stop(overdue),
                       dismiss, done, probe, pong
coordinator → agent    peers(peers), cluster_formed, daemon(command), all_ranks_ended, release, ping,
                       stop(overdue | dismissed | lost, reason, silent), answered,
                       unanswered(lost, reason, silent)

The coordinator also carries the messages of `checkpoints/commit_protocol.py`.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Collection
from typing import Any

from ..checkpoints import commit_protocol
from ..protocol.launch import Launch
from ..system.peer_connection import Message, PeerConnection
from ..system.processes import accept_forever, in_background


class Coordinator:
    def __init__(self, launch: Launch, token: str) -> None:
        self._launch, self._token = launch, token
        self._all_nodes = set(range(len(launch.nodes)))
        self._lock = threading.Lock()
        self._connections: dict[int, PeerConnection] = {}
        self._peers: dict[int, Message] = {}
        self._disks: dict[int, object] = {}
        self._joined: set[int] = set()  # nodes that have joined the Ray or Dask cluster
        self._ranks_ended: set[int] = set()
        self._done: set[int] = set()
        self._stopping = self._all_ranks_ended = False
        self._commits = commit_protocol.CommitCoordinator(self._all_nodes, self._send)
        self._prober = Prober(self._send)

    def local_connection(self) -> PeerConnection:
        """Returns the connection for node 0's own agent."""
        ours, theirs = socket.socketpair()
        in_background(self._serve, 0, PeerConnection(ours))
        return PeerConnection(theirs)

    def listen(self, listener: socket.socket) -> None:
        accept_forever(listener, self._authenticate)

    def _authenticate(self, accepted: socket.socket) -> None:
        connection = PeerConnection(accepted)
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
                loss = {"lost": node, "reason": connection.close_reason, "silent": connection.fell_silent}
                self._prober.note_lost(loss)
                self._stop(**loss)
                self._finish(node)

    def _receive(self, node: int, message: Message) -> None:
        if message["kind"] == "ready":
            self._peers[node] = {"address": message["address"], "port": message["port"]}
            self._disks[node] = message.get("disks")
            if self._peers.keys() == self._all_nodes:
                if len(self._all_nodes) > 1:  # use the address at which node 0's peers reached it
                    self._peers[0]["address"] = self._connections[1].own_address
                peers, disks = ([each[node] for node in sorted(each)] for each in (self._peers, self._disks))
                self._broadcast("peers", peers=peers, disks=disks)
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
            # Stays false while a node is missing, so that a node that connects late is told too.
            self._all_ranks_ended = self._connections.keys() == self._all_nodes
            self._broadcast("all_ranks_ended")

    def _finish(self, node: int) -> None:
        self._commits.receive(node, {"kind": "left"})
        self._note_ranks_ended(node)
        self._done.add(node)
        # After a stop, don't wait for nodes that never connected.
        waited_for = (set(self._connections) if self._stopping else self._all_nodes) - self._done
        if not waited_for:
            self._broadcast("release")
        elif all(self._launch.serves(other) for other in waited_for):
            self._stop(dismissed=True)

    def _send(self, node: int, kind: str, **fields: Any) -> None:
        self._connections[node].send(kind, **fields)

    def _broadcast(self, kind: str, **fields: Any) -> None:
        # Tell node 0 last, since it may exit at once and end this thread.
        for node in sorted(self._connections, reverse=True):
            self._connections[node].send(kind, **fields)


class Prober:
    """Finds out whether all nodes still answer after a failure, since a lost peer can cause any error.

    A probe makes it ping every node. A node that never answers counts as lost at the heartbeat limit.
    """

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._askers: set[int] = set()  # nodes that wait for the present round of pings
        self._next_askers: set[int] = set()  # nodes whose failures came after the present round began
        self._unanswered: set[int] = set()
        self._loss: dict[str, object] = {}

    def receive(self, node: int, kind: str, working: Collection[int]) -> None:
        """Handles one message. `working` are the nodes that have connected and are not done."""
        if kind == "probe":
            self._next_askers.add(node)
        else:
            self._unanswered.discard(node)
        self._advance(working)

    def note_lost(self, loss: dict[str, object]) -> None:
        self._loss = self._loss or loss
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
