"""Starts each part of the agreement."""

from __future__ import annotations

from . import clocks, directories, entropy, sigterm


def start() -> None:
    entropy.start()
    clocks.start()
    directories.start()
    sigterm.start()
