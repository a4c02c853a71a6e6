"""The node agent. A backend starts one on each machine; from there on every job runs the same way."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..checkpoints import commit_protocol
from ..frameworks.env import Peer, RankInfo
from ..output.console import ConsolePrinter
from ..protocol.agent_args import AgentArgs
from ..protocol.events import EventWriter
from ..protocol.launch import TOKEN_VARIABLE, Launch
from ..protocol.rank_channel import SECONDS_TO_BEGIN, SECONDS_TO_SAVE
from ..setup.node_setup import NodeSetup, SetupError
from ..setup.workspace import Workspace
from ..system.log_masking import Masker
from ..system.network import ReservedPort, interface_of
from ..system.peer_connection import PeerConnection
from ..system.processes import Processes, in_background
from .checkpointing import NodeCheckpoints
from .coordinator import Coordinator
from .monitor import Monitor
from .rank_group import RankGroup
from .stop_control import StopController, Stopped

if TYPE_CHECKING:
    from ..frameworks.engines.engine import Engine
    from ..frameworks.mpi.launchers import Launcher
    from ..frameworks.mpi.world import World
    from ..output.uploader import OutputUploader

_ENGINE_GRACE = 5  # seconds, at least, to pass on the last lines of its tasks
_SECONDS_FOR_EVIDENCE = 2  # at most, that the last save is over, before the ranks are stopped


class Agent:
    def __init__(self, launch: Launch, post: AgentArgs) -> None:
        self._launch, self._post = launch, post
        self._token = os.environ.pop(TOKEN_VARIABLE, "")
        self._masker = Masker(os.environ.get(name, "") for name in launch.masked_names)
        self._mirror = _mirror_for(launch, post)
        incarnation = self._mirror.incarnation if self._mirror else 0
        echo = ConsolePrinter(post.node) if post.echo else None
        self._events = EventWriter(post.out, post.node, launch.attempt, incarnation, echo)
        self._vigil = StopController(launch, post, self._events)
        self._link: PeerConnection | None = None
        self._peers: list[Peer] = []
        self._engine: Engine | None = None
        self._world: World | None = None
        self._checkpoints: NodeCheckpoints | None = None
        self._daemon: str | None = None  # the command with which mpiexec starts its own on this node
        self._assembled = self._empty = self._released = False

    def run(self) -> int:
        self._vigil.catch_signals()
        if self._mirror:
            if (status := self._mirror.earlier_status()) is not None:
                return status
            self._mirror.start()
            if self._mirror.incarnation:
                self._events.write(
                    "warning", text=f"The platform restarted node {self._post.node}, from the top."
                )
        self._events.write("node", state="up", host=socket.gethostname(), pid=os.getpid())
        self._vigil.start_heartbeat()
        try:
            self._work()
        except OSError as error:
            self._vigil.fail_on(error)
        self._vigil.finish()
        self._vigil.check_disk()
        status = 0 if self._vigil.succeeded else 1
        sent = {"files": self._mirror.sent_files()} if self._mirror else {}
        self._events.write("node", state="ended", succeeded=self._vigil.succeeded, **sent)
        self._events.close()
        # Before the barrier, since a platform may end every node as soon as one has exited.
        if self._mirror:
            self._mirror.finish(None if self._vigil.may_restart else status)
        if self._link:
            self._link.send("done")
            self._vigil.wait(lambda: self._released)
        return status

    def _work(self) -> None:
        post = self._post
        workspace = Workspace(post.bundle, post.folder, self._launch.data)
        processes = Processes(self._events, self._masker, on_exit=self._vigil.wake)
        ranks = RankGroup(
            post.bundle, workspace, processes, self._events, self._masker, self._hear_of_failure
        )
        monitor = Monitor(self._launch, post, workspace, ranks, processes, self._events, self._masker)
        port = ReservedPort()
        try:
            monitor.start()
            link = self._join()
            prepared = self._prepare(processes, workspace)
            if self._mirror:
                self._mirror.keep_files_up(workspace.written)
            self._roll_call(link, port)
            procs = range(self._launch.nodes[post.node].procs)
            seats = [RankInfo(self._launch, self._peers, post.node, local_rank) for local_rank in procs]
            env = {**self._interface(), **prepared.env, **ranks.channel}
            if self._launch.forms_cluster:
                env.update(self._form_cluster(link, processes, prepared, workspace, env))
            if prepared.launcher:
                env = self._form_world(link, processes, prepared.launcher, env)
            tickets = self._world.tickets if self._world else {}
            self._checkpoints = NodeCheckpoints(
                self._launch,
                post,
                workspace.checkpoints,
                processes.scratch,
                ranks.started,
                link,
                self._mirror,
                self._events,
            )
            self._checkpoints.start()
            if self._released:  # before there was anyone to tell
                self._checkpoints.disconnect()
            workspace.note_start(env)
            ranks.start(prepared.python, seats, env, post.out / "results", tickets)
            self._vigil.wait_unless_stopped(lambda: bool(seats) and ranks.all_ended())
            if self._world:
                self._leave_world(link, self._world)
            if self._engine:  # all nodes hear first, or they would take the head's going for a failure
                link.send("dismiss")
                self._vigil.wait_unless_stopped(lambda: False)
        except Stopped:
            if self._link:  # first, so that all nodes act at once
                self._link.send("stop", overdue=self._vigil.overdue)
            if self._vigil.overdue:
                monitor.take_last_stacks()
            self._stop(ranks)
        finally:
            monitor.close()
            self._stop_engine()
            processes.close()
            ranks.close()
            port.release()
        if self._mirror:
            self._mirror.stop_syncing()
        has_failed = not self._vigil.succeeded
        stored = self._checkpoints.finish(job_has_failed=has_failed) if self._checkpoints else []
        # A folder of the user's that is kept in step must get them too.
        workspace.collect(
            post.out / "artifacts" / str(post.node), () if post.sync else stored, self._launch.elsewhere
        )
        if self._mirror:
            self._mirror.send_files()

    # Steps

    def _join(self) -> PeerConnection:
        post = self._post
        if post.node == 0:
            coordinator = Coordinator(self._launch, self._token)
            if post.leader:
                in_background(coordinator.listen, post.listener or socket.create_server(("", post.leader[1])))
            self._link = coordinator.own_link()
        else:
            self._vigil.wait_for_peers(self._connect, f"node {post.node} could not reach node 0")
        assert self._link
        self._vigil.link = self._link
        in_background(self._listen, self._link)
        return self._link

    def _connect(self) -> bool:
        assert self._post.leader
        try:
            link = PeerConnection(socket.create_connection(self._post.leader, timeout=5))
        except OSError:
            return False
        if link.greet(self._token, self._post.node) == 0:
            self._link = link
        else:
            link.close()
        return self._link is not None

    def _prepare(self, processes: Processes, workspace: Workspace) -> NodeSetup:
        def run(command: Sequence[str], env: Mapping[str, str]) -> int:
            process = processes.start(command, workspace.cwd, env)
            self._vigil.wait_unless_stopped(lambda: process.returncode is not None)
            return process.returncode

        preparation = NodeSetup(self._launch, self._post, workspace, self._events, run)
        try:
            preparation.carry_out()
        except SetupError as error:
            self._vigil.fail(summary=self._masker.mask(error.args[0]), hint=error.args[1])
            raise Stopped from None
        return preparation

    def _roll_call(self, link: PeerConnection, port: ReservedPort) -> None:
        self._events.write("node", state="ready")
        link.send("ready", address=link.own_address, port=port.number)
        self._vigil.wait_for_peers(lambda: bool(self._peers), "not all nodes turned up")

    def _form_cluster(
        self,
        link: PeerConnection,
        processes: Processes,
        prepared: NodeSetup,
        workspace: Workspace,
        env: dict[str, str],
    ) -> dict[str, str]:
        """Returns, once every node has joined, the variables for the driver."""
        from ..frameworks.engines.engine import Engine

        self._events.write("node", state="joining")
        engine = self._engine = Engine(self._launch, self._post.node, self._token, processes)
        self._vigil.helper = engine
        self._masker.add(engine.secret)
        variables = engine.start(prepared.python, self._peers, workspace.cwd, prepared.for_tasks(env))
        self._vigil.wait_for_peers(engine.has_joined, f"node {self._post.node} could not join the cluster")
        link.send("joined")
        self._vigil.wait_for_peers(lambda: self._assembled, "not all nodes joined the cluster")
        head = variables.get("DASK_SCHEDULER_ADDRESS") or variables.get("RAY_ADDRESS")
        self._events.write(
            "node", state="ready", scheduler=head, address=self._peers[self._post.node].address
        )
        return variables

    def _form_world(
        self, link: PeerConnection, processes: Processes, launcher: Launcher, env: dict[str, str]
    ) -> dict[str, str]:
        """Returns, once MPI has a place for each of this node's ranks, their variables."""
        from ..frameworks.mpi.world import World

        world = self._world = World(self._launch, self._post, launcher, processes, link)
        self._vigil.helper = world
        problem = f"mpiexec did not reach node {self._post.node}"
        self._vigil.wait_for_peers(lambda: self._post.node == 0 or bool(self._daemon), problem)
        env = world.start(self._peers, env, self._daemon)
        self._vigil.wait_for_peers(world.has_all_tickets, problem)
        return env

    def _leave_world(self, link: PeerConnection, world: World) -> None:
        link.send("vacated")
        self._vigil.wait_unless_stopped(lambda: self._empty)  # other nodes' ranks may still need the daemon
        world.release()
        self._vigil.wait(world.has_ended, _ENGINE_GRACE)
        if failure := world.failure():
            self._vigil.fail(**failure)

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.terminate()
            self._vigil.wait(self._engine.has_ended, max(self._launch.limits.stop_grace, _ENGINE_GRACE))

    def _interface(self) -> dict[str, str]:
        name = interface_of(self._peers[self._post.node].address)
        # Without the =, NCCL takes a prefix, so that eth1 would match eth10 too.
        return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}

    def _stop(self, ranks: RankGroup) -> None:
        if self._checkpoints:
            self._let_a_save_end(self._checkpoints, ranks)
        ranks.terminate()
        if not self._vigil.wait(ranks.all_ended, self._launch.limits.stop_grace):
            self._let_results_be_saved(ranks)
            ranks.kill()
            self._vigil.wait(ranks.all_ended, self._launch.limits.stop_grace)
        if self._link and self._world:  # its end would cut short the grace of other nodes' ranks
            self._world.mute()
            self._link.send("vacated")
            self._vigil.wait(lambda: self._empty or self._released, self._launch.limits.stop_grace)

    def _let_results_be_saved(self, ranks: RankGroup) -> None:
        if not ranks.is_saving() and ranks.ask_to_save():
            self._vigil.wait(lambda: ranks.is_saving() or ranks.all_ended(), SECONDS_TO_BEGIN)
        if ranks.is_saving():
            self._events.write("node", state="saving")
            self._vigil.wait(lambda: not ranks.is_saving(), SECONDS_TO_SAVE)
            self._vigil.wait(ranks.all_ended, SECONDS_TO_BEGIN)

    def _let_a_save_end(self, checkpoints: NodeCheckpoints, ranks: RankGroup) -> None:
        """Waits a little before SIGTERM, which would cut it short."""
        to_close = self._launch.limits.stop_grace / 4
        to_prove = min(_SECONDS_FOR_EVIDENCE, to_close)
        self._vigil.wait(lambda: ranks.all_ended() or checkpoints.is_between_saves(patient=True), to_prove)
        self._vigil.wait(lambda: ranks.all_ended() or checkpoints.is_between_saves(patient=False), to_close)
        checkpoints.note_sigterm()

    # News, from other threads

    def _listen(self, link: PeerConnection) -> None:
        for message in link.messages(self._launch.limits.heartbeat):
            if message["kind"] == "roster":
                self._peers = [Peer(**peer) for peer in message["peers"]]
            elif message["kind"] == "assembled":
                self._assembled = True
            elif message["kind"] == "daemon":
                self._daemon = message["command"]
            elif message["kind"] == "empty":
                self._empty = True
            elif message["kind"] in commit_protocol.TO_AGENT and self._checkpoints:
                self._checkpoints.hear(message)
            elif message["kind"] in ("ping", "answered"):
                self._vigil.hear(message["kind"])
            elif message["kind"] == "release":
                break
            elif "lost" in message:
                self._vigil.lose(message["lost"], message["fate"])
            elif message["kind"] == "stop":
                self._vigil.overdue |= message.get("overdue", False)
                self._vigil.halt(succeeded=message.get("dismissed", False))
            self._vigil.wake()
        else:
            # Across a partition each side loses the other, and node 0's word counts for more.
            self._vigil.lose(0, link.fate, echo=link.fell_silent)
        self._released = True
        if self._checkpoints:
            self._checkpoints.disconnect()
        self._vigil.wake()

    def _hear_of_failure(self, **failure: Any) -> None:
        if self._checkpoints:
            self._checkpoints.note_failure(failure)
        self._vigil.fail(**failure)


def _mirror_for(launch: Launch, post: AgentArgs) -> OutputUploader | None:
    if post.mirror is None:
        return None
    from ..output.uploader import OutputUploader

    return OutputUploader(post.out, post.mirror, post.node, post.every, post.sync, launch.attempt)
