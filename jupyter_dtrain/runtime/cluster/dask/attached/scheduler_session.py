"""The far end of a hosted driver's line, in the scheduler. Travels as text.

The job is a tenant of the scheduler and of each worker for just as long as the line holds.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from typing import Any

from ..rpc import LOAD, Expression, sources_of
from .process_hooks import ProcessHooks
from .worker_plugin import JobPlugin, News

SCHEDULER = "scheduler"
_SECONDS_TO_ANSWER, _SECONDS_FOR_LAST_WORDS = 0.2, 60


class SchedulerSession:
    def __init__(self, scheduler: Any, job_id: str) -> None:
        self._scheduler, self._name = scheduler, f"dtrain-{job_id}"
        self._tenant: JobPlugin | None = None
        self._asked: dict[str, asyncio.Future[list[News]]] = {}

    async def move_in(self, terms: dict[str, Any]) -> None:
        tenant = self._tenant = JobPlugin(self._scheduler, terms)
        await tenant.move_in()  # the scheduler unpickles each graph
        for other in ProcessHooks.here().dtrain_tenants:
            for name, digest in other.modules.items():
                if tenant.modules.get(name, digest) != digest:
                    raise RuntimeError(
                        f"Job {other.job_id} is using another version of the module {name} on this cluster, "
                        "and a worker can import only one. Wait for that job, or cancel it."
                    )
        names = {
            "sources": sources_of("attached/worker_plugin"),
            "name": "attached/worker_plugin",
            "terms": terms,
        }
        plugin = pickle.dumps(Expression(f"{LOAD}.plugin(terms)", **names), 4)
        with contextlib.suppress(OSError):  # a worker has just left
            await self._scheduler.register_worker_plugin(None, plugin, name=self._name, idempotent=False)

    async def collect(self, last: bool) -> dict[str, list[News]]:
        """By worker. One that is too busy to answer is heard the next time."""
        assert self._tenant
        for address in self._scheduler.workers.keys() - self._asked.keys():
            self._asked[address] = asyncio.ensure_future(self._ask(address, last))
        if self._asked:
            await asyncio.wait(
                self._asked.values(), timeout=_SECONDS_FOR_LAST_WORDS if last else _SECONDS_TO_ANSWER
            )
        heard = {
            address: self._asked.pop(address).result()
            for address, each in list(self._asked.items())
            if each.done()
        }
        return {**heard, SCHEDULER: pickle.loads(await self._tenant.hand_over(False))}

    async def close(self) -> None:
        if tenant := self._tenant:
            self._tenant = None
            await tenant.move_out()
        if self._name in self._scheduler.worker_plugins:
            with contextlib.suppress(OSError):
                await self._scheduler.unregister_worker_plugin(None, name=self._name)

    async def _ask(self, address: str, last: bool) -> list[News]:
        with contextlib.suppress(OSError):
            if answer := await getattr(self._scheduler.rpc(address), self._name)(last=last):
                return list(pickle.loads(answer))
        return []
