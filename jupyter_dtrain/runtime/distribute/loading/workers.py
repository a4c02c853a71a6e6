"""Shares the loading of a DataLoader that has workers: the ranks' workers load whole batches in turn.

Every rank runs torch's own iterator over all batches, so that the sampler is asked as in the kernel. A worker
skips the batches of other ranks. An `IterableDataset` can't skip any, so rank 0 reads it for all.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils import data

from ....errors import DTrainError
from .. import state
from ..failure import Failure
from ..group import world
from . import generator_states, packing, tensor_datasets
from .dataset_state import Snapshot


class _Task(NamedTuple):
    """Holds a worker's answer for one batch."""

    indices: Any
    batch: list[Any]  # empty if the batch is another rank's


class _Worker:
    """Runs in a worker, as its `worker_init_fn`, and then fetches this rank's batches."""

    def __init__(self, initialise: Callable[[int], object] | None) -> None:
        self._initialise, self._rank, self._size = initialise, world().rank, world().size
        self._is_forked = self._changes_state = False
        self._fetches = 0

    def __call__(self, number: int) -> None:
        """Runs the user's `worker_init_fn`, and makes torch use this object as the worker's fetcher."""
        kinds, dataset = data._DatasetKind, data.get_worker_info().dataset
        create = kinds.create_fetcher

        def create_fetcher(kind: Any, source: Any, *args: Any) -> Any:
            fetcher = create(kind, source, *args)
            if source is not dataset:
                return fetcher
            self._fetcher, self._turn, self._skipped = fetcher, number, list[Any]()
            return self

        if self._initialise:
            self._initialise(number)
        kinds.create_fetcher = staticmethod(create_fetcher)

    def fetch(self, indices: Any) -> _Task:
        """Loads a batch if it is this rank's turn. It skips any other, unless loading changes the dataset."""
        is_own = self._turn % self._size == self._rank
        self._turn += 1
        if is_own:
            return _Task(indices, [self._load(indices)])
        self._skipped.append(indices)
        if self._changes_state:
            snapshot = self._snapshot()
            self._catch_up()
            self._changes_state = snapshot.has_changed()
        return _Task(indices, [])

    def _load(self, indices: Any) -> Any:
        """Returns a batch. If loading changes the dataset, as a counter does, skipped batches go first."""
        snapshot = self._snapshot()
        if snapshot.has_iterator:
            self._catch_up()
        try:
            batch = self._fetcher.fetch(indices)
            self._changes_state = snapshot.has_changed()
            if self._changes_state and self._skipped:
                snapshot.restore()
                self._catch_up()
                batch = self._fetcher.fetch(indices)
            return batch
        finally:
            self._skipped.clear()

    def _catch_up(self) -> None:
        """Loads the skipped batches, only for the changes that this makes to the dataset."""
        while self._skipped:
            with suppress(Exception):  # the rank whose batch it is reports the error
                self._fetcher.fetch(self._skipped.pop(0))

    def _snapshot(self) -> Snapshot:
        """Returns a snapshot of the dataset. The first call also gives this rank its own random numbers."""
        snapshot = Snapshot(self._fetcher.dataset, self._fetcher.collate_fn, is_thorough=not self._is_forked)
        if self._rank and not self._is_forked:  # torch has seeded this worker alike on every rank
            generators = {
                id(each): each for each in (*generator_states.global_generators(), *snapshot.generators)
            }
            for generator in generators.values():
                generator_states.fork(generator, generator_states.read(generator), self._rank)
        self._is_forked = True
        return snapshot


