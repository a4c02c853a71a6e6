"""Divides a node's file writes into saves. The next save has begun when a file is written a second time.

Files are compared by *role*: the name without the number of the save, so that `epoch-3/model.pt` is
`epoch-2/model.pt` written again. If the writes can be divided in two ways, no save counts as whole.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .file_events import FileEvent

_COUNTS_TRAINING = re.compile(r"((?<![a-z])(?:epoch|step|iter|iteration|round|update)s?[-_=. ]?)\d+", re.I)
_COUNTS_SAVES_OR_RANKS = re.compile(r"((?:checkpoint|ckpt)[-_=. ]?|^(?=\d+(?:[/.]|$)))(\d+)", re.I)
_METRIC = re.compile(r"\d+\.\d+")
_NUMBER = re.compile(r"\d+")
_DRAFT_FOLDER = re.compile(r"(?<=#)\.([\w-]+-)?tmp(-\d+)?(?=/)")  # a folder renamed after its save
_RANDOM = re.compile(r"[0-9a-f]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")  # a digest or a UUID
_NO_RANK = re.compile(r"(?<![a-z])v(ersion)?[-_]?\d+|\.(h|hdf|bz|lz|mp)\d\b", re.I)


class Save(NamedTuple):
    """Describes a save that is over, since the next one has begun."""

    number: int
    end: int  # the `Saves.position` after its last event
    names: frozenset[str]
    is_whole: bool
    awaited: str  # if in doubt: the save was whole if this file's content changes before a new file appears


@dataclass
class _Write:
    name: str
    role: str
    start: int  # the `Saves.position` before the write's first event
    step: float | None  # the latest step that had been reported
    is_in_order: bool
    precedes_reports: bool = False  # steps were reported before the next write

    @property
    def numbered_folder(self) -> str:
        """Returns the file's outermost folder whose name has the number of a save, or ""."""
        folders, roles = self.name.split("/")[:-1], self.role.split("/")
        depth = next((at + 1 for at, each in enumerate(folders) if each != roles[at]), 0)
        return "".join(f"{each}/" for each in folders[:depth])

    @property
    def is_random(self) -> bool:
        """Tells whether the file has a name that never recurs, in a save's own folder, as Orbax's data do."""
        return bool(_RANDOM.search(self.name.rpartition("/")[2]) and self.numbered_folder)


