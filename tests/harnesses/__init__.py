"""Fixtures that put a backend under test, each with the real parts that it needs."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Harness:
    flags: dict
    lose_next_reply: Callable[[], object]  # the backend takes the job, but the follower never hears of it
    leftovers: Callable[[str], list]  # what the backend still holds of a job
