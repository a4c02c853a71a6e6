"""A node's `stacks` event, in which the ranks that are in one place are one group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ...protocol.launch import Launch
from .collector import StackSample
from .locations import StackFormatter, StackLocation

_MOST_WITH_FRAMES = 12  # groups


def report(
    launch: Launch, pids: Mapping[int, int], sightings: Mapping[int, StackSample], places: StackFormatter
) -> dict[str, Any]:
    """`pids` are those of the running ranks, by rank. A group's members are ranks, nodes or processes."""
    ranks = {pid: rank for rank, pid in pids.items()}
    groups: dict[object, dict[str, Any]] = {}
    for pid, seen in {**{pid: StackSample(trouble="is starting up") for pid in ranks}, **sightings}.items():
        if seen.rank is not None:
            noun, number = "rank", seen.rank
        elif pid in ranks:
            noun, number = "node" if launch.spawns_ranks else "rank", ranks[pid]
        elif launch.spawns_ranks and places.may_be_a_rank(seen.threads):
            noun, number = "process", pid
        else:
            continue
        place = places.of(seen.threads) if seen.threads else StackLocation(seen.trouble)
        empty = {**asdict(place), "noun": noun, "members": [], "moving": 0, "seen": bool(seen.threads)}
        group = groups.setdefault((noun, place.where, place.callers), empty)
        group["members"].append(number)
        group["moving"] += seen.moving
    for group in list(groups.values())[_MOST_WITH_FRAMES:]:
        group["frames"] = ""
    world_size = max((seen.world_size for seen in sightings.values()), default=0)
    return {"groups": list(groups.values()), "world_size": world_size}
