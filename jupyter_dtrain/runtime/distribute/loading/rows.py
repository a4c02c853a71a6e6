"""Shares the loading of a DataLoader that has no workers: each rank fetches some rows of each batch.

Nothing is fetched ahead, so the sampler and the dataset are asked just when the kernel would ask them.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Iterable
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import Subset

from ...graph.introspection import full_name
from .. import state
from ..failure import Failure
from ..group import world
from . import generator_states, packing
from .dataset_state import Snapshot

_BETWEEN_TRIALS = 256  # the batches after which sharing is tried again
_RETRIALS = (1, 4, 16, 64)  # further trials, for a dataset that changes only at first, as by opening a file
_MOST_GENERATORS = 64  # a dataset with more has one for each sample, and forking them all would be slow
_EXCHANGE_SECONDS, _BYTES_A_SECOND = 0.001, 5e8  # estimates, since a measured time would include waiting


class _Share(NamedTuple):
    """Holds one rank's rows of a batch, with what it took to load them."""

    samples: list[Any]
    error: Exception | Failure | None  # a Failure if it comes from another rank
    draws: dict[int, bytes]  # the new state of each generator that was used, by its index
    generator_count: int
    seconds: float
    overhead: float  # the seconds that the batch before cost, beyond loading and exchanging


class _Batch:
    """Loads shares of one batch, each from generator states of its own, whichever rank loads it."""

    def __init__(self, dataset: Any, indices: Any, held: list[Any]) -> None:
        self._dataset, self._indices = dataset, indices
        self.generators = generator_states.global_generators()
        known = set(map(id, self.generators))
        self.generators += {id(each): each for each in held if id(each) not in known}.values()
        self._before = self._present = list(map(generator_states.read, self.generators))

    def load_share(self, rank: int, overhead: float = 0.0) -> _Share:
        """Loads the rows that belong to `rank`. An error is returned in the share, and not raised."""
        count, size = len(self._indices), world().size
        part = self._indices[count * rank // size : count * (rank + 1) // size]
        self.set_states([])
        if rank:  # with the indices in the key, the seeds of later batches can't repeat in a cycle
            key = rank, [index for index in self._indices if type(index) is int]
            for generator, before in zip(self.generators, self._before):
                generator_states.fork(generator, before, key)
        start = list(map(generator_states.read, self.generators)) if rank else self._before
        samples, error, started = [], None, perf_counter()
        try:
            samples = _fetch(self._dataset, part) if len(part) else []
        except Exception as raised:
            error = raised
        seconds = perf_counter() - started
        self._present = list(map(generator_states.read, self.generators))
        draws = {place: each for place, each in enumerate(self._present) if each != start[place]}
        return _Share(samples, error, draws, len(self.generators), seconds, overhead)

    def join(self, shares: Iterable[_Share]) -> list[Any]:
        """Returns the samples of all shares, or raises the first error."""
        done = []
        for share in shares:
            done.append(share)
            if share.error is not None:
                break
        self.set_states(done)
        if (error := done[-1].error) is not None:
            raise error.error() if isinstance(error, Failure) else error
        return [sample for share in done for sample in share.samples]

    def set_states(self, shares: list[_Share]) -> None:
        """Leaves each generator as the last share that used it did, or else as it was before the batch."""
        states = dict(enumerate(self._before))
        for share in shares:
            states.update(share.draws)
        for place, generator in enumerate(self.generators):
            if states[place] != self._present[place]:
                generator_states.write(generator, states[place])
        self._present = list(states.values())


class _Sharing:
    """Decides for one dataset whether to share its loading. Ranks decide alike, from exchanged facts."""

    def __init__(self) -> None:
        self._batches = 0
        self._is_on = self._is_possible = self._is_random = False
        self._gain = self._overhead = 0.0
        self._generators: list[Any] = []  # those that only the thorough snapshot may find

    def load(self, dataset: Any, indices: Any) -> list[Any] | None:
        """Returns a batch's samples, or None if torch is to load them as usual."""
        is_retrial = self._batches in _RETRIALS and not self._is_possible
        is_due = is_retrial or self._batches % _BETWEEN_TRIALS == 0
        self._batches += 1
        if self._is_on or is_due:
            return self._load_together(dataset, indices)
        if self._is_random:  # draws as if shared, or else a timing would decide the results
            held = [*self._generators, *Snapshot(dataset, is_thorough=False).generators]
            batch = _Batch(dataset, indices, held)
            return batch.join(map(batch.load_share, range(world().size)))
        return None

    def _load_together(self, dataset: Any, indices: Any) -> list[Any] | None:
        """Loads this rank's share, and returns all ranks' samples, or None if they can't be shared.

        It also estimates the time saved, which decides whether the next batch is shared.
        """
        started, is_trial = perf_counter(), not self._is_on
        snapshot = Snapshot(dataset, is_thorough=not self._is_possible)
        snapshot.gather_outputs()
        if not self._is_possible:
            self._generators = snapshot.generators
        batch, content = _Batch(dataset, indices, [*self._generators, *snapshot.generators]), b""
        if not snapshot.has_iterator and len(batch.generators) <= _MOST_GENERATORS:
            with state.local_work():
                own = batch.load_share(world().rank, self._overhead)
                content = b"" if snapshot.has_changed() else _pack(own, snapshot, is_trial)
        sent = perf_counter()
        contents = world().exchange_bytes("loads a batch", content)
        started += perf_counter() - sent

        shares: list[_Share] = []
        if all(contents):
            with state.local_work():
                shares = [own if n == world().rank else pickle.loads(it) for n, it in enumerate(contents)]
        self._is_possible = {share.generator_count for share in shares} == {len(batch.generators)}
        if not self._is_possible:
            self._is_on = self._is_random = False
            snapshot.restore()
            batch.set_states([])
            return None
        saved = sum(share.seconds for share in shares) - max(share.seconds for share in shares)
        exchange = _EXCHANGE_SECONDS + sum(map(len, contents)) / _BYTES_A_SECOND
        gain = saved - exchange - min(share.overhead for share in shares)
        self._gain = gain if is_trial else 0.75 * self._gain + 0.25 * gain
        self._is_on = self._gain > 0
        self._is_random |= any(share.draws for share in shares)
        self._overhead = 0.0 if is_trial else perf_counter() - started - own.seconds
        return batch.join(shares)


def _pack(share: _Share, snapshot: Snapshot, is_trial: bool) -> bytes:
    """Returns a share's bytes, which are empty if the other ranks can't use a copy of it."""
    if isinstance(share.error, Exception):
        share = share._replace(error=Failure.of(share.error))
    content = packing.pack(share, snapshot.users_objects)
    return b"" if is_trial and not packing.can_unpack(content) else content


_sharings: dict[int, _Sharing] = {}  # by the dataset's id, since a dataset may be unhashable


def load(dataset: Any, indices: Any) -> list[Any] | None:
    """Returns a batch's samples, loaded by all ranks together, or None if each must load them all."""
    is_sequence = isinstance(indices, (list, tuple, range)) or getattr(indices, "ndim", 0) > 0
    if not is_sequence or len(indices) < 2 or not _has_separate_rows(dataset):
        return None
    if id(dataset) not in _sharings:
        try:
            weakref.finalize(dataset, _sharings.pop, id(dataset))
        except TypeError:  # a list or a tuple, which has nothing to load
            return None
        _sharings[id(dataset)] = _Sharing()
    return _sharings[id(dataset)].load(dataset, indices)


def _has_separate_rows(dataset: Any) -> bool:
    """Tells whether a sample is the same in any batch. Code that gets all indices may pad to the longest."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is None:
        return not getattr(dataset, "__getitems__", None)
    if method is getattr(Subset, "__getitems__", None):
        return _has_separate_rows(dataset.dataset)
    return full_name(type(dataset)) == "datasets.arrow_dataset.Dataset" and dataset.format["type"] != "custom"


def _fetch(dataset: Any, indices: Any) -> list[Any]:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
