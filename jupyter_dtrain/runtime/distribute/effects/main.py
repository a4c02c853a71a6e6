"""Turns the handling of effects on, and off again if the code turns out to know about ranks."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

from ...protocol.rank_channel import REPEATS_VARIABLE, UNMUTE
from ...setup import rank_folders
from ...setup.rank_folders import PARTS, REJOINED, Changes
from .. import callers, state
from . import commands, files, native_files, places, trackers

_POLL = 0.01  # seconds
_has_finished = False


def start() -> None:
    for module in (callers, files, native_files, commands, trackers):
        module.start()
    log = os.dup(1)  # the code may redirect its output
    state.on_stop(lambda: _stop_hiding_effects(log))


def finish() -> None:
    """Keeps the other ranks' effects hidden while Python exits, since they repeat its exit handlers too."""
    global _has_finished
    _has_finished = True


@state.local_work()
def _stop_hiding_effects(log: int) -> None:
    """Moves all of a node's ranks into one folder and shows their output, unless the code has finished."""
    node, own = places.node_folder, places.own_folder
    if _has_finished:
        return
    if os.environ["DTRAIN_LOCAL_RANK"] == "0":
        if own != node:
            rank_folders.apply(Changes.between(*map(rank_folders.listing, (node, own))), own, node)
        (node / REJOINED).touch()
    while not (node / REJOINED).exists():  # the node's first rank has not yet made the files so far
        time.sleep(_POLL)
    if own != node:
        _use_node_folder()
        _unmute(log)


def _use_node_folder() -> None:
    """Replaces the rank's own folders by links to the node's, so that the paths in its values stay valid."""
    node, own, cwd = places.node_folder, places.own_folder, os.getcwd()
    for part in PARTS:
        if (own / part).exists():
            (own / part).rename(own / f"{part}-before")
            (own / part).symlink_to(node / part)
    os.chdir(cwd)


def _unmute(log: int) -> None:
    """Tells the agent, through the descriptor `log`, to keep this rank's output from now on."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # the code has closed or replaced the stream
            stream.flush()
    os.environ.pop(REPEATS_VARIABLE, None)
    os.write(log, UNMUTE.encode())
