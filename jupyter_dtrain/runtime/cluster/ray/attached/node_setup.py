"""Gives a Ray cluster's other nodes an attached job's files, data and packages. See `worker_bootstrap`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .....errors import DTrainError
from ....protocol.agent_args import AgentArgs
from ....protocol.events import EventWriter
from ....protocol.launch import JOB_VARIABLE, SECRETS_VARIABLE, Launch
from ....protocol.output_paths import OUTPUT_VARIABLE
from ....protocol.rank_channel import CHANNEL_VARIABLE
from ....setup.node_setup import NodeSetup, SetupError
from ....setup.workspace import Workspace
from ....system.log_masking import Masker
from ....system.processes import Processes
from ... import node_ops
from . import worker_bootstrap


def worker_settings(folder: Path, launch: Launch, python: str, env: Mapping[str, str]) -> dict[str, Any]:
    """Returns the Python, folder, import path and variables with which a worker of the job starts."""
    workspace = Workspace(folder / "bundle", folder / "node")
    names = {*workspace.shipped_env, *launch.env, *launch.secret_names, *launch.output_folders}
    names |= {JOB_VARIABLE, OUTPUT_VARIABLE, SECRETS_VARIABLE, CHANNEL_VARIABLE}
    return {
        "python": python,
        "cwd": str(workspace.cwd),
        "path": [*workspace.import_path, str(folder / "bundle" / "lib")],
        "env": {"DTRAIN_FRAMEWORK": "ray", **{name: env[name] for name in names & env.keys()}},
    }


def set_up_other_nodes(python: str, bundle: Path, prefix: str) -> None:
    """Sets up the other nodes from a subprocess, so that the job's `ray.init()` is this process's first."""
    code = f"from {__name__} import run_setup_tasks; run_setup_tasks()"
    command = [python, "-c", code, prefix, bundle.parent.name]
    done = subprocess.run(command, cwd=bundle / "lib", stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        raise DTrainError(done.stderr.strip().rpartition("\f")[2][-3000:])


def run_setup_tasks() -> None:
    """Runs a setup task on every other node. Exits with the first error, after a form feed."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    prefix, name, source = *sys.argv[1:], Path(worker_bootstrap.__file__).read_text(encoding="utf-8")
    address = os.environ["RAY_ADDRESS"]

    def ensure_set_up() -> Any:
        exec(source, module := dict[str, Any](__name__="worker"))
        return module["ensure_set_up"](prefix, name, source, address).get("error")

    ray.init(log_to_driver=False, logging_level="ERROR")
    task = ray.remote(num_cpus=0)(ensure_set_up)
    asked = {
        node["NodeManagerAddress"] + f" (Ray node {node['NodeID'][:8]})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != ray.get_runtime_context().get_node_id()
    }
    if asked:
        print(f"Setting the job up on the cluster's other nodes ({len(asked)}).", flush=True)
    for node, answer in asked.items():
        with contextlib.suppress(ray.exceptions.RayError):  # a node that has left needs nothing
            if error := ray.get(answer):
                sys.exit(f"\fOn {node}, {error}")


def set_up_node() -> None:
    """Does on another node all that an agent does before it starts a rank."""
    folder = Path(sys.argv[1])
    node_ops.unpack(folder)
    launch = Launch.read(folder / "launch.json")
    args = AgentArgs(0, folder / "bundle", folder / "launch.json", folder / "out", folder / "node")
    output: list[str] = []
    events = EventWriter(args.out, 0, listener=lambda event: output.append(event.get("text", "")))
    processes = Processes(events, Masker(os.environ[name] for name in launch.masked_names), lambda: None)
    workspace = Workspace(args.bundle, args.folder, launch.data)

    def run(command: Sequence[str], env: Mapping[str, str]) -> int:
        return processes.start(command, workspace.cwd, env).wait()

    setup = NodeSetup(launch, args, workspace, events, run)
    try:
        setup.run()
    except SetupError as error:
        processes.close()
        summary = error.args[0].replace(" on node 0", "")
        worker_bootstrap.write_ready(folder, {"error": f"{summary}\n{''.join(output)[-2000:]}".strip()})
    else:
        worker_bootstrap.write_ready(folder, worker_settings(folder, launch, setup.python, setup.env))
        sys.stdin.read()  # what --setup has left running ends with this process
