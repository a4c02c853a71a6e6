"""Where a verb runs: a notebook, IPython in a terminal, or a shell."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import Refused
from ..jobs import lookup, surroundings
from ..jobs.handle import Handle
from ..jobs.job import Job
from ..jobs.store import Store
from .screens import Screen, current_screen

if TYPE_CHECKING:
    from ..jobs.order import Place
    from .pulls import Pulls


class Interrupted(KeyboardInterrupt):
    """An interrupt, with a word on what has become of the job in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


@dataclass
class Session:
    pulls: Pulls | None = None  # a shell has no variables to pull into
    namespace: dict[str, Any] = field(default_factory=dict)
    screen: Screen = field(default_factory=current_screen)
    store: Store = field(default_factory=Store)
    place: Place | None = None

    @property
    def command(self) -> str:
        return "%dtrain" if self.pulls else "dtrain"

    def find(self, reference: Any = lookup.LAST) -> Handle:
        if isinstance(reference, Job):
            reference = reference.id
        elif isinstance(reference, str) and isinstance(self.namespace.get(reference), Job):
            reference = self.namespace[reference].id
        try:
            return lookup.find(self.store, str(reference))
        except lookup.NotFound:
            if not self.place:
                raise
            from ..jobs import elsewhere

            if adopted := elsewhere.adopt(
                self.store, self.place, None if reference == lookup.LAST else str(reference)
            ):
                return adopted
            raise

    def look_also(self, flags: dict[str, Any], problems: list[str]) -> None:
        """At the jobs that other machines have submitted to the backend that these flags choose."""
        from ..jobs.order import make_place
        from ..spec.layers import Layer

        self.place = make_place(Layer(flags), surroundings.config(), self.namespace, problems)
        problems += [
            f"--{key} is not a flag of the {self.place.spec.backend} backend. Add --backend."
            for key in self.place.foreign
        ]

    def find_one(self, words: list[Any]) -> Handle:
        if len(words) > 1:
            raise Refused(f"Expected one job, but got {len(words)}: {', '.join(map(str, words))}.")
        return self.find(*words)

    def wait(self, handle: Handle, *, owned: bool = False, timeout: float | None = None) -> None:
        """Watch the job to its end, and raise unless it succeeded. An interrupt cancels an `owned` job."""
        try:
            with interruptible(handle, self.command), self.screen.watching(handle) as refresh:
                try:
                    handle.await_end(timeout, refresh)
                except KeyboardInterrupt:
                    if owned:
                        handle.cancel()
                    raise
        finally:
            handle.disown()
        handle.raise_unless_succeeded()


@contextlib.contextmanager
def interruptible(handle: Handle, command: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if handle.folder.cancel_requested_at:
            raise Interrupted(f"Job {handle.id} was cancelled.") from None
        raise Interrupted(f"Job {handle.id} goes on. To stop it: {command} cancel {handle.id}") from None
