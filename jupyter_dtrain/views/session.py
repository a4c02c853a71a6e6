"""Holds what a verb needs from where it runs: the kernel's variables, the screen and the job store."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..client import lookup
from ..client.job import Job
from ..client.job_handle import JobHandle
from ..client.sweep import Sweep
from ..client.sweep_handle import SweepHandle
from ..errors import Refused
from ..spec.values import format_size
from ..store.store import JobStore
from .output.screens import Screen, current_screen

if TYPE_CHECKING:
    from ..client.backend_config import BackendConfig
    from .pulls import Pulls

_PROGRESS_SECONDS = 0.25


@dataclass
class Session:
    pulls: Pulls | None = None  # None in a shell, which has no variables to pull into
    namespace: dict[str, Any] = field(default_factory=dict)
    screen: Screen = field(default_factory=current_screen)
    store: JobStore = field(default_factory=JobStore)
    backend_config: BackendConfig | None = None

    @property
    def command(self) -> str:
        return "%dtrain" if self.pulls else "dtrain"

    def find(self, *words: Any) -> JobHandle:
        return lookup.one_job(self.find_any(*words))

    def find_any(self, *words: Any) -> JobHandle | SweepHandle:
        """Returns the job or sweep that the single word names. With no word, returns the latest."""
        if len(words) > 1:
            raise Refused(f"Expected one job, but got {len(words)}: {', '.join(map(str, words))}.")
        reference = words[0] if words else lookup.LAST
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

            wanted = None if reference == lookup.LAST else str(reference)
            if adopted := remote_jobs.adopt(self.store, self.backend_config, wanted):
                return adopted
            raise

    def include_remote_jobs(self, flags: dict[str, Any], problems: list[str]) -> None:
        """Makes lookups also find the jobs that other machines submitted to the backend in `flags`."""
        from ..client.backend_config import make_backend_config
        from ..spec.layers import Layer

        self.backend_config = make_backend_config(Layer(flags), self.namespace, problems)
        problems += [
            f"--{key} is not a flag of the {self.backend_config.spec.backend} backend. Add --backend."
            for key in self.backend_config.foreign
        ]

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.screen.progress("")

    def byte_progress(self, activity: str, *, show_end: bool = False) -> Callable[[int, int], None]:
        """Returns a callback that shows the bytes done and the total, a few times a second at most."""
        shown_at = time.monotonic()

        def report(done: int, total: int) -> None:
            nonlocal shown_at
            if (show_end and done == total) or time.monotonic() - shown_at >= _PROGRESS_SECONDS:
                self.screen.progress(f"{activity}: {format_size(done)} of {format_size(total)}")
                shown_at = time.monotonic()

        return report

    def show(self, handle: JobHandle | SweepHandle) -> None:
        """Shows the job's card, which is drawn again when its variables are bound."""
        refresh = self.screen.show(handle)
        if pending := self.pulls and isinstance(handle, JobHandle) and self.pulls.pending_for(handle):
            pending.refresh_card = refresh

    def wait(self, handle: JobHandle | SweepHandle, *, timeout: float | None = None) -> None:
        """Waits for the job to end, applies its changes to the kernel, and raises unless it succeeded.

        An interrupt cancels the job if this process owns it.
        """
        pending = self.pulls.pending_for(handle) if self.pulls and isinstance(handle, JobHandle) else None
        with contextlib.ExitStack() as stack:
            stack.callback(handle.disown)
            stack.enter_context(handle.interruptible())
            refresh = stack.enter_context(self.screen.watching(handle))
            try:
                handle.await_end(timeout, refresh)
            except KeyboardInterrupt:
                if handle.owned:
                    handle.cancel()
                raise
            if self.pulls and pending:  # pull first, so that the final card says what came back
                self.pulls.finish(pending)
        handle.raise_unless_succeeded()
