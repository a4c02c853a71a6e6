"""Tells which folders are this rank's own, and which ranks share each path outside them.

In this package, a `place` is an absolute path whose links are resolved.
"""

from __future__ import annotations

import functools
import os
import re
from typing import TYPE_CHECKING

from ...protocol.disks import Disks
from ...protocol.rank_channel import is_repeating
from ...setup import rank_folders
from .. import state

if TYPE_CHECKING:
    from ..group import Group

_NOT_FILES = re.compile(r"/(dev(?!/shm/)|proc|sys)/")

_rank, _disks = int(os.environ["DTRAIN_RANK"]), Disks.of_this_rank()
folders = [rank_folders.folder_of(*each) for each in _disks.nodes.items()]  # of each rank of `machine()`
node_folder = _disks.nodes[_rank]
own_folder = rank_folders.folder_of(_rank, node_folder)
_prefixes = {
    folder: tuple(f"{folder}/{part}/" for part in rank_folders.PARTS) for folder in (*folders, node_folder)
}


def world() -> Group:
    from .. import group  # imports torch, which the code may want to configure first

    return group.world()


@functools.cache
def machine() -> Group:
    """Returns the group of the ranks that see each other's files."""
    # Ranks that are out of step get an error in the main group, and would hang in another.
    ranks = list(_disks.nodes)
    return world() if len(ranks) == world().size else type(world())(f"machine-{ranks[0]}", ranks)


def is_own(place: str) -> bool:
    """Tells whether a resolved path is inside this rank's copy of the job's folders."""
    return place.startswith(_prefixes[own_folder])


def is_shared(place: str) -> bool:
    """Tells whether other ranks may see the same file as this one at a resolved path."""
    return bool(place) and not (is_own(f"{place}/") or _NOT_FILES.match(place))


def sharers_of(place: str) -> Group:
    """Returns the ranks that see one file at a path: all on a network disk, or else this machine's."""
    return world() if f"{place}/".startswith(_disks.mounts) else machine()


def redirected(path: str) -> str:
    """Returns `path`, moved into this rank's folder if it is in another's, as a command may print it."""
    if path.startswith("/") and is_repeating() and state.is_in_step():
        for folder, prefixes in _prefixes.items():
            if path.startswith(prefixes) and folder != own_folder:
                return rank_folders.moved(path, folder, own_folder)
    return path
