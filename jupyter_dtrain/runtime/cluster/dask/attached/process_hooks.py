"""What hosted jobs change in a process of a shared Dask cluster, and how it is undone. Travels as text.

Their modules can be imported by anyone. Their variables, output and metrics are told apart by task.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator, MutableMapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class ProcessHooks:
    """One for each process, while it has a tenant. It is found in `sys.meta_path`."""

    def __init__(self) -> None:
        self.dtrain_tenants: list[Any] = []
        self._replaced: list[tuple[Any, str, Any, Any]] = []  # an owner, a name, what was there and ours

    @classmethod
    def here(cls) -> ProcessHooks:
        found: Any = next((each for each in sys.meta_path if hasattr(each, "dtrain_tenants")), None)
        return found or cls()

    def admit(self, tenant: Any) -> None:
        if not self.dtrain_tenants:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        self.dtrain_tenants.append(tenant)
        self._furnish()

    def see_off(self, tenant: Any) -> None:
        self.dtrain_tenants.remove(tenant)
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in tenant.imported]:
            del sys.modules[name]
        for path in [path for path in sys.path_importer_cache if path.startswith(str(tenant.folder))]:
            del sys.path_importer_cache[path]
        if self.dtrain_tenants:
            self._furnish()  # `channel` may have been among the modules
            return
        sys.meta_path.remove(self)
        for owner, name, original, ours in reversed(self._replaced):
            if getattr(owner, name) is ours:
                setattr(owner, name, original)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As if the tenant's modules came first in `sys.path`."""
        for tenant in self.dtrain_tenants:
            if name in tenant.modules:
                spec = PathFinder.find_spec(name, [str(tenant.folder / "modules"), *sys.path])
                places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
                if any(str(place).startswith(str(tenant.folder)) for place in places):
                    tenant.imported.add(name)
                return spec
        return None

    def at_work(self) -> Any:
        """The tenant for whom this thread is working, if any."""
        state = sys.modules["distributed.utils"].thread_state
        worker = getattr(state, "execution_state", {}).get("worker")
        task = worker and worker.state.tasks.get(getattr(state, "key", None))
        return next((each for each in self.dtrain_tenants if each.owns(worker, task)), None)

    def _furnish(self) -> None:
        if any(tenant.worker for tenant in self.dtrain_tenants):
            self._replace(sys, "stdout", _Stream)
            self._replace(sys, "stderr", _Stream)
            self._replace(os.environ, "_data", _Variables)
            self._replace(
                importlib.import_module("jupyter_dtrain.runtime.protocol.rank_channel"), "report", _Report
            )

    def _replace(self, owner: Any, name: str, kind: Any) -> None:
        if not any(each[0] is owner and each[1] == name for each in self._replaced):
            original = getattr(owner, name)
            setattr(owner, name, ours := kind(self, original))
            self._replaced.append((owner, name, original, ours))


class _Stream:
    def __init__(self, house: ProcessHooks, stream: Any) -> None:
        self._house, self._stream = house, stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return int((self._house.at_work() or self._stream).write(text) or 0)


class _Report:
    """What `dtrain.log` calls."""

    def __init__(self, house: ProcessHooks, report: Any) -> None:
        self._house, self._report = house, report

    def __call__(self, kind: str, **fields: Any) -> None:
        tenant = self._house.at_work()
        (tenant.report if tenant else self._report)(kind, **fields)


class _Variables(MutableMapping[bytes, bytes]):
    """Behind `os.environ`. A job's variables and secrets are there for its own tasks, and for no others."""

    def __init__(self, house: ProcessHooks, shared: dict[bytes, bytes]) -> None:
        self._house, self._shared = house, shared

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
        tenant = self._house.at_work()
        return tenant.variables if tenant else {}
