"""Runs one Ray node, as `ray start --block` does, but with only the processes that it needs.

`ray start` can't leave out the client server, nor the dashboard's process, which asks the clouds' metadata
servers where it is even when usage statistics are off.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ...system.network import ReservedPort
from ...system.processes import in_background
from .engine_process import RayNode, wait_for_port
from .ray_output import TaskOutput

_TICK = 0.1
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
_LOG_CHARACTERS = 2000  # how much of a dead process's log is shown


def main(description: str) -> None:
    node = RayNode(**json.loads(description))
    Path(node.folder).mkdir(parents=True, exist_ok=True)
    children = _Children(node)
    signal.signal(signal.SIGTERM, children.stop)
    watcher = in_background(children.watch)
    # Without these ports the raylet waits for its agents to report them, with a short and fixed timeout.
    names = ("runtime_env_agent_port", *(_AGENT_PORTS if node.dashboard_port is not None else ()))
    reserved = {name: ReservedPort() for name in names}
    ports = {name: port.number for name, port in reserved.items()}
    _start(node, ports, children)
    if node.dashboard_port is not None:
        wait_for_port(node.address, ports["dashboard_agent_listen_port"])
    node.ready.touch()
    watcher.join()
    os._exit(1)  # the watcher exits the process itself, so it must have crashed


class _Children:
    """Watches the processes that Ray starts, and ends the node if one of them ends."""

    def __init__(self, node: RayNode) -> None:
        self._logs = Path(node.folder, "session_latest", "logs")
        self._output = TaskOutput(self._logs) if node.prints_tasks else None
        self.by_kind: dict[str, subprocess.Popen[bytes]] = {}
        self._stopped = False

    def stop(self, *_: object) -> None:
        self._stopped = True

    def watch(self) -> None:
        while not (self._stopped or self._dead()):
            time.sleep(_TICK)
            if self._output:
                self._output.relay()
        dead = {} if self._stopped else self._dead()
        if self._output:
            self._output.finish()
        for kind, code in dead.items():
            log = "".join(path.read_text(errors="replace") for path in self._logs.glob(f"{kind}*.err"))
            print(f"Ray's {kind} ended with code {code}.\n{log[:_LOG_CHARACTERS]}".rstrip(), flush=True)
        for process in list(self.by_kind.values()):
            process.kill()
        os._exit(1 if dead else 0)

    def _dead(self) -> dict[str, int]:
        return {kind: each.returncode for kind, each in list(self.by_kind.items()) if each.poll() is not None}


def _start(node: RayNode, ports: dict[str, int], children: _Children) -> None:
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    start_process = services.start_ray_process

    def start_trimmed(command: list[str], kind: str, *args: Any, **options: Any) -> Any:
        if kind == "raylet":
            command = _raylet(command, ports.get("dashboard_agent_listen_port"))
        elif kind == "dashboard":
            options["env_updates"] = {**(options.get("env_updates") or {}), "HOME": _dashboard_home(node)}
            if node.dashboard_modules:
                command = [*command, f"--modules-to-load={','.join(node.dashboard_modules)}"]
        started = start_process(command, kind, *args, **options)
        children.by_kind[kind] = started.process
        return started

    services.start_ray_process = start_trimmed
    if node.dashboard_port is None:
        Node.start_api_server = lambda self, **options: setattr(self, "_webui_url", "")
    settings: dict[str, Any] = {
        "node_ip_address": node.address,
        "node_name": node.address,
        "num_cpus": node.cpus,
        "num_gpus": node.gpus,
        "object_store_memory": node.object_store_memory,
        "resources": {"TPU": 0, **node.resources},  # Ray asks a metadata server about TPUs it finds
        "labels": node.labels,
        "temp_dir": node.folder,
        "raylet_socket_name": os.path.join(node.folder, "raylet"),  # a socket's path must be short
        "plasma_store_socket_name": os.path.join(node.folder, "plasma"),
        "include_log_monitor": not node.prints_tasks,
        "no_monitor": True,
        **ports,
    }
    if node.is_head:
        settings["gcs_server_port"] = node.port
        if node.dashboard_port is not None:
            settings.update(
                include_dashboard=True, dashboard_host=node.address, dashboard_port=node.dashboard_port
            )
    else:
        settings["gcs_address"] = node.cluster_address
        _wait_for_head(node)
    Node(RayParams(**settings), head=node.is_head, shutdown_at_exit=False, spawn_reaper=True)


def _raylet(command: list[str], agent_port: int | None) -> list[str]:
    """Adjusts the raylet's command to run the dashboard's agent only if it is needed.

    The dashboard's agent is slow to start, and serves metrics to anyone.
    """
    if agent_port:
        return [*command, f"--dashboard_agent_listen_port={agent_port}"]
    # The raylet insists on a command, and holds its input open for as long as it lives.
    idle = subprocess.list2cmdline([sys.executable, "-ISc", "input()"])
    return [*command, f"--dashboard_agent_command={idle}", *(f"--{port}=-1" for port in _AGENT_PORTS)]


def _dashboard_home(node: RayNode) -> str:
    """Returns a home folder with a file that keeps the dashboard from asking any metadata server."""
    Path(node.folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return node.folder


def _wait_for_head(node: RayNode) -> None:
    from ray._raylet import GcsClient

    wait_for_port(node.head, node.port)
    client = GcsClient(address=node.cluster_address)
    while not client.get_all_node_info():
        time.sleep(_TICK)
