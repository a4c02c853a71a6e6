"""Shares the loading of a DataLoader that has no workers: each rank fetches some rows of each batch.

Nothing is fetched ahead, so the sampler and the dataset are asked just when the kernel would ask them.
"""

from __future__ import annotations

import pickle
import weakref
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import Subset

from ...graph.introspection import full_name
from .. import state
from ..group import world
from . import packing, streams
from .dataset_state import Snapshot

# The batches at which a dataset that each rank loads alone is tried again; later, at multiples of the last.
_TRIALS = (0, 1, 4, 16, 64, 256)
_MOST_GENERATORS = 64  # a dataset with more has one for each sample, and forking them all would be slow
_EXCHANGE_SECONDS, _BYTES_A_SECOND = 0.001, 5e8  # estimates, since a measured time would include waiting


class _Share(NamedTuple):
    """Holds what one rank has loaded of a batch."""

    samples: list[Any]
    failure: packing.Failure | None
    draws: dict[int, bytes]  # the new state of each generator that was used, by its place
    generator_count: int
    seconds: float
    overhead: float  # the seconds that the batch before cost, beyond loading and exchanging


class _Sharing:
    """Decides for one dataset whether to share its loading. Ranks decide alike, from exchanged facts."""

    def __init__(self) -> None:
        self._batches = 0
        self._is_on = self._is_random = False
        self._gain = self._overhead = 0.0
        self._generators: list[Any] = []  # those that only the thorough snapshot may find

    def load(self, dataset: Any, indices: Any) -> list[Any] | None:
        is_due = self._batches in _TRIALS or self._batches % _TRIALS[-1] == 0
        self._batches += 1
        if not (self._is_on or is_due):
            return None
        started, is_trial, self._is_on = perf_counter(), not self._is_on, False
        snapshot = Snapshot(dataset, is_thorough=is_trial)
        self._generators = snapshot.generators if is_trial else self._generators
        held = {id(each): each for each in (*self._generators, *snapshot.generators)}
        generators = streams.global_generators()
        generators += [each for each in held.values() if all(each is not it for it in generators)]
        before = list(map(streams.read, generators))

        content, error = b"", None
        if not snapshot.has_iterator and len(generators) <= _MOST_GENERATORS:
            own, error = self._load_share(dataset, indices, generators, before)
            content = b"" if snapshot.has_changed() else packing.pack(own, snapshot.users_objects)
            content = b"" if is_trial and not packing.can_unpack(content) else content
        sent = perf_counter()
        contents = world().exchange_bytes("loads a batch", content)
        started += perf_counter() - sent

        shares: list[_Share] = []
        if all(contents):
            shares = [own if rank == world().rank else pickle.loads(it) for rank, it in enumerate(contents)]
        if {share.generator_count for share in shares} != {len(generators)}:
            snapshot.restore()
            _set_states(generators, before, [])
            return None
        failed = next((rank for rank, share in enumerate(shares) if share.failure), len(shares))
        _set_states(generators, before, shares[: failed + 1])
        self._decide(shares, sum(map(len, contents)), is_trial)
        self._overhead = 0.0 if is_trial else perf_counter() - started - own.seconds
        for share in shares[failed : failed + 1]:
            raise error if share is own else share.failure.error()  # type: ignore[misc, union-attr]
        return [sample for share in shares for sample in share.samples]

    def _load_share(
        self, dataset: Any, indices: Any, generators: list[Any], before: list[bytes]
    ) -> tuple[_Share, Exception | None]:
        rank, size = world().rank, world().size
        part = indices[len(indices) * rank // size : len(indices) * (rank + 1) // size]
        if rank:  # with the indices in the key, a sequence of seeds can't fall into a cycle
            key = rank, [index for index in indices if type(index) is int]
            for generator, present in zip(generators, before):
                streams.fork(generator, present, key)
            before = list(map(streams.read, generators))
        samples, error, started = [], None, perf_counter()
        try:
            with state.local_work():
                samples = _fetch(dataset, part) if len(part) else []
        except Exception as raised:
            error = raised
        seconds = perf_counter() - started
        after = enumerate(map(streams.read, generators))
        draws = {place: present for place, present in after if present != before[place]}
        failure = None if error is None else packing.Failure.of(error)
        return _Share(samples, failure, draws, len(generators), seconds, self._overhead), error

    def _decide(self, shares: list[_Share], size: int, is_trial: bool) -> None:
        saved = sum(share.seconds for share in shares) - max(share.seconds for share in shares)
        gain = saved - min(share.overhead for share in shares) - _EXCHANGE_SECONDS - size / _BYTES_A_SECOND
        self._gain = gain if is_trial else 0.75 * self._gain + 0.25 * gain
        # Sharing changes the draws, so for random samples a timing must not decide: a rerun would differ.
        self._is_random |= any(share.draws for share in shares)
        self._is_on = self._is_random or self._gain > 0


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


def _set_states(generators: list[Any], before: list[bytes], shares: list[_Share]) -> None:
    """Leaves each generator as the last share that used it did, or else as it was before the batch."""
    states = dict(enumerate(before))
    for share in shares:
        states.update(share.draws)
    for place, generator in enumerate(generators):
        if states[place]:
            streams.write(generator, states[place])
