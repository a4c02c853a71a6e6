"""Three ways to show a job: a card in a notebook, a live view in a terminal, plain lines for a pipe."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ... import context
from ...card import render_text
from ...card.live import NotebookCard, TerminalCard
from ...card.text.terminal import wants_colour
from ...client.job_handle import JobHandle
from ...client.sweep_handle import SweepHandle, label, title

Refresh = Callable[[], object]


class Screen(Protocol):
    def show(self, handle: JobHandle | SweepHandle) -> Refresh:
        """Show the job, and keep it up to date in the background where that can be done."""

    def watching(self, handle: JobHandle | SweepHandle) -> contextlib.AbstractContextManager[Refresh]:
        """Show the job during a wait. The traceback is left out, since the wait raises it."""

    def progress(self, text: str) -> None:
        """Show a passing line in place of the last one. An empty one clears it."""


def current_screen() -> Screen:
    if context.in_kernel():
        return NotebookScreen()
    return TerminalScreen() if sys.stdout.isatty() else PlainScreen()


def show_card(handle: JobHandle | SweepHandle) -> None:
    current_screen().show(handle)


class NotebookScreen:
    def __init__(self) -> None:
        self._passing: Any = None  # the display of the progress line, while there is one

    def show(self, handle: JobHandle | SweepHandle) -> Refresh:
        self.progress("")
        card = NotebookCard(_reader(handle, figures=True))
        if not card.refresh().state.finished:
            card.follow()
        return card.redraw

    @contextlib.contextmanager
    def watching(self, handle: JobHandle | SweepHandle) -> Iterator[Refresh]:
        self.progress("")
        card = NotebookCard(_reader(handle, figures=True))
        card.refresh(traceback=False)
        try:
            yield lambda: card.refresh(traceback=False)
        finally:
            if not card.refresh(traceback=not handle.finished).state.finished:
                card.follow()

    def progress(self, text: str) -> None:
        """By updates, since clearing the cell would take what else it has printed."""
        from IPython.display import display

        if self._passing:
            self._passing.update({"text/plain": text}, raw=True)
        elif text:
            self._passing = display({"text/plain": text}, raw=True, display_id=True)
        if not text:
            self._passing = None


class TerminalScreen:
    def show(self, handle: JobHandle | SweepHandle) -> Refresh:
        width = shutil.get_terminal_size().columns
        print(render_text(handle.snapshot(figures=False), colour=wants_colour(), width=width))
        return lambda: None

    @contextlib.contextmanager
    def watching(self, handle: JobHandle | SweepHandle) -> Iterator[Refresh]:
        with contextlib.closing(TerminalCard(_reader(handle, figures=False), sys.stdout)) as card:
            try:
                yield lambda: card.refresh(traceback=False)
            finally:
                card.refresh(traceback=False)

    def progress(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", flush=True)


class PlainScreen:
    def show(self, handle: JobHandle | SweepHandle) -> Refresh:
        print(render_text(handle.snapshot(figures=False)))
        return lambda: None

    @contextlib.contextmanager
    def watching(self, handle: JobHandle | SweepHandle) -> Iterator[Refresh]:
        """A job's log goes to standard output, whole; all else goes to standard error."""
        print_news = _trial_reporter(handle) if isinstance(handle, SweepHandle) else _log_copier(handle)
        print(title(handle), file=sys.stderr, flush=True)
        try:
            yield print_news
        finally:
            print_news()
            print(render_text(handle.snapshot(figures=False), log=False, traceback=False), file=sys.stderr)

    def progress(self, text: str) -> None:
        """Nobody watches a pipe."""


def _reader(handle: JobHandle | SweepHandle, *, figures: bool) -> Callable[[], Any]:
    """Of a job's snapshot or a sweep's. A card draws either."""
    return lambda: handle.snapshot(figures=figures)


def _log_copier(handle: JobHandle) -> Refresh:
    log = handle.log_reader(tracebacks=False)

    def copy() -> None:
        sys.stdout.writelines(log.read())
        sys.stdout.flush()

    return copy


def _trial_reporter(sweep: SweepHandle) -> Refresh:
    """A line as each trial ends. Their logs, mixed, would be of no use."""
    reported: set[str] = set()

    def report() -> None:
        for trial in sweep.snapshot().trials:
            if trial.state.finished and trial.id not in reported:
                reported.add(trial.id)
                print(f"Job {trial.id} ({label(trial)}): {trial.state}", file=sys.stderr, flush=True)

    return report
