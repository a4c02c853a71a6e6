"""Drives a node's `Committer` while the ranks run. All threads and waits for checkpoints are here."""

from __future__ import annotations

import contextlib
import queue
import select
import time
from collections.abc import Callable, Mapping
from subprocess import Popen
from typing import TYPE_CHECKING, Any

from ..checkpoints.committer import Committer
from ..checkpoints.evidence import Candidate
from ..checkpoints.exit_check import ExitCheck
from ..checkpoints.node_store import NodeCheckpointStore
from ..checkpoints.saves import Saves
from ..protocol.launch import CHECKPOINTS
from ..protocol.rank_channel import CHECKPOINT_SOCKET, CHECKPOINTS_IN_USE, RANKS_STOPPING
from ..system.peer_connection import Message, PeerConnection
from ..system.processes import in_background
from .context import NodeContext
from .rank_group import RankChannelServer

if TYPE_CHECKING:
    from ..output.uploader import OutputUploader

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25  # seconds between two scans
_CORE_SHARE = 0.05  # the most of a core that scanning may take
# Seconds:
_FOR_A_COPY = 0.1  # how long a step waits for a copy, so that the next save doesn't spoil it
_FOR_OTHER_RANKS = 10  # how long a rank waits at a block for other ranks to leave the previous block
_AFTER_AN_ERROR = 30
_UNTIL_WARNING = 600  # how long changes may stay uncommitted before the user is warned


