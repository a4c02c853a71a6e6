"""The controller's end of one agent's `RelayStore`: carries out its requests in the job's folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

from ..output.store import is_safe_name
from .node_ops import Chunk

_OUTPUT = re.compile(r"(streams|events|results|artifacts|checkpoints|ended)/.+", re.DOTALL)


class RelayReceiver:
    def __init__(self, folder: Path, on_change: Callable[[str], Future[None] | None]) -> None:
        """`on_change` gets each changed object's name. The agent waits for any future that it returns."""
        self._folder, self._on_change = folder, on_change
        self.received: dict[str, int] = {}  # bytes, by request
        self._complete: dict[str, Future[None] | None] = {}

    @property
    def is_busy(self) -> bool:
        """Whether the agent is waiting for a request that has arrived to be confirmed."""
        return bool(self._complete)

    def take_confirmed(self) -> list[str]:
        """Returns, once each, the requests that have been carried out."""
        confirmed = [request for request, copy in self._complete.items() if not copy or copy.done()]
        for request in confirmed:
            del self._complete[request], self.received[request]
        return confirmed

    def receive(self, chunks: Iterable[Chunk]) -> None:
        for request, name, size, data in chunks:
            if not (_OUTPUT.fullmatch(name) and is_safe_name(name) and request.isalnum()):
                raise ValueError(f"its agent sent {name!r}, which is not a name of a job's output")
            self.received[request] = self.received.get(request, 0) + len(data)
            target, draft = self._folder / name, self._folder / f"{request}.incoming"
            if size is None:
                target.unlink(missing_ok=True)
            else:
                with draft.open("ab") as file:
                    file.write(data)
                if self.received[request] < size:
                    continue
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
            self._complete[request] = self._on_change(name)
