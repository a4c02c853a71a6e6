"""Defines what is stored about a training, and chooses the record that a new training goes on from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...system.files import write_atomically
from .identity import Identity
from .kept_files import KeptFiles, Listing

_FILE = "record.json"


class Record(NamedTuple):
    """Describes one training, and the checkpoints that are kept of it."""

    job: str
    number: int  # of the training, among those that its attempt began
    identity: Identity
    given: str  # the checkpoint that the code told the library to start from, or ""
    step: int = 0
    latest: str = ""  # the name of the checkpoint to resume from, or its URL
    names: tuple[str, ...] = ()  # of all kept checkpoints, the oldest first
    listings: tuple[Listing, ...] = ()  # the files that each node had
    is_over: bool = False  # the library was told to stop at `step`
    has_ended: bool = False  # the library's call returned, at `step` or later

    def write(self, folder: Path) -> None:
        write_atomically(folder / _FILE, json.dumps(self._asdict()), mode=0o666)


def read_all(trainings: Path) -> dict[str, Record]:
    """Returns, by the name of its folder, each record whose files are as they were saved."""
    records = {}
    for file in trainings.glob(f"*/{_FILE}"):
        record = Record(**json.loads(file.read_bytes()))
        if KeptFiles(file.parent, {}).are_intact(record.listings):
            records[file.parent.name] = record._replace(identity=Identity(*record.identity))
    return records


def choose(new: Record, records: Mapping[str, Record], *, may_skip: bool) -> str | None:
    """Returns the name of the record that the `new` training goes on from, or None if it has none.

    `may_skip` means that the code has checkpoints of its own, by which it may skip a training that is done.
    """
    names = [name for name in records if not _starts_elsewhere(new, records[name])]
    names.sort(key=lambda name: (records[name].number, name))
    same = (name for name in names if records[name].identity == new.identity)
    in_turn = (name for name in names if records[name].number == new.number)
    return next(iter([*same, *(name for name in in_turn if _may_be(new, records[name], may_skip))]), None)


def _may_be(new: Record, old: Record, may_skip: bool) -> bool:
    """Tells whether a training goes on from the record with its number, although their identities differ."""
    differences = {
        side for side, one, other in zip(Identity._fields, new.identity, old.identity) if one != other
    }
    if "model" in differences:
        return False
    if new.job != old.job and (not old.has_ended or "length" in differences):  # --resume may change the rest
        return True
    if not old.has_ended:  # the data may be split at random, or the folder named by the clock
        return differences <= {"data", "weights"}
    return differences == {"weights"} and not may_skip  # the model may start at random


def _starts_elsewhere(new: Record, old: Record) -> bool:
    """Tells whether the code of a job with --resume names a checkpoint that the earlier code did not."""
    return new.job != old.job and new.given not in ("", old.given)
