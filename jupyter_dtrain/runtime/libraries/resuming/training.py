"""Follows one call of `train` or `fit`: resumes it, and keeps each checkpoint that it saves.

Every rank makes the same calls here, and rank 0 decides for all.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import random
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ...checkpoints.records import TRAININGS
from ...frameworks import safe_points
from ...protocol.launch import CHECKPOINTS, JOB_VARIABLE, RETRIES_VARIABLE
from ...protocol.output_paths import OUTPUT_VARIABLE
from ...protocol.rank_channel import RANKS_STOPPING, TRAININGS_BEGUN, beside_channel, in_job
from .identity import Identity
from .kept_files import KeptFiles
from .record import Record, choose, read_all

_T = TypeVar("_T")
# Without --retries, keeping checkpoints may take this long, and then this share of the training's time.
_FREE_SECONDS, _SHARE = 30, 0.05


class RankState(NamedTuple):
    """Holds what a rank knew at one step, beyond what the library's checkpoint has."""

    step: int
    generators: dict[str, Any]
    values: dict[str, Any]  # the adapter's own

    def restore_generators(self) -> None:
        if self.generators:
            random.setstate(self.generators["python"])
            torch.set_rng_state(self.generators["torch"])
        if "numpy" in self.generators:
            import_module("numpy").random.set_state(self.generators["numpy"])
        if "cuda" in self.generators and torch.cuda.is_available():
            torch.cuda.set_rng_state(self.generators["cuda"])


def can_follow(world_size: int) -> bool:
    """Tells whether a training on that many ranks is the whole job's, as a checkpoint must be."""
    if not (in_job() and (rank := safe_points.identity())):
        return False
    return bool(world_size == _group_size() == rank.get("world_size", int(os.environ["DTRAIN_WORLD_SIZE"])))


