"""Runs `python BUNDLE/lib ROLE …`, the command that starts an agent, a rank or one of their subprocesses."""

from __future__ import annotations

import os
import sys
from pathlib import Path

_BUNDLE = Path(__file__).absolute().parents[3]


def main() -> None:
    role, *arguments = sys.argv[1:]
    if role == "rank":
        from .rank import main as rank

        sys.exit(rank.run(*map(Path, arguments)))
    if role == "packages":
        from .setup import packages

        sys.exit(packages.main(_BUNDLE, *map(Path, arguments)))
    if role == "data":
        from .setup import data_transfer

        launch, path, target, error_file = arguments
        sys.exit(data_transfer.main(Path(launch), path, Path(target), Path(error_file)))
    if role == "staging":
        from .cluster import staging_copy

        staging_copy.main(_BUNDLE, *arguments)
        return
    if role == "trial":  # the load check; bundles of earlier releases know it as "trial"
        from .rank import load_check

        load_check.main(_BUNDLE, *map(Path, arguments))
    # Skip Python's own exit, which may abort if one of the agent's threads wakes up during it.
    os._exit(_run_agent(arguments))


def _run_agent(arguments: list[str]) -> int:
    import argparse
    import socket

    from .agent.main import Agent
    from .protocol.agent_args import AgentArgs, Sync
    from .protocol.launch import Launch

    parser = argparse.ArgumentParser(prog="agent")
    parser.add_argument("--launch", type=Path, required=True, help="the job's launch.json")
    parser.add_argument("--node", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True, help="for events, results and artifacts")
    parser.add_argument("--folder", type=Path, required=True, help="the node's own working space")
    parser.add_argument("--leader", metavar="HOST:PORT", help="where node 0 listens")
    parser.add_argument("--listener", type=int, metavar="FD", help="node 0's socket, if it is open already")
    parser.add_argument("--echo", action="store_true", help="print the log too, with rank tags")
    parser.add_argument("--mirror", type=Path, help="a folder in a mounted store, to which --out is copied")
    parser.add_argument("--every", type=float, default=2, help="seconds between two such copies")
    parser.add_argument("--sync-every", type=float, help="mirror the job's files too, every so many seconds")
    parser.add_argument("--sync-to", type=Path, help="a second folder for those")
    parser.add_argument("--relay", type=Path, help="instead of --mirror: a folder that a controller collects")
    flags = parser.parse_args(arguments)

    host, _, port = (flags.leader or "").rpartition(":")
    args = AgentArgs(
        node=flags.node,
        bundle=_BUNDLE,
        launch=flags.launch.absolute(),
        out=flags.out.absolute(),
        folder=flags.folder.resolve(),
        leader=(host.strip("[]"), int(port)) if flags.leader else None,
        listener=None if flags.listener is None else socket.socket(fileno=flags.listener),
        mirror=flags.mirror,
        every=flags.every,
        print_log=flags.echo,
        sync=Sync(flags.sync_every, flags.sync_to) if flags.sync_every else None,
        relay=flags.relay,
    )
    return Agent(Launch.read(flags.launch), args).run()