class NodeCheckpoints:
    def __init__(
        self,
        context: NodeContext,
        ranks: Mapping[int, Popen[bytes]],
        coordinator: PeerConnection,
        uploader: OutputUploader | None,
    ) -> None:
        launch, args, scratch = context.launch, context.args, context.processes.scratch
        node, nodes, folder = args.node, len(launch.nodes), context.workspace.checkpoints
        self._in_use, self._stopping = scratch / CHECKPOINTS_IN_USE, scratch / RANKS_STOPPING
        self._coordinator, self._serves = coordinator, launch.serves(node)
        self._workers = [each for each in range(nodes) if not launch.serves(each)]
        path, packed = args.out / CHECKPOINTS / f"{launch.attempt}-{node}", args.bundle / CHECKPOINTS
        store = self._store = NodeCheckpointStore(path, node, folder, packed, args.folder / "candidates")
        self._own = [name for name, each in store.inherited.items() if each.node % nodes == node]
        saves = Saves(launch.ranks_of(node), launch.world_size, self._own)
        if launch.spawns_ranks:  # assume two on each node, until the ranks report their number
            saves.ranks, saves.world_size = range(2 * node, 2 * node + 2), 2 * nodes
        exit_check = self._exit_check = ExitCheck(ranks)
        deliver = uploader.send_checkpoints if uploader else lambda: None
        self._committer = Committer(store, saves, exit_check, coordinator.send, deliver, context.events.warn)
        self._evidence = self._committer.evidence
        self._changes = self._committer.lock  # notified whenever a wait's condition may have changed
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._tried: Candidate | None = None  # the last candidate whose copy a training step requested
        self._acknowledged = self._blocks_left = 0
        self._is_connected, self._is_stopping = True, False
        self._gave_up: set[int] = set()  # ranks whose last wait for the others timed out
        self._server = RankChannelServer(scratch / CHECKPOINT_SOCKET, self._answer)

    # Called by the agent

    def start(self) -> None:
        self._thread = in_background(self._run)
        in_background(self._collect_events)

    def receive(self, message: Message) -> None:
        self._messages.put(message)

    def disconnect(self) -> None:
        """Ends all waits for the coordinator."""
        with self._changes:
            self._is_connected = False
            self._changes.notify_all()

    def note_failure(self, rank: int | None, called_exit: bool) -> None:
        self._committer.note_failure(rank, called_exit)

    def is_between_saves(self, *, patient: bool) -> bool:
        """Tells whether no save is in progress. Unless `patient`, having no open file or block is enough."""
        with self._changes:
            self._is_stopping = True
            self._changes.notify_all()
            current = self._committer.scan(find_writers=self._store.folder.exists())
            is_settled = not patient or current is self._evidence.committed or bool(current.spans)
            return is_settled and not self._committer.writing and not self._evidence.is_in_block

    def note_sigterm(self) -> None:
        """Records the folder just before SIGTERM. Later writes are judged by how the ranks end."""
        with contextlib.suppress(OSError):
            self._stopping.touch()
        with self._changes:
            self._committer.scan(find_writers=self._store.folder.exists())
            self._exit_check.note_sigterm(self._evidence, is_writing=bool(self._committer.writing))

    def finish(self, *, job_has_failed: bool) -> list[str]:
        """Commits what is left, once all processes have ended. Returns the names of the stored files."""
        self._server.close()
        if self._store.in_use or self._store.folder.exists():
            self._await_commit()
        self._messages.put({"kind": "end"})
        self._thread.join()
        if job_has_failed:
            return self._committer.finish(self._workers)
        return self._committer.finish([], is_dismissed=self._serves)

    # Called for the ranks' requests, each in its own thread

    def _answer(self, request: dict[str, Any]) -> None:
        if request["kind"] == "enter":
            self._await_other_ranks(request["rank"])
        self._committer.handle(request, time.monotonic)
        if request["kind"] == "leave":
            self._await_commit(only_copy=not request["waits"])
        elif request["kind"] == "step":
            self._await_copy()

    def _await_other_ranks(self, rank: int) -> None:
        """Holds back a rank that would overwrite its part of a save that other ranks are still writing."""

        def may_go_on() -> bool:
            evidence = self._evidence
            if self._is_stopping or self._blocks_left >= evidence.blocks.get(rank, 0):
                return True
            # The other ranks may use no blocks at all. A commit then shows that they are not saving.
            return (
                not self._blocks_left and evidence.current is evidence.committed and evidence.current.id > 0
            )

        if self._wait(may_go_on, 0 if rank in self._gave_up else _FOR_OTHER_RANKS):
            self._gave_up.discard(rank)
        elif rank not in self._gave_up:
            self._gave_up.add(rank)
            self._coordinator.send("gave_up")
            self._wait(may_go_on, _LONGEST_PAUSE)

    def _await_commit(self, *, only_copy: bool = False) -> None:
        """Waits until everything that the evidence so far allows has been committed, or only copied."""
        message: Message = {"kind": "copy_now"}
        self._messages.put(message)
        self._wait(lambda: "number" in message and (only_copy or self._acknowledged >= message["number"]))

    def _await_copy(self) -> None:
        current = self._evidence.current
        if not current.part and current is not self._tried:
            self._tried = current
            self._messages.put(message := {"kind": "copy_now"})
            self._wait(lambda: "number" in message, _FOR_A_COPY)
        else:
            self._messages.put({"kind": "scan"})

    def _wait(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        with self._changes:
            return self._changes.wait_for(lambda: condition() or not self._is_connected, seconds)

    # In the background

    def _run(self) -> None:
        try:
            self._loop()
        finally:  # or the ranks would wait for ever
            self.disconnect()

    def _loop(self) -> None:
        committer, seen, pause = self._committer, self._evidence.current, 0.0
        seen_at = not_before = committed_at = time.monotonic()
        committed = seen
        committer.note_inherited(self._own)
        while (messages := self._next_messages(pause))[-1:] != [{"kind": "end"}]:
            errors, cpu_time = committer.errors, time.thread_time()
            for message in messages:
                self._handle_message(message)
            current, now = committer.scan(), time.monotonic()
            cost = time.thread_time() - cpu_time
            if current is not seen:
                seen, seen_at = current, now
            copy_requests = [message for message in messages if message["kind"] == "copy_now"]
            is_due = now >= max(seen_at + _SHORTEST_PAUSE, not_before) or not current.id
            if not current.part and (copy_requests or is_due):
                committer.take(current)
                # If a job saves continuously, copy for at most half of the time.
                not_before = 2 * time.monotonic() - now + _AFTER_AN_ERROR * (committer.errors > errors)
            committer.send_summary(even_if_same=bool(copy_requests))
            with self._changes:
                for message in copy_requests:
                    message["number"] = committer.summaries
                self._changes.notify_all()
            if current is committed or committed is not self._evidence.committed:
                committed, committed_at = self._evidence.committed, now
            elif now - committed_at > _UNTIL_WARNING:
                self._warn_of_delay()
            pause = max(_SHORTEST_PAUSE, min((now - seen_at) / 5, _LONGEST_PAUSE), cost / _CORE_SHARE)

    def _next_messages(self, pause: float) -> list[Message]:
        messages: list[Message] = []
        with contextlib.suppress(queue.Empty):
            while not messages or messages[-1]["kind"] != "end":
                messages.append(self._messages.get(timeout=0 if messages else pause))
        return messages

    def _handle_message(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "commit":
            self._committer.commit(message)
        elif kind == "verdict":
            self._committer.apply_verdict(message)
        elif kind == "begun" and not self._serves:
            with contextlib.suppress(OSError):  # the job has ended
                self._in_use.touch()
            self._committer.note_begun([])
        with self._changes:
            if kind == "ack":
                self._acknowledged = message["number"]
            elif kind == "blocks":
                self._blocks_left = message["left"]
            elif kind == "excuse_absent":
                self._evidence.excuse_absent_ranks()

    def _warn_of_delay(self) -> None:
        why = "".join(f"{name} stays open" for name in self._committer.writing[:1]) or (
            "nothing shows that its save is over. Save inside `with dtrain.checkpoint():` on every rank"
        )
        self._committer.warn_once(f"has committed no checkpoint for {_UNTIL_WARNING // 60} min: {why}")

    def _collect_events(self) -> None:
        events, was_quiet = self._committer.file_events, True
        while (descriptor := events.descriptor) >= 0:
            with contextlib.suppress(OSError, ValueError):  # the descriptor has just been closed
                select.select([descriptor], [], [], 1)
            has_events = events.collect()
            if has_events and was_quiet:
                self._messages.put({"kind": "scan"})
            was_quiet = not has_events
            time.sleep(0.001)
