"""Fixtures that put a backend under test, each with the real parts that it needs."""

from collections.abc import Callable
from dataclasses import dataclass

from jupyter_dtrain.spec.flags import find
from jupyter_dtrain.spec.layers import SUBMIT_FLAGS
from jupyter_dtrain.views.grammar import WHERE
from tests.support.jobs import Gate


@dataclass
class Harness:
    flags: dict
    lose_next_reply: Callable[[], object]  # the backend takes the job, but the follower never hears of it
    leftovers: Callable[[str], list]  # what the backend still holds of a job
    shared: bool = True  # other machines see its jobs
    has_stacks: bool = True
    gate: Callable = Gate

    @property
    def where(self):
        """The flags that say where the jobs are, and not what they are like."""
        return [key for key in self.flags if not find(SUBMIT_FLAGS, key) or key in WHERE]
