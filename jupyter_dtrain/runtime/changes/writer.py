"""Writes what rank 0's code has changed. What can't travel is left out, without losing the rest."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..graph.archive import ArchiveLayout
from ..graph.gymnasium_envs import step_guard
from ..graph.introspection import kinds_of
from ..graph.load_order import load_priority
from ..graph.pickler import PickledValue, Pickler
from ..graph.reducers.arrays import SHARDED
from ..graph.reduction import Invoke
from ..graph.value_paths import Secrets, chain_to, path_to
from ..graph.walking import is_code, is_constant, is_installed, walk
from ..system.log_masking import Masker
from .baseline import Baseline, Changes, Update, pickles_itself
from .holders import Holders
from .sender import JobSender
from .shipped import ShippedBytes
from .summary import ChangeGroup, Summary
from .unavailable import Unavailable

_ABSENT = object()
_MAX_ROUNDS = 10  # how often parts of one value are left out before the whole value is dropped
_FIX = "Use it inside the cell, or make it again here."

_BadPart = tuple[Callable[[Any], bool], str, str]  # a test that finds the part, its fault, and the fix


class ChangeWriter:
    def __init__(
        self,
        sender: JobSender,
        baseline: Baseline,
        secrets: Mapping[str, str],
        max_size: int,
        asked: Container[str],
    ) -> None:
        """Sets up the writer. `max_size` does not apply to variables that were `asked` for by name."""
        self._sender, self._baseline, self._secrets = sender, baseline, Secrets(secrets)
        self._max_size, self._asked, self._masker = max_size, asked, Masker(secrets.values())
        self._rounds: Counter[str] = Counter()
        self._dropped: set[str] = set()
        self._groups: dict[str, ChangeGroup] = {}
        self._problems: dict[str, str] = {}

    def write(
        self,
        folder: Path,
        values: Path,
        before: Mapping[str, Any],
        assigned: Mapping[str, Any],
        changes: Changes,
    ) -> Summary:
        """Writes the changes. `before` has the job's initial variables, stored in the folder `values`."""
        roots = {name: [before.get(name), assigned.get(name)] for name in (*before, *assigned)}
        roots.update({f"<{name}>": [sys.modules.get(name)] for name in sorted(self._baseline.modules)})
        holders = Holders(roots, self._baseline, changes.tokens, self._sender)
        stream_of, reads = holders.streams()

        streams: dict[str, dict[str, Any]] = {}
        for name in sorted(assigned, key=lambda name: load_priority(assigned[name])):
            streams.setdefault(stream_of[name], {})[name] = assigned[name]
        for key, updates in self._group(changes, holders, stream_of).items():
            streams.setdefault(self._groups[key].stream, {})[key] = updates
        records = {stream: self._dump(items) for stream, items in streams.items()}
        self._drop_related_groups()
        records.update({key: [self._elements(key)] for key, group in self._groups.items() if not group.lost})
        ArchiveLayout(records, ShippedBytes(values).find).write(folder)
        return Summary(
            assigned={name: stream_of[name] for name in assigned},
            groups=self._groups,
            sharing=holders.sharing(),
            reads={stream: sorted(names) for stream, names in reads.items()},
            problems=self._problems,
        )

    def _group(
        self, changes: Changes, holders: Holders, stream_of: Mapping[str, str]
    ) -> dict[str, list[Update]]:
        """Sorts the changed objects by the variables that hold them, and returns each group's updates."""
        keys: dict[tuple[str, ...], str] = {}
        payloads: dict[str, list[Update]] = {}
        updates = {update.token: update for update in changes.updates}
        overwritten, replaced = set(changes.overwritten), set(changes.replaced)
        for token in sorted(changes.tokens, key=str):
            names = holders.of(token)
            if names not in keys:
                key = keys[names] = f"<{len(keys)}>"
                self._groups[key], payloads[key] = ChangeGroup(names, stream_of[names[0]], [], [], []), []
            group = self._groups[keys[names]]
            (group.replaced if token in replaced else group.tokens).append(token)
            if token in overwritten:
                group.overwritten.append(token)
            if token in updates:
                payloads[keys[names]].append(self._without_handles(updates[token]))
        return payloads

    def _without_handles(self, update: Update) -> Update:
        """Returns the update without unsendable attributes that were never shipped. Each side has its own."""
        if not (update.edits and update.edits[1]):
            return update
        value, before = self._baseline.objects[update.token], self._baseline.members_of(update.token)
        pickled = _pickled_attributes(value)

        def stays(name: str, member: object) -> bool:
            is_dropped = pickled is not None and pickled.get(name, _ABSENT) is not member
            if not is_dropped and before.attributes.get(name, _ABSENT) is not member:
                return False
            return bool(Pickler(self._sender).record(name, member).faults)

        fields, attributes, items = update.edits
        changed = [pair for pair in attributes.changed if not stays(*pair)]
        guard = step_guard(value)
        removed = [name for name in attributes.removed if name not in guard]
        attributes = attributes._replace(changed=[*changed, *guard.items()], removed=removed)
        return update._replace(edits=(fields, attributes, items))

    def _dump(self, items: dict[str, Any]) -> list[PickledValue]:
        while True:
            pickler, records = Pickler(self._sender), []
            for name in items:
                record = pickler.record(name, items[name])
                if self._check_record(record, items):
                    records.append(record)
                else:  # start afresh, or the next value would refer to the half-pickled objects
                    pickler = Pickler(self._sender)
            if len(records) == len(items):
                return records

    def _check_record(self, record: PickledValue, items: dict[str, Any]) -> bool:
        """Returns whether the record can be written. If not, trims or drops its value for the retry."""
        name = record.name
        if name in self._dropped:
            return True
        bad_parts = [(_is(bad_part), fault) for bad_part, fault in record.faults]
        if not bad_parts and (secret := self._secrets.name_in(record)):
            fix = f'Read os.environ["{secret}"] here instead.'
            self._leave_out(name, items, [(self._secrets.is_in, f"holds the secret {secret}", fix)])
            return False
        for bad_part, fault in record.faults:
            if fault.what == SHARDED:
                self._drop_groups_in(bad_part, f"`{self._shown(name)}` is {SHARDED}. {fault.fix}")
        if bad_parts:
            found = [
                (test, f"is {it.what}", it.fix if it.what == SHARDED else _FIX) for test, it in bad_parts
            ]
            self._leave_out(name, items, found)
            return False
        if record.size > self._max_size and not any(each in self._asked for each in self._holders(name)):
            size = f"`{self._shown(name)}` gained {record.size:,} bytes in the job, which is over --max-size"
            self._drop_value(name, items, f"{size}, so it did not come back. Raise that and submit again.")
            return False
        return True

    def _leave_out(self, name: str, items: dict[str, Any], bad_parts: list[_BadPart]) -> None:
        """Puts an `Unavailable` in place of each bad part, or of the library object that holds it."""
        self._rounds[name] += 1
        shown, value = self._shown(name), items[name]
        known = self._sender.stand_ins
        chains = [[part for _, part in chain_to(value, test, known)] for test, _, _ in bad_parts]
        for chain, (test, what, fix) in zip(chains, bad_parts):
            path = path_to(shown, self._sender.namespace.get(shown), test)
            why = self._masker.mask(f"`{path}` {what}, so it did not come back. {fix}")
            closed = (part for part in chain if not _can_lose_a_part(part, self._baseline.modules))
            whole = next(closed, chain[-1] if chain else value)
            is_native = any(type(part) is Update and part.edits is None for part in chain)
            is_vital = name in self._groups and (is_native or SHARDED in what)
            if whole is value or is_vital or self._rounds[name] > _MAX_ROUNDS:
                self._drop_value(name, items, why)
                return
            self._sender.replace(whole, Invoke(Unavailable, why))
            if name in self._asked:
                self._problems.setdefault(name, why)

    def _drop_value(self, name: str, items: dict[str, Any], why: str) -> None:
        self._dropped.add(name)
        if name in self._groups:
            items[name] = []
            self._drop_group(name, why)
            return
        if not is_constant(items[name]):  # other holders of the value must get the placeholder too
            self._sender.replace(items[name], Invoke(Unavailable, why))
        items[name], self._problems[name] = Unavailable(why), why

    def _drop_group(self, key: str, why: str) -> None:
        self._groups[key] = self._groups[key]._replace(lost=self._groups[key].lost or why)

    def _drop_groups_in(self, sharded: Any, why: str) -> None:
        """Drops the updates inside a sharded module, since sharding took the original apart."""
        parts = walk([sharded]) if "torch.Module" in kinds_of(type(sharded)) else {}
        for key, group in self._groups.items():
            if any(id(self._baseline.objects[token]) in parts for token in group.tokens):
                self._drop_group(key, why)

    def _drop_related_groups(self) -> None:
        """Drops each group whose holders have all lost a group, so that no variable is half updated."""
        lost = {name: group.lost for group in self._groups.values() if group.lost for name in group.holders}
        self._problems.update({name: why for name, why in lost.items() if name not in self._problems})
        for key, group in self._groups.items():
            if lost.keys() >= set(group.holders):
                self._drop_group(key, lost[group.holders[0]])

    def _elements(self, key: str) -> PickledValue:
        record, group = PickledValue(key), self._groups[key]
        record.extents = [self._baseline.memories[token].content() for token in group.overwritten]
        if secret := self._secrets.name_in(record):
            self._drop_group(key, f"`{self._shown(key)}` holds the secret {secret}, so it did not come back.")
            record.extents = []
        return record

    def _holders(self, name: str) -> Iterable[str]:
        return self._groups[name].holders if name in self._groups else (name,)

    def _shown(self, name: str) -> str:
        return next(iter(self._holders(name))).strip("<>")


def _is(bad_part: object) -> Callable[[Any], bool]:
    return lambda value: value is bad_part


def _can_lose_a_part(value: Any, own_modules: Container[str]) -> bool:
    """Returns whether the value may hold a placeholder. A library's object may fail, as on closing a file."""
    cls = type(value)
    if issubclass(cls, (dict, list, tuple, deque, SimpleNamespace)) or "torch.Module" in kinds_of(cls):
        return True
    return not is_code(value) and not is_installed(cls, own_modules) and cls.__module__ != "builtins"


def _pickled_attributes(value: Any) -> Mapping[str, Any] | None:
    """Returns the attributes that a class's own pickle keeps, or None if it uses Python's default."""
    if is_code(value) or not pickles_itself(type(value)):
        return None
    try:
        state = value.__getstate__()
    except Exception:
        return {}
    return state if isinstance(state, dict) else {}
