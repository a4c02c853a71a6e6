"""Starts, watches and stops a node's ranks together, and decides how each one ended."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..changes.summary import Summary
from ..frameworks.env import RankInfo, rank_variables
from ..protocol.events import SECONDARY
from ..protocol.launch import FINISHED
from ..protocol.rank_channel import (
    CHANNEL_VARIABLE,
    LAST_CHANCE,
    LONGEST_REPORT,
    REPEATS_VARIABLE,
    STOPPING,
    SaverFiles,
)
from ..system import machine
from ..system.processes import in_background, send_signal
from .context import NodeContext

if TYPE_CHECKING:
    from ..frameworks.mpi.world import MpiSlot

_MOST_NAMES = 200  # the most variables that a results event lists
_LONGEST = {"name": 100, "reason": 500}  # characters, in a split event


class RankGroup:
    def __init__(self, context: NodeContext, on_failure: Callable[..., None]) -> None:
        self._bundle, self._results = context.args.bundle, context.args.out / "results"
        self._workspace, self._processes = context.workspace, context.processes
        self._events, self._masker, self._on_failure = context.events, context.masker, on_failure
        self._server = RankChannelServer(self._processes.scratch / "channel", self._receive)
        self.channel = {CHANNEL_VARIABLE: str(self._server.path)}  # for every process that may report
        self.started: dict[int, subprocess.Popen[bytes]] = {}  # by rank, including those that have ended
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._slots: Mapping[int, MpiSlot] = {}
        self._revoked: set[int] = set()
        self._failed: set[int] = set()
        self._stopping = False
        self._memory_kills = machine.out_of_memory_kills()

    def start(
        self, python: str, infos: Sequence[RankInfo], env: Mapping[str, str], slots: Mapping[int, MpiSlot]
    ) -> None:
        self._slots = slots
        for info in infos:
            slot = slots.get(info.rank)
            own = {**env, **(slot.env if slot else {}), **rank_variables(info)}
            root, cwd = str(self._workspace.root), str(self._workspace.cwd)
            if repeats := info.launch.distributed and info.rank > 0:
                in_copy = functools.partial(self._workspace.in_copy, info.rank)
                own = {**{name: in_copy(value) for name, value in own.items()}, REPEATS_VARIABLE: "1"}
                root, cwd = in_copy(root), in_copy(cwd)
            paths = (self._bundle, root, self._results, self._crash_dump(info.rank))
            command = [python, str(self._bundle / "lib"), "rank", *map(str, paths)]
            process = self.started[info.rank] = self._running[info.rank] = self._processes.start(
                command, Path(cwd), own, info.rank, slot.descriptors if slot else (), is_muted=repeats
            )
            if slot:
                in_background(self._stop_if_revoked, slot, info.rank, process)
            self._events.write("rank", rank=info.rank, state="running", pid=process.pid)

    def all_ended(self) -> bool:
        for rank, process in list(self._running.items()):
            if process.returncode is not None:
                del self._running[rank]
                state = self._final_state(rank, process.returncode)
                if rank == 0:
                    self._report_results()
                self._events.write("rank", rank=rank, state=state)
                if state == "succeeded" and self._slots:
                    self._slots[rank].release()
        return not self._running

    def pids(self) -> dict[int, int]:
        """Returns the pid of each running rank. Safe to call from any thread."""
        return {rank: each.pid for rank, each in self.started.copy().items() if each.returncode is None}

    def terminate(self) -> None:
        self.all_ended()  # so that a rank that is already dead does not count as stopped
        self._stopping = True
        for rank, process in self._running.items():
            if rank not in self._failed:  # a failed rank is exiting, and may still have files to flush
                self._stop(rank, process)

    def ask_to_save(self) -> bool:
        """Gives each rank a last chance to save its results. Returns whether any rank was listening."""
        return sum(self._saver_of(rank).ask(LAST_CHANCE) for rank in self._running) > 0

    def is_saving(self) -> bool:
        return not self.all_ended() and any(self._saver_of(rank).busy.exists() for rank in self._running)

    def kill(self) -> None:
        for process in self._running.values():
            send_signal(process, signal.SIGKILL)

    def close(self) -> None:
        self._server.close()

    def _stop_if_revoked(self, slot: MpiSlot, rank: int, process: subprocess.Popen[bytes]) -> None:
        """Stops a rank whose slot is revoked. MPICH's abort expects the launcher to end the ranks."""
        for descriptor in slot.descriptors:
            os.close(descriptor)
        slot.revoked.wait()
        if process.returncode is None and not self._stopping and rank not in self._failed:
            self._revoked.add(rank)
            self._stop(rank, process)

    def _stop(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        send_signal(process, signal.SIGTERM)
        self._saver_of(rank).ask(STOPPING)

    def _saver_of(self, rank: int) -> SaverFiles:
        return SaverFiles.beside(self._crash_dump(rank))

    def _final_state(self, rank: int, code: int) -> str:
        if rank in self._failed:
            return "failed"
        if self._stopping:
            return "stopped"
        if rank in self._revoked and code in (0, -signal.SIGTERM):  # Hydra itself may still exit with 0
            from ..frameworks.mpi.world import ENDED_BY_MPI

            self._on_failure(
                summary=ENDED_BY_MPI, hint="The log may say which.", probe=True, **{SECONDARY: True}
            )
            return "stopped"
        dump = self._crash_dump(rank)
        crash = dump.read_text(errors="replace") if dump.exists() else ""
        if code == 0 and self._slots and not crash.startswith(FINISHED):  # MPICH's other ranks would hang
            summary = f"rank {rank} exited before the end of its code, as by os._exit"
            self._on_failure(rank=rank, summary=summary, hint="Under MPI, end a rank with sys.exit.")
            return "failed"
        if code == 0:
            return "succeeded"
        from ..diagnostics.failures import FailureDescriber, may_explain_itself

        if crash.startswith(FINISHED) and -code in (signal.SIGABRT, signal.SIGSEGV):
            # Gloo's threads sometimes abort as Python exits, if the process group was left open.
            name = signal.Signals(-code).name
            self._events.warn(f"Rank {rank} finished, and then crashed on exit ({name}).")
            return "succeeded"
        self._log_last_lines(rank)
        out_of_memory = machine.out_of_memory_kills() > self._memory_kills
        describer = FailureDescriber(self._bundle, self._workspace.root, self._masker)
        output = self._processes.last_output(self.started[rank]) if may_explain_itself(code) else ""
        failure = describer.death(rank, code, crash, out_of_memory, output)
        if self._slots and code > 0:  # MPI ends a rank with an error code when its peer has gone
            failure[SECONDARY] = True
        self._on_failure(rank=rank, **failure)
        return "failed"

    def _log_last_lines(self, rank: int) -> None:
        """Logs the end of a muted rank's output, which may say why it died."""
        from ..diagnostics.error_patterns import last_lines

        process, muted = self.started[rank], self._processes.muted
        lines = last_lines(self._processes.last_output(process)) if process in muted else []
        if lines and process in muted:  # the wait for its output may have unmuted it
            self._events.write("log", rank=rank, text="\n".join([*lines, ""]))

    def _receive(self, message: dict[str, Any]) -> None:
        kind = message.pop("kind")
        if kind == "failure":
            self._failed.add(message["rank"])
            self._on_failure(**self._add_child_output(message))
            return
        if kind == "metrics":
            message["values"] = {self._masker.mask(name): value for name, value in message["values"].items()}
            if renamed := message.get("renamed"):
                message["renamed"] = {self._masker.mask(a): self._masker.mask(b) for a, b in renamed.items()}
        elif kind == "split":  # masked before it is cut, so that no part of a secret stays
            message.update({key: self._masker.mask(message[key])[:most] for key, most in _LONGEST.items()})
        self._events.write(kind, **message)

    def _add_child_output(self, failure: dict[str, Any]) -> dict[str, Any]:
        from ..diagnostics.failures import explained_by, has_crashed_child

        if not has_crashed_child(failure) or not (process := self.started.get(failure["rank"])):
            return failure
        return explained_by(self._processes.last_output(process), failure, failure["rank"])

    def _report_results(self) -> None:
        if summary := Summary.read(self._results):
            problems = {name: self._masker.mask(text) for name, text in summary.problems.items()}
            kept = [self._masker.mask(name) for name in summary.changed if name not in problems]
            self._events.write("results", problems=problems, kept=kept[:_MOST_NAMES])

    def _crash_dump(self, rank: int) -> Path:
        return self._processes.scratch / f"crash-{rank}"


class RankChannelServer:
    """Receives ranks' reports on a Unix socket. `protocol/rank_channel.py` is the other end."""

    def __init__(self, path: Path, handle: Callable[[dict[str, Any]], None]) -> None:
        self.path, self._handle = path, handle
        self._readers: list[threading.Thread] = []
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=128)
        in_background(self._accept)

    def close(self) -> None:
        """Handles the last reports of the processes that have ended, and closes the socket."""
        for reader in self._readers:
            reader.join(timeout=5)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                reader = in_background(self._read, self._listener.accept()[0])
                self._readers = [*(other for other in self._readers if other.is_alive()), reader]

    def _read(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            while line := lines.readline(LONGEST_REPORT):
                try:
                    message = json.loads(line)
                    kind = message["kind"]
                except (ValueError, TypeError):  # the line was too long, or its sender died
                    continue
                if kind == "flush":
                    connection.sendall(b"\n")
                else:
                    self._handle(message)
