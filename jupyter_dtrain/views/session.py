"""Where a verb runs: a notebook, IPython in a terminal, or a shell."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import context
from ..client import lookup
from ..client.interrupts import interruptible
from ..client.job import Job
from ..client.job_handle import JobHandle
from ..client.sweep import Sweep
from ..client.sweep_handle import SweepHandle
from ..errors import Refused
from ..store.store import JobStore
from .output.screens import Screen, current_screen

if TYPE_CHECKING:
    from ..client.backend_config import BackendConfig
    from .pulls import Pulls


@dataclass
class Session:
    pulls: Pulls | None = None  # a shell has no variables to pull into
    namespace: dict[str, Any] = field(default_factory=dict)
    screen: Screen = field(default_factory=current_screen)
    store: JobStore = field(default_factory=JobStore)
    backend_config: BackendConfig | None = None

    @property
    def command(self) -> str:
        return "%dtrain" if self.pulls else "dtrain"

    def find(self, reference: Any = lookup.LAST) -> JobHandle:
        return lookup.one_job(self.find_any(reference))

    def find_any(self, reference: Any = lookup.LAST) -> JobHandle | SweepHandle:
        if isinstance(reference, Job | Sweep):
            reference = reference.id
        elif isinstance(reference, str) and isinstance(self.namespace.get(reference), Job | Sweep):
            reference = self.namespace[reference].id
        try:
            return lookup.find_any(self.store, str(reference))
        except lookup.NotFound:
            if not self.backend_config:
                raise
            from ..client import remote_jobs

            if adopted := remote_jobs.adopt(
                self.store, self.backend_config, None if reference == lookup.LAST else str(reference)
            ):
                return adopted
            raise

    def look_also(self, flags: dict[str, Any], problems: list[str]) -> None:
        """At the jobs that other machines have submitted to the backend that these flags choose."""
        from ..client.backend_config import make_backend_config
        from ..spec.layers import Layer

        self.backend_config = make_backend_config(
            Layer(flags), context.ipython_config(), self.namespace, problems
        )
        problems += [
            f"--{key} is not a flag of the {self.backend_config.spec.backend} backend. Add --backend."
            for key in self.backend_config.foreign
        ]

    def find_one(self, words: list[Any]) -> JobHandle:
        return lookup.one_job(self.find_one_or_sweep(words))

    def find_one_or_sweep(self, words: list[Any]) -> JobHandle | SweepHandle:
        if len(words) > 1:
            raise Refused(f"Expected one job, but got {len(words)}: {', '.join(map(str, words))}.")
        return self.find_any(*words)

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.screen.progress("")

    def show(self, handle: JobHandle) -> None:
        """Show the job's card, which is drawn again when its variables are bound."""
        refresh = self.screen.show(handle)
        if pending := self.pulls and self.pulls.pending_for(handle):
            pending.refresh_card = refresh

    def wait(self, handle: JobHandle | SweepHandle, *, timeout: float | None = None) -> None:
        """Watch the job to its end, take its changes, and raise unless it succeeded.

        An interrupt cancels an owned job.
        """
        pending = self.pulls.pending_for(handle) if self.pulls and isinstance(handle, JobHandle) else None
        with contextlib.ExitStack() as stack:
            stack.callback(handle.disown)
            stack.enter_context(interruptible(handle))
            refresh = stack.enter_context(self.screen.watching(handle))
            try:
                handle.await_end(timeout, refresh)
            except KeyboardInterrupt:
                if handle.owned:
                    handle.cancel()
                raise
            if self.pulls and pending:  # before the card's last drawing, which says what came back
                self.pulls.finish(pending)
        handle.raise_unless_succeeded()
