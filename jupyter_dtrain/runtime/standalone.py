"""Runs an exported job for `python DIR`, using only the copy of the runtime that is in the folder."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..wording import counted
from .output import artifacts
from .protocol.agent_args import agent_command, connected_on_loopback
from .protocol.events import EventReader, first_cause
from .protocol.launch import STOP_FILE, TOKEN_VARIABLE, Launch, Node, Source
from .protocol.rank_channel import NO_NCCL_VARIABLE
from .system.gpus import VISIBLE_VARIABLE, Gpus
from .system.machine import usable_cores


def main(bundle: Path, interactive: bool) -> dict[str, Any]:
    """Runs the job, and exits unless it succeeds. If `interactive`, returns the variables that it pulls."""
    args = _arguments()
    launch = _with_options(Launch.read(bundle / "launch.json"), args)
    launch = _check_variables(launch)
    if args.node is not None and not (args.leader and os.environ.get(TOKEN_VARIABLE)):
        sys.exit(
            f"With --node, give --leader too, and set {TOKEN_VARIABLE} to the same secret on every node."
        )

    with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
        scratch = Path(folder)
        (scratch / "launch.json").write_text(launch.to_json(), encoding="utf-8")
        succeeded = _run_agents(bundle, scratch, launch, args)
        _keep_artifacts(scratch, args.output)
        if not succeeded:
            cause = first_cause(each for each in EventReader(scratch).read() if each["kind"] == "failure")
            sys.exit(
                f"{cause['summary']}\n{cause.get('hint', '')}".rstrip() if cause else "The job was stopped."
            )
        return _results(bundle, scratch) if interactive else {}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run this job, with all its nodes on this machine.")
    parser.add_argument(
        "--output", type=Path, default=Path("dtrain-output"), help="for the files that it writes"
    )
    parser.add_argument("--no-install", action="store_true", help="use this Python's packages as they are")
    parser.add_argument(
        "--data", action="append", default=[], metavar="PATH=SOURCE", help="where its data is now"
    )
    parser.add_argument("--node", type=int, help="run only this node, as one of several machines")
    parser.add_argument("--leader", metavar="HOST:PORT", help="with --node: where node 0 listens")
    return parser.parse_args()


def _check_variables(launch: Launch) -> Launch:
    """Returns the launch without the optional variables that are unset. Exits if a required one is unset."""
    missing = [name for name in launch.secret_names if name not in os.environ]
    if required := [name for name in missing if name not in launch.optional_names]:
        sys.exit(
            f"This job needs {', '.join(required)}. Set that in the environment: an export holds no secret, "
            "and no value from a .env file."
        )
    if missing:
        print(
            f"The notebook had {', '.join(missing)}, which this job may read. "
            "For the same result, set that in the environment.",
            file=sys.stderr,
        )
    return replace(launch, secret_names=tuple(name for name in launch.secret_names if name not in missing))


def _with_options(launch: Launch, args: argparse.Namespace) -> Launch:
    moved = {path: Source.here(origin or path) for path, _, origin in (d.partition("=") for d in args.data)}
    packages = launch.packages
    if args.no_install:
        packages = replace(packages, install_pins=False, asked=())
    nodes = launch.nodes
    if args.node is None:
        cores = max(1, usable_cores() // len(nodes))
        nodes = divide_gpus([replace(node, cores=cores) for node in nodes], os.environ)
        if launch.distributed and len(nodes) > 1 and VISIBLE_VARIABLE not in nodes[0].env:  # they share GPUs
            nodes = tuple(replace(node, env={**node.env, NO_NCCL_VARIABLE: "1"}) for node in nodes)
    elif args.node not in range(len(nodes)):
        sys.exit(f"--node {args.node}: this job's nodes are 0 to {len(nodes) - 1}.")
    return replace(launch, nodes=nodes, packages=packages, data={**launch.data, **moved})


def _run_agents(bundle: Path, scratch: Path, launch: Launch, args: argparse.Namespace) -> bool:
    # No bytecode is written, so that the folder stays as it was exported.
    env = {TOKEN_VARIABLE: os.urandom(32).hex(), **os.environ, "PYTHONDONTWRITEBYTECODE": "1"}

    def stop(*_: object) -> None:
        (scratch / STOP_FILE).touch()

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    flags = ["--echo", *(["--leader", args.leader] if args.leader else [])]
    build = functools.partial(agent_command, sys.executable, bundle, scratch / "launch.json", scratch)
    nodes = range(len(launch.nodes)) if args.node is None else [args.node]
    commands = [build(scratch / str(node), node, *flags) for node in nodes]
    starts = [(each, list[int]()) for each in commands] if args.leader else connected_on_loopback(commands)
    agents = [subprocess.Popen(command, env=env, pass_fds=inherited) for command, inherited in starts]

    while None in (codes := [agent.poll() for agent in agents]):
        if any(codes):
            stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            agents[codes.index(None)].wait(0.2)
    for number, handler in previous.items():
        signal.signal(number, handler)
    return not any(codes)


def _keep_artifacts(scratch: Path, output: Path) -> None:
    merged = scratch / "merged"
    artifacts.merge(scratch / "artifacts", merged)
    if merged.exists():
        done = artifacts.download(merged, output, "run")
        shutil.rmtree(merged)
        count = f"{counted(len(done.placed), 'file')} written to {output}"
        print(*artifacts.describe(done, output), count, sep="\n", file=sys.stderr)


def _results(bundle: Path, scratch: Path) -> dict[str, Any]:
    from .results import load_results

    results = load_results(scratch / "results", bundle, {})
    for problem in results.problems.values():
        print(problem, file=sys.stderr)
    return results.values


def divide_gpus(nodes: Sequence[Node], env: Mapping[str, str]) -> tuple[Node, ...]:
    """Gives each node on this machine its own GPUs, if the machine has enough for all of them."""
    wanted = sum(node.gpus for node in nodes)
    free = [gpu.name for gpu in Gpus(env).visible()] if wanted else []
    if not 0 < wanted <= len(free):
        return tuple(nodes)
    return tuple(
        replace(node, env={**node.env, VISIBLE_VARIABLE: ",".join(free.pop(0) for _ in range(node.gpus))})
        for node in nodes
    )
