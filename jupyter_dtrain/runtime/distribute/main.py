"""Turns distribution on and off in a rank."""

from __future__ import annotations

import time

from ..system.import_hooks import when_imported
from . import by_hand, generators, own_gpus, state
from .agreement import main as agreement
from .effects import main as effects
from .loading import main as loading

_SECONDS_FOR_RANK_0 = 5


def start() -> None:
    """Prepares the rank before the kernel's values are loaded, so that they refer to what is patched."""
    own_gpus.hide_others()
    state.start()
    generators.seed_alike()
    agreement.start()
    loading.start()
    by_hand.watch()
    effects.start()
    when_imported("torch", _split_calls)


def _split_calls(_: object) -> None:
    from .split import calls

    calls.patch()


def let_rank_0_fail_first(rank: int) -> None:
    """Delays the report of another rank's error, since rank 0 is about to raise the same one.

    The report would stop rank 0 early, and only rank 0's output and variables are kept.
    """
    if rank and state.is_in_step():
        time.sleep(_SECONDS_FOR_RANK_0)


def finish() -> None:
    """Ends distribution after the code has run without an error, and before the results are saved."""
    effects.finish()
    state.stop()
