"""Fixtures that put a backend under test, each with the real parts that it needs."""

import contextlib
import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jupyter_dtrain.spec.flags import find
from jupyter_dtrain.spec.layers import SUBMIT_FLAGS
from jupyter_dtrain.views.parsing.grammar import WHERE
from tests.support.folders import paths_under
from tests.support.jobs import Gate


@dataclass
class Harness:
    """Gives the contract tests what they need to use one backend, and to inspect it."""

    flags: dict
    lose_next_reply: Callable[[], object]  # the backend takes the job, but the follower never hears of it
    leftovers: Callable[[str], list]  # what the backend still holds of a job
    shared: bool = True  # other machines see its jobs
    has_stacks: bool = True
    gate: Callable = Gate
    read_object: Callable[[str], bytes] | None = None  # on a cloud: reads an object from `leftovers`

    def contents(self, job_id):
        """Yields the bytes of each record, object and file that the backend holds of a job."""
        for each in self.leftovers(job_id):
            yield str(each).encode()
            with contextlib.suppress(OSError):  # it has gone, or is not a file
                if self.read_object and isinstance(each, str):
                    content = self.read_object(each)
                    yield gzip.decompress(content) if each.endswith(".gz") else content
            for path in [each, *paths_under(each)] if isinstance(each, Path) else ():
                with contextlib.suppress(OSError):
                    yield path.read_bytes() if path.is_file() else b""

    @property
    def where(self):
        """Returns the flags that say where the jobs are, without those that describe a job."""
        return [key for key in self.flags if not find(SUBMIT_FLAGS, key) or key in WHERE]
