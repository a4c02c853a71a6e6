"""Patches torch's loader classes, so that nothing is added to the user's loaders and datasets."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

from ...system.import_hooks import when_imported
from .. import state


def start() -> None:
    when_imported("torch.utils.data", _patch)


def _patch(data: Any) -> None:
    from . import rows, tensor_datasets, workers

    with suppress(AttributeError):  # in a torch without these internals, each rank loads every batch
        fetchers = data._utils.fetch._MapDatasetFetcher
        fetch = fetchers.fetch

        @functools.wraps(fetch)
        def fetch_with_others(fetcher: Any, indices: Any) -> Any:
            if fetcher.auto_collation:
                if batch := tensor_datasets.select(fetcher.dataset, fetcher.collate_fn, indices):
                    return batch
                if state.is_in_step() and (samples := rows.load(fetcher.dataset, indices)):
                    return fetcher.collate_fn(samples)
            return fetch(fetcher, indices)

        fetchers.fetch = fetch_with_others
        workers.patch(data.DataLoader, data.dataloader._MultiProcessingDataLoaderIter)
