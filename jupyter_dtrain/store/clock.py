"""Tells time that has passed from steps of the wall clock, as after NTP's correction or a laptop's sleep."""

from __future__ import annotations

import time


def wall_clock_offset() -> float:
    """Returns a figure that is the same in all processes of a machine, and changes only by such a step."""
    return time.time() - time.monotonic()


_FIRST_OFFSET = wall_clock_offset()


def wall_clock_steps() -> int:
    """Returns the seconds by which the wall clock has been stepped in this process's life."""
    return round(wall_clock_offset() - _FIRST_OFFSET)
