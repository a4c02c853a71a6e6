"""Turns distribution on and off in a rank."""

from __future__ import annotations

from . import by_hand, generators, state


def start() -> None:
    """Prepares the rank before the kernel's values are loaded, so that they refer to what is patched."""
    state.start()
    generators.seed_alike()
    by_hand.watch()


def finish() -> None:
    """Runs on every rank once the code has ended without an error, before the results are saved."""
    state.stop()
