"""Starts a library's ranks from one random state, or each would train on the test rows of another's split."""

from __future__ import annotations

import os
import random
import sys
from typing import Any

from ...distribute import generators
from ...protocol.launch import RETRIES_VARIABLE
from ..wrapping import listen
from .shape import is_one_of_several_ranks

_may_draw_same_batches = False


def start_alike() -> bool:
    """Seeds the generators as the job's other ranks and attempts do. Returns False if there can be none."""
    global _may_draw_same_batches
    _may_draw_same_batches = is_one_of_several_ranks()
    may_be_retried = os.environ["DTRAIN_WORLD_SIZE"] == "1" and os.environ[RETRIES_VARIABLE] != "0"
    if is_needed := _may_draw_same_batches or may_be_retried:
        generators.seed_alike()
    return is_needed


def watch(cls: Any, preparing: str) -> None:
    """Gives each rank its own seed at the first `backward`, unless `preparing` has shared out a loader.

    `preparing` names a method of `cls`. Without such a loader, the code draws its own batches, which must
    differ between the ranks.
    """
    listen(cls, preparing, before=_on_loader)
    listen(cls, "backward", before=_on_backward)


def _on_loader(owner: Any, loader: Any = None, *_: Any, **__: Any) -> None:
    global _may_draw_same_batches
    is_stream = isinstance(getattr(loader, "dataset", None), sys.modules["torch"].utils.data.IterableDataset)
    if not (is_stream and hasattr(owner, "setup_dataloaders")):  # Fabric gives each rank all of a stream
        _may_draw_same_batches = False


def _on_backward(*_: Any, **__: Any) -> None:
    global _may_draw_same_batches
    if _may_draw_same_batches and (rank := int(os.environ["DTRAIN_RANK"])):
        seed = (random.getrandbits(32) + rank) % 2**32
        random.seed(seed)
        sys.modules["torch"].manual_seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(seed)
    _may_draw_same_batches = False
