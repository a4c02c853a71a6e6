"""Serves an attached driver's connection inside the scheduler. Sent as text.

The job's plugin stays on the scheduler and on every worker for as long as that connection is open.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import sys
from typing import Any

from ..rpc import LOAD, Expression, sources_of
from .process_hooks import ProcessHooks
from .worker_plugin import JobPlugin, Message

SCHEDULER = "scheduler"
_PLUGIN = "attached/worker_plugin"
_SECONDS_TO_ANSWER, _SECONDS_TO_ANSWER_LAST = 0.2, 60


class SchedulerSession:
    def __init__(self, scheduler: Any, job_id: str) -> None:
        self._scheduler, self._name = scheduler, f"dtrain-{job_id}"
        self._job: JobPlugin | None = None
        self._asked: dict[str, asyncio.Future[list[Message]]] = {}

    async def setup(self, environment: dict[str, Any]) -> None:
        job = self._job = JobPlugin(self._scheduler, environment)
        await job.setup()  # the scheduler unpickles each graph
        # Jobs of format 1, whose jupyter_dtrain has other modules, are listed under another name.
        earlier = [other for hooks in sys.meta_path for other in getattr(hooks, "dtrain_tenants", ())]
        for other in [*earlier, *ProcessHooks.get().dtrain_jobs]:
            for name, digest in other.modules.items():
                if job.modules.get(name, digest) != digest:
                    raise RuntimeError(
                        f"Job {other.job_id} is using another version of the module {name} on this cluster, "
                        "and a worker can import only one. Wait for that job, or cancel it."
                    )
        names = {"sources": sources_of(_PLUGIN), "name": _PLUGIN, "environment": environment}
        plugin = pickle.dumps(Expression(f"{LOAD}.plugin(environment)", **names), 4)
        with contextlib.suppress(OSError):  # a worker has just left
            await self._scheduler.register_worker_plugin(None, plugin, name=self._name, idempotent=False)

    async def collect(self, last: bool) -> dict[str, list[Message]]:
        """Returns the new messages by worker. A busy worker's messages come with a later call."""
        assert self._job
        for address in self._scheduler.workers.keys() - self._asked.keys():
            self._asked[address] = asyncio.ensure_future(self._ask(address, last))
        if self._asked:
            await asyncio.wait(
                self._asked.values(), timeout=_SECONDS_TO_ANSWER_LAST if last else _SECONDS_TO_ANSWER
            )
        answers = {
            address: self._asked.pop(address).result()
            for address, each in list(self._asked.items())
            if each.done()
        }
        return {**answers, SCHEDULER: pickle.loads(await self._job.drain(False))}

    async def close(self) -> None:
        if job := self._job:
            self._job = None
            await job.teardown()
        if self._name in self._scheduler.worker_plugins:
            with contextlib.suppress(OSError):
                await self._scheduler.unregister_worker_plugin(None, name=self._name)

    async def _ask(self, address: str, last: bool) -> list[Message]:
        with contextlib.suppress(OSError):
            if answer := await getattr(self._scheduler.rpc(address), self._name)(last=last):
                return list(pickle.loads(answer))
        return []
