"""Paces code that checks a condition, or tries an action, over and over."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def poll_interval(waited: float, shortest: float, longest: float) -> float:
    """Returns a pause that grows with `waited`, so a short wait ends promptly and a long one is cheap."""
    return min(longest, max(shortest, waited / 50))


def retry(
    action: Callable[[], T], tries: int, first_pause: float, is_transient: Callable[[Exception], bool]
) -> T:
    """Calls `action` up to `tries` times while its error is transient. Each pause is twice the last."""
    for number in range(tries - 1):
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
        time.sleep(first_pause * 2**number)
    return action()