class Saves:
    def __init__(self, ranks: Collection[int], world_size: int, inherited: Iterable[str] = ()) -> None:
        """`ranks` are this node's. `inherited` names the node's files in its starting checkpoint."""
        self.ranks, self.world_size = ranks, world_size
        self.position = 0  # the number of events so far
        self.start = 0  # the position at which the present save began
        self._count = 0
        self._is_regular = True  # each save has been whole, and has begun with the same file
        self._numbered: set[str] = set()  # prefixes of names that are followed by the save's number
        self._created: dict[str, int] = {}  # the position at which each still empty file was created
        self._writes: list[_Write] = []  # the writes of the present save
        self._names = set(inherited)
        self._last_save = dict.fromkeys(map(self._role_of, self._names), 0)  # the last save with each role
        self._previous = set(self._last_save)  # the roles of the last save
        self._order: dict[str, int] = {}  # each role's place in the order of first writes
        self._times: Counter[str] = Counter()  # the number of earlier saves that had each role
        self._pauses: set[str] = set()  # roles after which every save so far reported steps and then went on

    def add(self, events: Iterable[FileEvent], step: float | None = None) -> list[Save]:
        """Records the events, and returns the saves that they show to be over."""
        has_writes = False
        for kind, name, old_name in events:
            if kind == "create":
                self._created[name] = self.position
            elif kind in ("write", "find"):
                start = self._created.pop(name, self.position)
                write = _Write(name, self._role_of(name), start, step, is_in_order=kind == "write")
                self._writes.append(write)
                self._learn_numbering(write)
            elif kind == "rename":
                self._rename(old_name, name)
            self.position += 1
            has_writes |= kind not in ("create", "close")
        return list(iter(self._end_a_save, None)) if has_writes else []

    def note_reports(self) -> bool:
        """Records that steps were reported since the last write. Returns whether the steps end the save.

        They do not if every earlier save went on after such steps, as when the code evaluates in between.
        """
        if self._writes:
            self._writes[-1].precedes_reports = True
        return not self._writes or self._writes[-1].role not in self._pauses

    def lacks_nothing(self, *, began_whole: bool) -> bool:
        """Tells whether the present save has all the files that the earlier saves suggest it should.

        A save that `began_whole`, from a committed state, needs only the files that every save has had.
        """
        now = _roles_of(self._writes)
        regular = {role for role, times in self._times.items() if times >= self._count > 1}
        expected = regular if began_whole else self._previous
        return expected <= now and self._has_all_shards(now)

    def has_shards(self) -> bool:
        """Tells whether a file of the present save is named after a rank, so that others may be missing."""
        return any(self._is_shard(write.role) for write in self._writes)

    @property
    def number(self) -> int:
        """Returns the number of the present save, from 1."""
        return self._count + 1

    @property
    def is_first(self) -> bool:
        """Tells whether no save came before the present one, in this attempt or an earlier one."""
        return not self._last_save

    def _end_a_save(self) -> Save | None:
        if (length := self._length_of_first_save()) is None:
            return None
        writes, self._writes = self._writes[:length], self._writes[length:]
        self.start = self._writes[0].start
        roles = _roles_of(writes)
        names = frozenset(each.name for each in writes)
        following = next(each for each in self._writes if not each.is_random)
        is_whole, self._previous = self._is_whole(roles), roles
        is_whole &= sum(each.name == following.name for each in writes) < 2
        # With random names, nothing shows that another rank's files are missing.
        is_whole &= len(self.ranks) < 2 or not any(each.is_random for each in writes)
        if self.is_first and following.name in names and not self._is_shard(following.role):
            # What came before the repeated file was either written only once, or began an unfinished save.
            lead = [each.name for each in writes].index(following.name)
            if lead and all(each.is_in_order for each in writes):
                is_whole, self._previous = False, _roles_of(writes[lead:])
        self._is_regular &= is_whole and following.role == writes[0].role
        save = Save(self.number, self.start, names, is_whole, self._awaited(writes, following))
        pauses = {each.role for each in writes[:-1] if each.precedes_reports}
        self._pauses = self._pauses & pauses if self._count else pauses
        self._count += 1
        self._times.update(roles)
        self._last_save.update(dict.fromkeys(roles, self._count))
        self._names |= names
        for write in writes if all(write.is_in_order for write in writes) else ():
            self._order.setdefault(write.role, len(self._order))
        return save

    def _awaited(self, writes: list[_Write], following: _Write) -> str:
        """Returns `Save.awaited`. One rank may start its next save before another has finished."""
        if len(self.ranks) < 2:
            return ""
        if self._is_shard(following.role):  # the first rank may have more files that are not known yet
            shards = [each for each in writes if _shape_of([each.role]) == _shape_of([following.role])]
            first = min(shards, key=lambda each: (len(each.role), each.role))
            return first.name if self.is_first and first.role != following.role else ""
        # The following write may be a second rank's copy of the same file.
        is_in_doubt = self._times[following.role] + 1 < len(self.ranks) or not self._is_regular
        return following.name if is_in_doubt and any(each.name == following.name for each in writes) else ""

    def _length_of_first_save(self) -> int | None:
        """Returns how many pending writes come before the next save, or None if it has not begun yet."""
        names: dict[str, list[str]] = {}  # by role
        first = last = len(self._order)
        for length, write in enumerate(self._writes):
            if write.is_random:
                continue
            place, earlier = self._order.get(write.role, last), names.setdefault(write.role, [])
            if write.role != write.name:  # the name has a save's number
                is_next = write.name not in earlier
            else:  # a lone rank begins each save with the same file, unless it has stopped writing that file
                is_next = len(self.ranks) > 1 or place == first or len(earlier) > 1
            if earlier and is_next:
                for before in reversed(self._writes[:length]):  # a save may begin with random names
                    if not before.is_random or before.numbered_folder != write.numbered_folder:
                        break
                    length -= 1
                return length
            earlier.append(write.name)
            first = min(first, place)
        return None

    def _is_whole(self, now: set[str]) -> bool:
        """Tells whether these roles make a whole save. A file written more often can split a save."""
        if len(self.ranks) > 1:
            # Ranks that all write the same files may each write the first file before any writes the second.
            since = self.number - len(self.ranks)
            recent = {role for role, last in self._last_save.items() if last >= since}
            times = {self._times[role] + (role in now) for role in (*recent, *now)}
            return len(times) == 1 and self._has_all_shards(now)
        repeated = {role for role, times in self._times.items() if times > 1}
        return not self._previous or _shape_of(now) in (_shape_of(self._previous), _shape_of(repeated))

    def _has_all_shards(self, now: set[str]) -> bool:
        times: dict[str, list[int]] = {_NUMBER.sub("#", role): [] for role in now if self._is_shard(role)}
        for role in {*self._last_save, *now} if len(self.ranks) > 1 else ():
            times.get(_NUMBER.sub("#", role), []).append(self._times[role] + (role in now))
        return all(len(each) >= len(self.ranks) and len(set(each)) == 1 for each in times.values() if each)

    def _is_shard(self, role: str) -> bool:
        numbers = map(int, _NUMBER.findall(_NO_RANK.sub("", role)))
        return self.world_size > 1 and any(number in self.ranks for number in numbers)

    def _rename(self, old: str, new: str) -> None:
        """Counts a file that is written under one name and then renamed as written under the new name."""
        latest = next((each for each in reversed(self._writes) if each.name == old), None)
        for write in self._writes:
            if write is latest or write.name.startswith(f"{old}/"):
                write.name = new + write.name[len(old) :]
                write.role = self._role_of(write.name)
        if latest:
            self._learn_numbering(latest)

    def _role_of(self, name: str) -> str:
        role = _METRIC.sub("#", _COUNTS_TRAINING.sub(r"\1#", name))
        role = _COUNTS_SAVES_OR_RANKS.sub(
            lambda found: found[0] if int(found[2]) < self.world_size > 1 else f"{found[1]}#", role
        )
        role = _DRAFT_FOLDER.sub("", role)
        return next((_without(role, at) for at in _numbers(role) if _key(role, at) in self._numbered), role)

    def _learn_numbering(self, write: _Write) -> None:
        """Takes the number in `model-3.pt` as a save's, and not a shard's, if it rose with the step."""
        if write.step is None or write.name in self._names:
            return
        for at in _numbers(write.role):
            if abs(int(at[0]) - write.step) > 1 or int(at[0]) < self.world_size:
                continue
            for other in self._writes:
                rise = 0 if other.step is None else write.step - other.step
                if rise > 0 and any(
                    _key(other.role, was) == _key(write.role, at) and int(at[0]) - int(was[0]) == rise
                    for was in _numbers(other.role)
                ):
                    self._numbered.add(_key(write.role, at))
                    for each in self._writes:
                        each.role = self._role_of(each.name)
                    return


def _roles_of(writes: Iterable[_Write]) -> set[str]:
    return {write.role for write in writes if not write.is_random}


def _shape_of(roles: Iterable[str]) -> list[str]:
    return sorted(_NUMBER.sub("#", role) for role in roles)


def _numbers(role: str) -> list[re.Match[str]]:
    return list(_NUMBER.finditer(role))


def _without(role: str, number: re.Match[str]) -> str:
    return f"{role[: number.start()]}#{role[number.end() :]}"


def _key(role: str, number: re.Match[str]) -> str:
    """Returns the text before a number, which all files of a numbered folder share."""
    return role[: number.start()]