class _Receiver:
    """Takes an iterator's batches from the ranks that have loaded them."""

    def __init__(self, loader: Any) -> None:
        self._is_stream = isinstance(loader.dataset, data.IterableDataset)
        self._source = loader.dataset, loader.batch_sampler is not None, loader.collate_fn, loader.drop_last
        self._unread = 0  # the batches of a stream that came from rank 0, and not from this rank's workers

    def next_batch(self, iterator: Any, from_workers: Callable[[], Any]) -> Any:
        """Returns the next batch, from this rank's workers or from the rank that has loaded it."""
        if not iterator._num_yielded:  # persistent workers have begun another pass
            self._unread = 0
        if not state.is_in_step():
            return self._load_alone(iterator, from_workers)
        own: list[Any] = []
        try:
            if not self._is_stream:
                own = from_workers().batch
            elif world().rank:
                self._unread += 1
            else:
                own = [from_workers()]
            content = packing.pack(own) if own else b""
            if own and not content:
                raise DTrainError(
                    "A batch from a DataLoader's worker can't be pickled for the other ranks. "
                    "Give the DataLoader num_workers=0, so that each rank loads it."
                )
        except Exception as error:
            if self._is_stream or not isinstance(error, StopIteration):  # a sampler ends alike on all ranks
                world().exchange_bytes("loads a batch", packing.pack(Failure.of(error)))
            raise
        contents = enumerate(world().exchange_bytes("loads a batch", content))
        answers = [pickle.loads(each) for rank, each in contents if each and rank != world().rank]
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.error()
        return own[0] if own else _pinned(iterator, answers[0][0])

    def _load_alone(self, iterator: Any, from_workers: Callable[[], Any]) -> Any:
        """Returns the next batch without an exchange, for code that is not in step, such as a thread."""
        while self._unread:
            self._unread -= 1
            with suppress(Exception):  # the code has had this error from rank 0
                from_workers()
        answer = from_workers()
        if self._is_stream:
            return answer
        if answer.batch:
            return answer.batch[0]
        return _pinned(iterator, data._utils.fetch._MapDatasetFetcher(*self._source).fetch(answer.indices))


def patch(loaders: Any, iterators: Any) -> None:
    """Patches torch's classes of loaders and of their iterators, so that the ranks' workers take turns."""
    get_iterator, next_data = loaders._get_iterator, iterators._next_data
    receivers: WeakKeyDictionary[Any, _Receiver] = WeakKeyDictionary()

    @functools.wraps(get_iterator)
    def get_shared_iterator(loader: Any) -> Any:
        is_cheap = tensor_datasets.can_select(loader.dataset, loader.collate_fn)
        if not loader.num_workers or is_cheap or not state.is_in_step():
            return get_iterator(loader)
        Snapshot(loader.dataset, loader.collate_fn, is_thorough=True).gather_outputs()
        iterator = get_iterator(_taking_turns(loader))
        receivers[iterator] = _Receiver(loader)
        return iterator

    @functools.wraps(next_data)
    def next_shared_data(iterator: Any) -> Any:
        if iterator not in receivers:
            return next_data(iterator)
        return receivers[iterator].next_batch(iterator, functools.partial(next_data, iterator))

    loaders._get_iterator, iterators._next_data = get_shared_iterator, next_shared_data


def _taking_turns(loader: Any) -> Any:
    """Returns a copy of the loader whose workers load only this rank's batches."""
    if isinstance(loader.dataset, data.IterableDataset):
        return loader
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), worker_init_fn=_Worker(loader.worker_init_fn), in_order=True)
    if _can_run_ahead(loader.batch_sampler):
        copy.prefetch_factor *= world().size  # so that each rank's workers have as many batches as before
    return copy


def _can_run_ahead(batches: Any) -> bool:
    """Tells whether a batch sampler can be asked for its batches early, without the code noticing."""
    sampler: Any = batches.sampler if type(batches) is data.BatchSampler else None
    is_private = type(sampler) is data.RandomSampler and sampler.generator is None
    return is_private or type(sampler) is data.SequentialSampler


def _pinned(iterator: Any, batch: Any) -> Any:
    is_wanted = getattr(iterator, "_pin_memory", False)
    return data._utils.pin_memory.pin_memory(batch) if is_wanted else batch