class Training:
    """Resumes one training from its record, and keeps the checkpoints that it then saves."""

    def __init__(self, identity: Identity, folders: Sequence[Any], given: object) -> None:
        """Puts back an earlier attempt's files. The library saves in `folders`, and was to load `given`."""
        self._rank = torch.distributed.get_rank() if _group_size() > 1 else 0
        nodes = _gather(os.environ["DTRAIN_NODE"])
        self._leaders = sorted(map(nodes.index, set(nodes)))  # the rank that handles each node's files
        self._may_be_retried = os.environ[RETRIES_VARIABLE] != "0"
        output = os.environ[OUTPUT_VARIABLE]
        trainings = Path(output, CHECKPOINTS, TRAININGS)
        places = {str(key): str(each) for key, each in enumerate(folders) if each and not _is_url(each)}
        places |= {"output": output, "work": os.getcwd(), "root": "/"}
        start = str(given) if isinstance(given, (str, os.PathLike)) else ""
        start = "" if start.startswith(output) else start.replace(os.getcwd(), ".")
        new = Record(os.environ[JOB_VARIABLE], 0, identity, start)
        name, self._record = _gather(None if self._rank else _claim(new, trainings, folders))[0] or ("", new)
        self._folder = trainings / name
        self._is_kept = bool(name)
        self._files = KeptFiles(self._folder, places)
        self._saved = list(self._record.names)  # all that the library has saved and not deleted
        self._began, self._spent, self._skips = time.monotonic(), 0.0, False
        self.resumed = self._record if self._record.latest else None
        self._ended: RankState | None = None
        if self.resumed:
            self._put_back()
            self._ended = self._read("ended")

    @property
    def checkpoint(self) -> str:
        """Returns the path of the last whole checkpoint, which every node has."""
        latest = self._record.latest
        return latest if _is_url(latest) else str(self._files.root / latest)

    @property
    def step(self) -> int | None:
        """Returns the step of the last whole checkpoint, or None if there is none."""
        return self._record.step if self._record.latest else None

    def state_at_save(self) -> RankState:
        """Returns this rank's state at the last kept checkpoint, or an empty state if there is none."""
        return self._read("saved") or RankState(0, {}, {})

    def earlier_end(self, step: int) -> RankState | None:
        """Returns the state at the end of an earlier attempt's training, if this one has added no step."""
        is_same = self.resumed and self._ended and self.resumed.step == self._ended.step == step
        return self._ended if is_same else None

    @contextlib.contextmanager
    def saving(self, *, is_needed: bool = False) -> Iterator[None]:
        """Marks a save. A job that may be retried keeps each, and waits until it has left the node."""
        is_due = self._spent <= _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)
        self._skips = not (self._may_be_retried or _gather(is_needed or is_due)[0])
        if self._skips:
            yield
            return
        started, inside = time.monotonic(), 0.0
        try:
            with safe_points.block(awaits_commit=self._may_be_retried):
                entered = time.monotonic()
                yield
                inside = time.monotonic() - entered
        except _NotKept as error:  # the block has raised, so the previous checkpoint still counts
            _say(f"This checkpoint could not be kept for a retry or --resume: {error}")
        self._spent += time.monotonic() - started - inside

    def prepare(self, path: str) -> None:
        """Readies a file or folder that the library is about to save."""
        if not _is_url(path):
            name = self._files.name_of(path)
            self._saved = [*(each for each in self._saved if each != name), name]
            if self._rank in self._leaders:
                self._files.release(path)
            _gather(None)

    def keep(
        self, latest: str, needed: Iterable[Any], state: dict[str, Any], step: int, is_over: bool
    ) -> None:
        """Keeps the checkpoint just saved, or the one before if `latest` is "".

        `needed` has the paths of other checkpoints that it refers to, such as the best one.
        """
        self._follow_deletions()
        if self._skips:
            return
        if latest and not _is_url(latest):
            latest = self._files.name_of(latest)
        latest = latest or self._record.latest
        wanted = {latest, *(self._files.name_of(str(each)) for each in needed if each and not _is_url(each))}
        # A retry has to return the older checkpoints too.
        saved = [name for name in self._saved if self._may_be_retried or name in wanted]
        names = _gather([*filter(self._files.exists, sorted(wanted - {*saved})), *saved])[0]
        self._record = self._record._replace(
            step=step, latest=latest, names=tuple(names), is_over=is_over, has_ended=False
        )
        self._store(self._listings(), "saved", RankState(step, _generators(), state))

    def keep_changes(self) -> None:
        """Keeps the last checkpoint again, if the user's callback has changed its files."""
        if self._skips or not self._record.latest:
            return
        if (listings := self._listings()) != self._record.listings:
            with self.saving(is_needed=True):
                self._store(listings)

    def end(self, step: int, values: dict[str, Any]) -> dict[str, Any]:
        """Records that the library's call has returned, with `values` as its result, and returns the result.

        If an earlier attempt had done all the work, that attempt's result and generators are restored.
        """
        self._follow_deletions()
        if not self._record.latest:
            return values
        if ended := self.earlier_end(step):
            ended.restore_generators()
            values = ended.values
        self._record = self._record._replace(is_over=self._record.step == step, has_ended=True)
        with self.saving(is_needed=True):
            self._store(None, "ended", RankState(step, _generators(), values))
        return values

    def _put_back(self) -> None:
        """Gives each node the checkpoints that it had, and says where the training resumes."""
        for is_first in (True, False):  # in turn, since the nodes may share a disk
            if self._rank in self._leaders and is_first == (self._rank == 0):
                node = self._leaders.index(self._rank)
                self._files.put_back(self._record.listings, node, len(self._leaders))
            _gather(None)
        if not self._rank:
            place = self._files.path_of(self._record.latest) if not _is_url(self._record.latest) else None
            shown = str(place or self._record.latest).replace(f"{os.getcwd()}/", "")
            _say(f"The training resumes at step {self._record.step}, from {shown}.")

    def _follow_deletions(self) -> None:
        """Deletes from the other nodes' disks the checkpoints that the library has deleted from node 0's."""
        _gather(None)
        deleted = _gather([name for name in self._saved if not self._files.exists(name)])[0]
        self._saved = [name for name in self._saved if name not in deleted]
        if self._rank in self._leaders[1:]:
            self._files.remove(deleted)

    def _listings(self) -> tuple[dict[str, str], ...]:
        """Returns each node's files of the kept checkpoints."""
        _gather(None)
        listings = _gather(self._files.listing(self._record.names) if self._rank in self._leaders else {})
        return tuple(listings[rank] for rank in self._leaders)

    def _store(
        self, listings: tuple[dict[str, str], ...] | None, moment: str = "", state: RankState | None = None
    ) -> None:
        """Writes the record, any listed files, and the ranks' `state` under the name `moment`."""
        is_stopping, states = zip(*_gather((beside_channel(RANKS_STOPPING).exists(), state)))
        if any(is_stopping):  # a callback may stop the training on SIGTERM, which does not finish it
            self._record = self._record._replace(is_over=False, has_ended=False)
        self._record = self._record._replace(listings=listings or self._record.listings)
        if not self._is_kept or self._rank not in self._leaders:
            return
        try:
            if listings:
                self._files.keep(listings, self._leaders.index(self._rank))
            if not self._rank:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._record.write(self._folder)
                if moment:
                    (self._folder / f"{moment}.pickle").write_bytes(pickle.dumps(states))
        except OSError as error:
            raise _NotKept(error) from None

    def _read(self, moment: str) -> RankState | None:
        """Returns this rank's state. If the number of ranks has changed, it has no generators."""
        file = self._folder / f"{moment}.pickle"
        states = _gather(pickle.loads(file.read_bytes()) if not self._rank and file.exists() else None)[0]
        if not states:
            return None
        state: RankState = states[self._rank if len(states) == _group_size() else 0]
        return state if len(states) == _group_size() else state._replace(generators={})


