"""Simulates a job's checkpoints in one process, with the real committers but no threads or clock."""

import json
import os
from collections import deque
from functools import partial
from types import SimpleNamespace

from jupyter_dtrain.runtime.checkpoints.commit_protocol import CommitCoordinator
from jupyter_dtrain.runtime.checkpoints.committer import Committer
from jupyter_dtrain.runtime.checkpoints.exit_check import ExitCheck
from jupyter_dtrain.runtime.checkpoints.node_store import NodeCheckpointStore
from jupyter_dtrain.runtime.checkpoints.saves import Saves
from jupyter_dtrain.runtime.checkpoints.store import CheckpointStore


class Node:
    def __init__(self, job, number, procs, world_size):
        self.folder = job.root / f"node-{number}" / "checkpoints"
        self.folder.mkdir(parents=True)
        self.inbox, self.outbox = deque(), deque()
        ranks = range(number * procs, (number + 1) * procs)
        self.ranks = {rank: SimpleNamespace(pid=os.getpid(), returncode=None) for rank in ranks}
        self.exit_check = ExitCheck(self.ranks)
        node_store = job.store / f"0-{number}"
        store = NodeCheckpointStore(
            node_store, number, self.folder, job.root / "no-bundle", self.folder.with_name("copies")
        )
        send = partial(_enqueue, self.outbox)
        self.committer = Committer(
            store, Saves(ranks, world_size), self.exit_check, send, lambda: None, _fail
        )

    def scan(self):
        self.committer.take(self.committer.scan())
        self.committer.send_summary()

    def handle_next_message(self):
        message = self.inbox.popleft()
        if message["kind"] == "commit":
            self.committer.commit(message)
        elif message["kind"] == "verdict":
            self.committer.apply_verdict(message)
        elif message["kind"] == "begun":
            self.committer.note_begun([])


class Job:
    def __init__(self, root, nodes=1, procs=1):
        self.root, self.store, self.procs = root, root / "store", procs
        self.nodes = [Node(self, number, procs, nodes * procs) for number in range(nodes)]
        self.commits = CommitCoordinator(range(nodes), self._send)

    def node_of(self, rank):
        return self.nodes[rank // self.procs]

    def write(self, rank, name, text):
        path = self.node_of(rank).folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(text))

    def ask(self, rank, kind, **fields):
        self.node_of(rank).committer.handle({"kind": kind, "rank": rank, **fields}, now=lambda: 0)

    def step(self, rank, value, counter="loss", **fields):
        fields = {"is_reported": counter == "loss", "is_saving": False, "deadline": 1, **fields}
        self.ask(rank, "step", counter=counter, value=value, **fields)

    def moves(self):
        """Returns what the agents and the network could do next, one thing at a time."""
        moves = [node.handle_next_message for node in self.nodes if node.inbox]
        return moves + [
            partial(self._receive, number) for number, node in enumerate(self.nodes) if node.outbox
        ]

    def settle(self):
        """Scans every node's folder, and delivers messages until none is left."""
        for node in self.nodes:
            node.scan()
        while moves := self.moves():
            moves[0]()

    def sigterm(self, node):
        node.committer.scan(find_writers=True)
        node.exit_check.note_sigterm(node.committer.evidence, is_writing=bool(node.committer.writing))

    def end(self, rank, code, error=None):
        node = self.node_of(rank)
        node.ranks[rank].returncode = code
        if error:
            node.committer.note_failure(rank, called_exit=error == "SystemExit")

    def finish(self, nodes=None, failed=True):
        for node in self.nodes if nodes is None else nodes:
            node.committer.finish(list(range(len(self.nodes))) if failed else [])

    def close(self):
        for node in self.nodes:
            node.committer.file_events.close()

    def checkpoint(self):
        """Returns the files that a retry would find if all nodes vanished now, as text by name."""
        newest = next(CheckpointStore.at(self.store).checkpoints(), None)
        return (
            {name: (self.store / path).read_text() for name, path in newest.sources.items()} if newest else {}
        )

    def _send(self, node, kind, **fields):
        _enqueue(self.nodes[node].inbox, kind, **fields)

    def _receive(self, number):
        self.commits.receive(number, self.nodes[number].outbox.popleft())


def _enqueue(box, kind, **fields):
    box.append(json.loads(json.dumps({"kind": kind, **fields})))


def _fail(warning):
    raise AssertionError(warning)
