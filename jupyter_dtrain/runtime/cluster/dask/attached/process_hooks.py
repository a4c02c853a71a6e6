"""Hooks imports, output and variables in a process of a shared Dask cluster, for its jobs. Sent as text.

Anyone can import a job's modules. Its variables, output and metrics are told apart by the running task.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator, MutableMapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class ProcessHooks:
    """Serves all the jobs in one process, and undoes its changes when the last one leaves.

    Each job brings its own copy of this module, so jobs find the shared instance in `sys.meta_path`.
    """

    def __init__(self) -> None:
        self.dtrain_jobs: list[Any] = []
        self._replaced: list[tuple[Any, str, Any, Any]] = []  # owner, attribute, original and replacement

    @classmethod
    def get(cls) -> ProcessHooks:
        found: Any = next((each for each in sys.meta_path if hasattr(each, "dtrain_jobs")), None)
        return found or cls()

    def register(self, job: Any) -> None:
        if not self.dtrain_jobs:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        self.dtrain_jobs.append(job)
        self._install()

    def unregister(self, job: Any) -> None:
        self.dtrain_jobs.remove(job)
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in job.imported]:
            del sys.modules[name]
        for path in [path for path in sys.path_importer_cache if path.startswith(str(job.folder))]:
            del sys.path_importer_cache[path]
        if self.dtrain_jobs:
            self._install()  # `rank_channel` may have been among the removed modules
            return
        sys.meta_path.remove(self)
        for owner, name, original, ours in reversed(self._replaced):
            if getattr(owner, name) is ours:
                setattr(owner, name, original)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Finds a module as if the jobs' modules came first in `sys.path`."""
        for job in self.dtrain_jobs:
            if name in job.modules:
                spec = PathFinder.find_spec(name, [str(job.folder / "modules"), *sys.path])
                places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
                if any(str(place).startswith(str(job.folder)) for place in places):
                    job.imported.add(name)
                return spec
        return None

    def current_job(self) -> Any:
        """Returns the job whose task this thread is running, if any."""
        state = sys.modules["distributed.utils"].thread_state
        worker = getattr(state, "execution_state", {}).get("worker")
        task = worker and worker.state.tasks.get(getattr(state, "key", None))
        return next((each for each in self.dtrain_jobs if each.owns(worker, task)), None)

    def _install(self) -> None:
        if any(job.worker for job in self.dtrain_jobs):
            self._replace(sys, "stdout", _Stream)
            self._replace(sys, "stderr", _Stream)
            self._replace(os.environ, "_data", _Variables)
            channel = importlib.import_module("jupyter_dtrain.runtime.protocol.rank_channel")
            self._replace(channel, "report", _Report)

    def _replace(self, owner: Any, name: str, kind: Any) -> None:
        if not any(each[0] is owner and each[1] == name for each in self._replaced):
            original = getattr(owner, name)
            setattr(owner, name, ours := kind(self, original))
            self._replaced.append((owner, name, original, ours))


class _Stream:
    """Replaces stdout or stderr, and gives what a job's task writes to that job."""

    def __init__(self, hooks: ProcessHooks, stream: Any) -> None:
        self._hooks, self._stream = hooks, stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return int((self._hooks.current_job() or self._stream).write(text) or 0)


class _Report:
    """Replaces the function that `dtrain.log` calls, and gives a task's metrics to its job."""

    def __init__(self, hooks: ProcessHooks, report: Any) -> None:
        self._hooks, self._report = hooks, report

    def __call__(self, kind: str, **fields: Any) -> None:
        job = self._hooks.current_job()
        (job.report if job else self._report)(kind, **fields)


class _Variables(MutableMapping[bytes, bytes]):
    """Replaces the data of `os.environ`, so that only a job's own tasks see its variables and secrets."""

    def __init__(self, hooks: ProcessHooks, shared: dict[bytes, bytes]) -> None:
        self._hooks, self._shared = hooks, shared

    def __getitem__(self, name: bytes) -> bytes:
        own = self._own()
        return own[name] if name in own else self._shared[name]

    def __setitem__(self, name: bytes, value: bytes) -> None:
        own = self._own()
        (own if name in own else self._shared)[name] = value

    def __delitem__(self, name: bytes) -> None:
        own = self._own()
        del (own if name in own else self._shared)[name]

    def __iter__(self) -> Iterator[bytes]:
        return iter({**self._shared, **self._own()})

    def __len__(self) -> int:
        return len({**self._shared, **self._own()})

    def _own(self) -> dict[bytes, bytes]:
        job = self._hooks.current_job()
        return job.variables if job else {}
