"""Starts the modules that make seeds, clocks, directories and SIGTERM the same on all ranks."""

from __future__ import annotations

from . import clocks, directories, entropy, sigterm


def start() -> None:
    entropy.start()
    clocks.start()
    directories.start()
    sigterm.start()