class _NotKept(Exception):
    """Says that a checkpoint can't be put into `checkpoint_dir()`. The training goes on."""


def _claim(new: Record, trainings: Path, folders: Sequence[Any]) -> tuple[str, Record] | None:
    """Chooses the training's folder, and returns its name and its record so far, or None to keep nothing."""
    if beside_channel(RANKS_STOPPING).exists():  # it may start from a training that was cut short
        return None
    begun = beside_channel(TRAININGS_BEGUN)  # a file, since the code may spawn new ranks for each training
    taken = begun.read_text().split() if begun.exists() else []
    records, new = read_all(trainings), new._replace(number=len(taken))
    free = {name: record for name, record in records.items() if name not in taken}
    checkpoints = Path(os.path.realpath(trainings.parent))
    saves_there = any(Path(os.path.realpath(each)).is_relative_to(checkpoints) for each in folders if each)
    may_skip = not saves_there and any(each.name != TRAININGS for each in checkpoints.glob("*"))
    if (name := choose(new, free, may_skip=may_skip)) and _still_exists(records[name].latest):
        old = records[name]
        is_last = all(each.number <= old.number for each in records.values())
        # With --resume, the user wants more of the last training, which a time limit may have stopped.
        goes_on = old.job != new.job and (is_last or old.identity.length != new.identity.length)
        kept = {field: getattr(old, field) for field in ("step", "latest", "names", "listings")}
        new = new._replace(**kept, is_over=old.is_over and not goes_on)
    else:
        if any(each.number == new.number for each in free.values()):
            _say("The training starts over: the checkpoint has another model, other settings or other data.")
        name = f"{new.number}-{os.urandom(4).hex()}"
    begun.write_text(" ".join([*taken, name]))
    return name, new


def _still_exists(latest: str) -> bool:
    """Tells whether a checkpoint is there. One in a bucket is not kept, so it may have been deleted."""
    if not _is_url(latest):
        return True
    system, path = import_module("fsspec.core").url_to_fs(latest)
    return bool(system.exists(path))


def _is_url(path: object) -> bool:
    return "://" in str(path)


def _generators() -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def _group_size() -> int:
    group = torch.distributed
    return int(group.get_world_size()) if group.is_available() and group.is_initialized() else 1


def _gather(value: _T) -> list[_T]:
    """Returns every rank's value, once all ranks have come here."""
    values = [value] * _group_size()
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def _say(text: str) -> None:
    print(f"dtrain: {text}", file=sys.stderr)
