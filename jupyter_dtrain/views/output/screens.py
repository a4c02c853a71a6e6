"""Shows a job in one of three ways: a card in a notebook, a live view in a terminal, or lines for a pipe."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ... import context
from ...card import render_text, split_line
from ...card.live import NotebookCard, TerminalCard
from ...card.text.terminal import wants_colour
from ...client.job_handle import JobHandle
from ...client.sweep_handle import SweepHandle, label
from ...escapes import uncoloured
from ...snapshot import Snapshot
from .log_printer import LogPrinter

Refresh = Callable[[], object]


class Screen:
    """Shows jobs as plain lines, for a pipe. Its subclasses draw cards that are kept up to date."""

    def show(self, handle: JobHandle | SweepHandle) -> Refresh:
        """Shows the job, and keeps it up to date in the background where possible."""
        print(render_text(handle.snapshot(figures=False)))
        return lambda: None

    @contextlib.contextmanager
    def watching(self, handle: JobHandle | SweepHandle) -> Iterator[Refresh]:
        """Shows the job during a wait. The traceback is left out, since the wait raises it."""
        # Only a job's log goes to standard output.
        if isinstance(handle, SweepHandle):
            print_new = _trial_reporter(handle)
        else:
            print_new = LogPrinter(handle, tracebacks=False).print_new
        print(handle.title, file=sys.stderr, flush=True)
        try:
            yield print_new
        finally:
            print_new()
            print(render_text(handle.snapshot(figures=False), log=False, traceback=False), file=sys.stderr)

    def progress(self, text: str) -> None:
        """Replaces the progress line with `text`, or clears it if `text` is empty. A pipe shows nothing."""


def current_screen() -> Screen:
    if context.in_kernel():
        return NotebookScreen()
    return TerminalScreen() if sys.stdout.isatty() else Screen()


def show_card(handle: JobHandle | SweepHandle) -> None:
    current_screen().show(handle)


class NotebookScreen(Screen):
    def __init__(self) -> None:
        self._progress_display: Any = None

    def show(self, handle: JobHandle | SweepHandle) -> Refresh:
        self.progress("")
        card = NotebookCard(lambda: handle.snapshot(figures=True))
        if not card.refresh().state.finished:
            card.follow()
        return card.redraw

    @contextlib.contextmanager
    def watching(self, handle: JobHandle | SweepHandle) -> Iterator[Refresh]:
        self.progress("")
        card = NotebookCard(lambda: handle.snapshot(figures=True))
        logged: set[str] = set()

        def refresh(traceback: bool = False) -> bool:
            shown = card.refresh(traceback)
            if isinstance(shown, Snapshot) and context.headless():  # papermill logs no update of a card
                for line in (line for line in map(split_line, shown.splits) if line not in logged):
                    logged.add(line)
                    context.print_to_kernels_console(uncoloured(line))
            return shown.state.finished

        refresh()
        try:
            yield refresh
        finally:
            if not refresh(traceback=not handle.finished):
                card.follow()

    def progress(self, text: str) -> None:
        """Shows progress by updating one display, since clearing the cell would remove its other output."""
        from IPython.display import display

        if self._progress_display:
            self._progress_display.update({"text/plain": text}, raw=True)
        elif text:
            self._progress_display = display({"text/plain": text}, raw=True, display_id=True)
        if not text:
            self._progress_display = None


class TerminalScreen(Screen):
    def show(self, handle: JobHandle | SweepHandle) -> Refresh:
        width = shutil.get_terminal_size().columns
        print(render_text(handle.snapshot(figures=False), colour=wants_colour(), width=width))
        return lambda: None

    @contextlib.contextmanager
    def watching(self, handle: JobHandle | SweepHandle) -> Iterator[Refresh]:
        card = TerminalCard(lambda: handle.snapshot(figures=False), sys.stdout)
        with contextlib.closing(card):
            try:
                yield lambda: card.refresh(traceback=False)
            finally:
                card.refresh(traceback=False)

    def progress(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", flush=True)


def _trial_reporter(sweep: SweepHandle) -> Refresh:
    """Returns a function that prints a line per newly ended trial. Interleaved logs would be unreadable."""
    reported: set[str] = set()

    def report() -> None:
        for trial in sweep.snapshot().trials:
            if trial.state.finished and trial.id not in reported:
                reported.add(trial.id)
                print(f"Job {trial.id} ({label(trial)}): {trial.state}", file=sys.stderr, flush=True)

    return report
