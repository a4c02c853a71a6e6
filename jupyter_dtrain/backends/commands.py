"""Sends commands to a running job, by writing them into its store. A local job's store is `out`."""

from __future__ import annotations

from ..runtime.output.store import OutputStore
from ..runtime.protocol.launch import KILL_FILE, STACK_REQUESTS, STOP_FILE
from . import migration
from .base import AttemptPaths


def request_stop(store: OutputStore, *, force: bool = False) -> None:
    """Asks the agents to stop. With `force`, a cluster's controller also kills them."""
    for name in (STOP_FILE, KILL_FILE) if force else (STOP_FILE,):
        (store / name).write(b"\n")


def request_stacks(store: OutputStore, paths: AttemptPaths, name: str) -> None:
    """Asks every agent for its ranks' stacks. Their answers carry `name`."""
    names = migration.stack_requests(name) if migration.is_format_1(paths) else [f"{STACK_REQUESTS}/{name}"]
    for each in names:
        (store / each).write(name.encode())
