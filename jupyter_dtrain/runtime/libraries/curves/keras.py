"""Reports what Keras's `fit` adds to its `History`, at the number of epochs done."""

from __future__ import annotations

import math
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any

from ...frameworks.process_groups import own_rank
from ..wrapping import listen
from .reporting import mute_writers, report

_SECONDS_APART = 3  # between reports within an epoch, since reading a value waits for the device


@dataclass
class _Epoch:
    """Holds the progress of the running epoch."""

    number: int
    length: int | None  # in batches, if known
    batches: int = 0
    next_report: float = math.inf


_epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()  # by list of callbacks


def adapt(callbacks: Any) -> None:
    # `History` runs after the user's callbacks, so it also gets the values that they add.
    listen(callbacks.History, "on_epoch_end", after=_on_epoch_end)
    listen(callbacks.CallbackList, "on_epoch_begin", before=_on_epoch_begin)
    listen(callbacks.CallbackList, "on_train_batch_end", after=_on_batch_end)
    mute_writers(callbacks.TensorBoard, "on_train_batch_end", "on_epoch_end", "on_test_end")


def _on_epoch_end(history: Any, epoch: int, logs: Any = None) -> None:
    if _has_own_values(history.model):
        report(epoch + 1, logs)


def _on_epoch_begin(callbacks: Any, epoch: int, logs: Any = None) -> None:
    previous = _epochs.get(callbacks)
    _epochs[callbacks] = _Epoch(
        epoch, callbacks.params.get("steps") or (previous.batches if previous else None)
    )


def _on_batch_end(callbacks: Any, batch: int, logs: Any = None) -> None:
    """Reports the means so far of a long epoch, at the fraction of it that is done."""
    epoch, now = _epochs[callbacks], time.monotonic()
    is_first, epoch.batches = not epoch.batches, batch + 1
    is_due = now >= epoch.next_report
    if is_first or is_due:  # the first batch doesn't count towards the time, since it compiles the model
        epoch.next_report = now + _SECONDS_APART
    if not (is_due and _has_own_values(callbacks.model)):
        return
    if not epoch.length:  # there is no fraction, so these curves have batches as their steps
        report(epoch.batches, {f"batch_{name}": value for name, value in logs.items()})
    elif epoch.batches < epoch.length:
        report(epoch.number + epoch.batches / epoch.length, logs)


def _has_own_values(model: Any) -> bool:
    """Tells whether this rank should report. Where several ranks train one model, only rank 0 does."""
    replicas = getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1)
    return own_rank() == 0 or (replicas == 1 and os.environ.get("DTRAIN_FRAMEWORK") != "jax")
