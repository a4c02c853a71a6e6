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
    """Waits to be stopped after an error, which rank 0 is about to reach too.

    A report would stop rank 0 early, and only its output and variables are kept.
    """
    if rank and state.is_in_step():
        time.sleep(_SECONDS_FOR_RANK_0)


def finish() -> None:
    """Runs on every rank once the code has ended without an error, before the results are saved."""
    effects.finish()
    state.stop()
