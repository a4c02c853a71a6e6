"""Runs one node's part of a job. A backend starts an agent on each node; the rest is the same everywhere."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..checkpoints import commit_protocol
from ..frameworks.env import Peer, RankInfo
from ..output.console import ConsolePrinter
from ..protocol import disks
from ..protocol.agent_args import AgentArgs
from ..protocol.events import EventWriter
from ..protocol.launch import IDENTITY_VARIABLE, TOKEN_VARIABLE, Launch
from ..protocol.rank_channel import SECONDS_TO_BEGIN, SECONDS_TO_SAVE
from ..setup.node_setup import NodeSetup, SetupError
from ..setup.workspace import Workspace
from ..system.log_masking import Masker
from ..system.network import ReservedPort, interface_of, listen_on_all_addresses
from ..system.peer_connection import Message, PeerConnection
from ..system.processes import Processes, in_background
from .checkpointing import NodeCheckpoints
from .context import NodeContext
from .coordinator import Coordinator
from .monitor import Monitor
from .rank_group import RankGroup
from .stop_control import StopController, Stopped

if TYPE_CHECKING:
    from ..frameworks.engines.engine import Engine
    from ..frameworks.mpi.launchers import Launcher
    from ..frameworks.mpi.world import MpiWorld
    from ..output.uploader import OutputUploader

_ENGINE_GRACE = 5  # the minimum seconds that an engine gets to forward its tasks' last lines
_SECONDS_FOR_EVIDENCE = 2  # the longest wait, before SIGTERM, for proof that the last save is over


class Agent:
    def __init__(self, launch: Launch, args: AgentArgs) -> None:
        self._launch, self._args = launch, args
        self._token = os.environ.pop(TOKEN_VARIABLE, "")
        self._identity = os.environ.pop(IDENTITY_VARIABLE, "")
        self._masker = Masker(os.environ.get(name, "") for name in launch.masked_names)
        self._uploader = _uploader_for(launch, args)
        incarnation = self._uploader.incarnation if self._uploader else 0
        console = ConsolePrinter(args.node) if args.print_log else None
        self._events = EventWriter(args.out, args.node, launch.attempt, incarnation, console)
        self._control = StopController(launch, args, self._events)
        self._coordinator: PeerConnection | None = None
        self._peers: list[Peer] = []
        self._engine: Engine | None = None
        self._world: MpiWorld | None = None
        self._checkpoints: NodeCheckpoints | None = None
        self._received: dict[str, Message] = {}  # the coordinator's latest message of each kind
        self._released = False

    def run(self) -> int:
        self._control.catch_signals()
        if self._uploader:
            if (status := self._uploader.earlier_status()) is not None:
                return status
            self._uploader.start()
            if self._uploader.incarnation:
                self._events.warn(f"The platform restarted node {self._args.node}, from the top.")
        self._events.write("node", state="up", host=socket.gethostname(), pid=os.getpid())
        self._control.start_heartbeat()
        try:
            self._run_job()
        except OSError as error:
            self._control.fail_on(error)
        self._control.finish()
        self._control.check_disk()
        status = 0 if self._control.succeeded else 1
        sent = {"files": self._uploader.sent_files()} if self._uploader else {}
        self._events.write("node", state="ended", succeeded=self._control.succeeded, **sent)
        self._events.close()
        # Upload before the barrier, since a platform may end every node as soon as one has exited.
        if self._uploader:
            self._uploader.finish(None if self._control.may_restart else status)
        if self._coordinator:
            self._coordinator.send("done")
            self._control.wait(lambda: self._released)
        return status

    def _run_job(self) -> None:
        args = self._args
        workspace = Workspace(args.bundle, args.folder, self._launch.data)
        processes = Processes(self._events, self._masker, on_exit=self._control.wake)
        context = NodeContext(self._launch, args, workspace, processes, self._events, self._masker)
        ranks = RankGroup(context, self._on_failure)
        monitor = Monitor(context, ranks)
        port = ReservedPort()
        try:
            monitor.start()
            coordinator = self._connect()
            setup = self._set_up(processes, workspace)
            if self._uploader:
                self._uploader.start_syncing(workspace.written)
            own_disks = None
            if self._launch.distributed:
                workspace.copy_for(self._launch.ranks_of(args.node))
                own_disks = disks.describe_node(args.folder, processes.scratch)
            self._rendezvous(coordinator, port, own_disks)
            procs = range(self._launch.nodes[args.node].procs)
            infos = [RankInfo(self._launch, self._peers, args.node, local_rank) for local_rank in procs]
            env = {**self._interface_variables(), **setup.env, **ranks.channel}
            if self._launch.distributed:
                env.update(disks.variables(self._launch, self._received["peers"]["disks"]))
            if self._launch.forms_cluster:
                env.update(self._form_cluster(context, coordinator, setup, env))
            if setup.launcher:
                env = self._form_world(coordinator, processes, setup.launcher, env)
            slots = self._world.slots if self._world else {}
            self._checkpoints = NodeCheckpoints(context, ranks.started, coordinator, self._uploader)
            self._checkpoints.start()
            if self._released:  # the connection ended before `_checkpoints` was set
                self._checkpoints.disconnect()
            workspace.note_start(env)
            ranks.start(setup.python, infos, env, slots)
            self._control.wait_unless_stopped(lambda: bool(infos) and ranks.all_ended())
            if self._world:
                self._leave_world(coordinator, self._world)
            if self._engine:  # dismiss all nodes first, or the head's exit would look like a failure
                coordinator.send("dismiss")
                self._control.wait_unless_stopped(lambda: False)
        except Stopped:
            if self._coordinator:  # send this first, so that all nodes stop at once
                self._coordinator.send("stop", overdue=self._control.overdue)
            if self._control.overdue:
                monitor.take_last_stacks()
            self._stop_ranks(ranks)
        finally:
            monitor.close()
            self._stop_engine()
            processes.close()
            ranks.close()
            port.release()
        if self._uploader:
            self._uploader.stop_syncing()
        has_failed = not self._control.succeeded
        stored = self._checkpoints.finish(job_has_failed=has_failed) if self._checkpoints else []
        # With sync, the user's folder must get the stored checkpoints too.
        workspace.collect(
            args.out / "artifacts" / str(args.node), () if args.sync else stored, self._launch.elsewhere
        )
        if self._uploader:
            self._uploader.send_files()

    # Steps

    def _connect(self) -> PeerConnection:
        args = self._args
        if args.node == 0:
            server = Coordinator(self._launch, self._token)
            if args.leader:
                in_background(server.listen, args.listener or listen_on_all_addresses(args.leader[1]))
            self._coordinator = server.local_connection()
        else:
            self._control.wait_for_peers(self._try_to_connect, f"node {args.node} could not reach node 0")
        assert self._coordinator
        self._control.coordinator = self._coordinator
        in_background(self._listen, self._coordinator)
        return self._coordinator

    def _try_to_connect(self) -> bool:
        assert self._args.leader
        try:
            coordinator = PeerConnection(socket.create_connection(self._args.leader, timeout=5))
        except OSError:
            return False
        if coordinator.authenticate(self._token, self._args.node) == 0:
            self._coordinator = coordinator
        else:
            coordinator.close()
        return self._coordinator is not None

    def _set_up(self, processes: Processes, workspace: Workspace) -> NodeSetup:
        def run(command: Sequence[str], env: Mapping[str, str]) -> int:
            process = processes.start(command, workspace.cwd, env)
            self._control.wait_unless_stopped(lambda: process.returncode is not None)
            return process.returncode

        setup = NodeSetup(self._launch, self._args, workspace, self._events, run)
        try:
            setup.run()
        except SetupError as error:
            self._control.fail(summary=self._masker.mask(error.args[0]), hint=error.args[1])
            raise Stopped from None
        return setup

    def _rendezvous(self, coordinator: PeerConnection, port: ReservedPort, own_disks: object) -> None:
        self._events.write("node", state="ready")
        coordinator.send("ready", address=coordinator.own_address, port=port.number, disks=own_disks)
        self._control.wait_for_peers(lambda: bool(self._peers), "not all nodes turned up")

    def _form_cluster(
        self, context: NodeContext, coordinator: PeerConnection, setup: NodeSetup, env: dict[str, str]
    ) -> dict[str, str]:
        """Starts this node's share of the Ray or Dask cluster, and returns the driver's variables."""
        from ..frameworks.engines.engine import Engine

        processes, cwd = context.processes, context.workspace.cwd
        self._events.write("node", state="joining")
        engine = self._engine = Engine(self._launch, self._args.node, self._token, self._identity, processes)
        self._control.sidecar = engine
        self._masker.add(engine.secret)
        variables = engine.start(setup.python, self._peers, cwd, setup.worker_env(env))
        self._control.wait_for_peers(engine.has_joined, f"node {self._args.node} could not join the cluster")
        coordinator.send("joined")
        self._control.wait_for_peers(
            lambda: "cluster_formed" in self._received, "not all nodes joined the cluster"
        )
        head = variables.get("DASK_SCHEDULER_ADDRESS") or variables.get("RAY_ADDRESS")
        address = self._peers[self._args.node].address
        self._events.write("node", state="ready", scheduler=head, address=address)
        return variables

    def _form_world(
        self, coordinator: PeerConnection, processes: Processes, launcher: Launcher, env: dict[str, str]
    ) -> dict[str, str]:
        """Starts MPI's launcher or daemon. Returns the ranks' variables once each rank has its slot."""
        from ..frameworks.mpi.world import MpiWorld

        world = self._world = MpiWorld(self._launch, self._args, launcher, processes, coordinator)
        self._control.sidecar = world
        problem = f"mpiexec did not reach node {self._args.node}"
        self._control.wait_for_peers(lambda: self._args.node == 0 or "daemon" in self._received, problem)
        env = world.start(self._peers, env, self._received.get("daemon", {}).get("command"))
        self._control.wait_for_peers(world.has_all_slots, problem)
        return env

    def _leave_world(self, coordinator: PeerConnection, world: MpiWorld) -> None:
        coordinator.send("ranks_ended")
        # Other nodes' ranks may still need the daemon.
        self._control.wait_unless_stopped(lambda: "all_ranks_ended" in self._received)
        world.release()
        self._control.wait(world.has_ended, _ENGINE_GRACE)
        if failure := world.failure():
            self._control.fail(**failure)

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.terminate()
            self._control.wait(self._engine.has_ended, max(self._launch.limits.stop_grace, _ENGINE_GRACE))

    def _interface_variables(self) -> dict[str, str]:
        name = interface_of(self._peers[self._args.node].address)
        # Without the =, NCCL takes a prefix, so that eth1 would match eth10 too.
        return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}

    def _stop_ranks(self, ranks: RankGroup) -> None:
        grace = self._launch.limits.stop_grace
        if self._checkpoints:
            self._wait_for_checkpoint(self._checkpoints, ranks)
        ranks.terminate()
        if not self._control.wait(ranks.all_ended, grace):
            self._wait_for_results(ranks)
            ranks.kill()
            self._control.wait(ranks.all_ended, grace)
        if self._coordinator and self._world:  # MPI's exit would cut short the grace of other nodes' ranks
            self._world.mute()
            self._coordinator.send("ranks_ended")
            self._control.wait(lambda: "all_ranks_ended" in self._received or self._released, grace)

    def _wait_for_results(self, ranks: RankGroup) -> None:
        if not ranks.is_saving() and ranks.ask_to_save():
            self._control.wait(lambda: ranks.is_saving() or ranks.all_ended(), SECONDS_TO_BEGIN)
        if ranks.is_saving():
            self._events.write("node", state="saving")
            self._control.wait(lambda: not ranks.is_saving(), SECONDS_TO_SAVE)
            self._control.wait(ranks.all_ended, SECONDS_TO_BEGIN)

    def _wait_for_checkpoint(self, checkpoints: NodeCheckpoints, ranks: RankGroup) -> None:
        """Waits briefly for a save in progress, which SIGTERM would cut short."""
        to_close = self._launch.limits.stop_grace / 4
        to_prove = min(_SECONDS_FOR_EVIDENCE, to_close)
        self._control.wait(lambda: ranks.all_ended() or checkpoints.is_between_saves(patient=True), to_prove)
        self._control.wait(lambda: ranks.all_ended() or checkpoints.is_between_saves(patient=False), to_close)
        checkpoints.note_sigterm()

    # Called from other threads

    def _listen(self, coordinator: PeerConnection) -> None:
        for message in coordinator.messages(self._launch.limits.heartbeat):
            self._received[message["kind"]] = message
            if message["kind"] == "peers":
                self._peers = [Peer(**peer) for peer in message["peers"]]
            elif message["kind"] in commit_protocol.TO_AGENT and self._checkpoints:
                self._checkpoints.receive(message)
            elif message["kind"] in ("ping", "answered"):
                self._control.handle_probe(message["kind"])
            elif message["kind"] == "release":
                break
            elif "lost" in message:
                self._control.note_lost(message["lost"], message["reason"], silent=message["silent"])
            elif message["kind"] == "stop":
                self._control.overdue |= message.get("overdue", False)
                self._control.stop(succeeded=message.get("dismissed", False))
            self._control.wake()
        else:
            # In a network partition each side loses the other, and node 0's report counts as the cause.
            silent = coordinator.fell_silent
            self._control.note_lost(0, coordinator.close_reason, silent=silent, secondary=silent)
        self._released = True
        if self._checkpoints:
            self._checkpoints.disconnect()
        self._control.wake()

    def _on_failure(self, called_exit: bool = False, **failure: Any) -> None:
        if self._checkpoints:
            self._checkpoints.note_failure(failure.get("rank"), called_exit)
        self._control.fail(**failure)


def _uploader_for(launch: Launch, args: AgentArgs) -> OutputUploader | None:
    if not (folder := args.relay or args.mirror):
        return None
    from ..output.relay import RelayStore
    from ..output.store import PathStore
    from ..output.uploader import OutputUploader

    store = RelayStore(folder) if args.relay else PathStore(folder, mounted=True)
    return OutputUploader(args.out, store, args.node, args.every, args.sync, launch.attempt)
