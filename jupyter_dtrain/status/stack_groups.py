"""Groups the ranks that have the same stack, and finds the outliers among them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..snapshot import Stack
from ..wording import numbered

_MOST_WITH_FRAMES = 32  # only this many groups keep the full text of their stack


@dataclass
class StackGroup:
    """Holds the ranks, nodes or processes that are at the same place in the code."""

    noun: str  # "rank"; or also "node" and "process", where the code starts its own ranks
    where: str
    members: list[int] = field(default_factory=list)
    callers: Sequence[str] = ()
    frames: str = ""
    seen: bool = False  # the members have a stack; otherwise `where` says why not, as in "has finished"
    ended: bool = False
    awaits_peers: bool = False
    moving: int = 0  # how many members changed their stack while it was sampled

    @property
    def is_working(self) -> bool:
        return 2 * self.moving >= len(self.members)


class StackGroups:
    def __init__(self) -> None:
        self._groups: dict[object, StackGroup] = {}

    def add(self, **fields: Any) -> None:
        new = StackGroup(**fields)
        group = self._groups.get(key := (new.noun, new.where, *new.callers))
        if group is None:
            new.members = list(new.members)
            if len(self._groups) >= _MOST_WITH_FRAMES:
                new.frames = ""
            self._groups[key] = new
        else:
            group.members += new.members
            group.moving += new.moving

    def members(self, noun: str) -> set[int]:
        return {member for group in self._groups.values() if group.noun == noun for member in group.members}

    def groups(self) -> list[StackGroup]:
        return list(self._groups.values())


def find_outliers(
    groups: Sequence[StackGroup], unrelated: set[int]
) -> tuple[list[StackGroup], list[StackGroup]]:
    """Returns the groups that should be in step, and the outliers among them.

    Ranks in `unrelated`, such as evaluators, do other work and are not compared.
    """
    peers = [each for each in groups if each.noun != "rank" or not unrelated.issuperset(each.members)]
    if any(each.noun != "node" for each in peers):  # then a node's own process only waits for its children
        peers = [each for each in peers if each.noun != "node" or not each.seen]
    if len(peers) < 2:
        return peers, []

    def weight(group: StackGroup) -> tuple[int, bool, bool]:
        return len(group.members), group.awaits_peers, group.seen

    usual, *others = sorted(peers, key=weight, reverse=True)
    outnumbered = sum(len(each.members) for each in others) > len(usual.members)
    if weight(usual) == weight(others[0]) or usual.is_working or not (usual.seen or usual.ended):
        return peers, []
    if usual.ended and all(each.is_working for each in others):  # no rank waits for the working ranks
        return peers, []
    if outnumbered:  # ranks that wait in a collective are still not outliers
        return peers, [each for each in others if usual.awaits_peers and not each.awaits_peers]
    return peers, others


def describe_outliers(odd: Sequence[StackGroup]) -> str:
    several = sum(len(group.members) for group in odd) > 1
    detail = "" if several or odd[0].seen else f": it {odd[0].where}"
    if all(group.is_working for group in odd):
        detail = ", at work while the others wait"
    return f"{_who(odd).capitalize()} {'are the odd ones' if several else 'is the odd one'} out{detail}."


def as_stacks(groups: Sequence[StackGroup], odd: Sequence[StackGroup], most: int) -> tuple[Stack, ...]:
    """Returns the groups for display. Beyond `most`, small groups that are not outliers are merged."""
    odd_ones = set(map(id, odd))
    by_size = sorted(groups, key=lambda group: (-len(group.members), min(group.members)))
    by_need = by_size[:1] + sorted(by_size[1:], key=lambda group: id(group) not in odd_ones)
    kept, rest = (by_need[:most], by_need[most:]) if len(groups) > most + 1 else (by_need, [])
    kept.sort(key=lambda group: (id(group) in odd_ones, group.noun != "rank", min(group.members)))
    alike: dict[str, list[StackGroup]] = {}
    for group in kept:
        alike.setdefault(group.where, []).append(group)
    stacks = [
        Stack(_who([group]), _distinguished(group, alike[group.where]), group.frames, id(group) in odd_ones)
        for group in kept
    ]
    if rest:
        stacks.append(Stack(_who(rest), f"{len(rest):,} other places"))
    return tuple(stacks)


def _distinguished(group: StackGroup, alike: Sequence[StackGroup]) -> str:
    """Returns where a group is, with the caller that sets it apart from others at the same line."""
    for depth, caller in enumerate(group.callers):
        if any(caller not in other.callers[depth : depth + 1] for other in alike):
            return f"{group.where}, from {caller}"
    return group.where


def _who(groups: Iterable[StackGroup]) -> str:
    by_noun: dict[str, list[int]] = {}
    for group in groups:
        by_noun.setdefault(group.noun, []).extend(group.members)
    return " and ".join(numbered(noun, members) for noun, members in by_noun.items())
