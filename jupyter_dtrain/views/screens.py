"""Three ways to show a job: a card in a notebook, a live view in a terminal, plain lines for a pipe."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Protocol

from ..card import render_text
from ..card.live import NotebookCard, TerminalCard
from ..jobs import surroundings
from ..jobs.handle import Handle

Refresh = Callable[[], object]


class Screen(Protocol):
    def show(self, handle: Handle) -> Refresh:
        """Show the job, and keep it up to date in the background where that can be done."""

    def watching(self, handle: Handle) -> contextlib.AbstractContextManager[Refresh]:
        """Show the job during a wait. The traceback is left out, since the wait raises it."""

    def progress(self, text: str) -> None:
        """Show a passing line in place of the last one. An empty one clears it."""


def current_screen() -> Screen:
    if surroundings.in_kernel():
        return NotebookScreen()
    return TerminalScreen() if sys.stdout.isatty() else PlainScreen()


class NotebookScreen:
    def __init__(self) -> None:
        self._progress_shown = False

    def show(self, handle: Handle) -> Refresh:
        self._clear_progress()
        card = NotebookCard(handle.snapshot)
        if not card.refresh().state.finished:
            card.follow()
        return card.refresh

    @contextlib.contextmanager
    def watching(self, handle: Handle) -> Iterator[Refresh]:
        self._clear_progress()
        card = NotebookCard(handle.snapshot)
        card.refresh(traceback=False)
        try:
            yield lambda: card.refresh(traceback=False)
        finally:
            if not card.refresh(traceback=not handle.folder.finished).state.finished:
                card.follow()

    def progress(self, text: str) -> None:
        from IPython.display import display

        if text:
            display({"text/plain": text}, raw=True, clear=self._progress_shown)
            self._progress_shown = True

    def _clear_progress(self) -> None:
        from IPython.display import clear_output

        if self._progress_shown:
            clear_output(wait=True)
            self._progress_shown = False


class TerminalScreen:
    def show(self, handle: Handle) -> Refresh:
        print(
            render_text(handle.snapshot(figures=False), colour=True, width=shutil.get_terminal_size().columns)
        )
        return lambda: None

    @contextlib.contextmanager
    def watching(self, handle: Handle) -> Iterator[Refresh]:
        with contextlib.closing(TerminalCard(lambda: handle.snapshot(figures=False), sys.stdout)) as card:
            try:
                yield lambda: card.refresh(traceback=False)
            finally:
                card.refresh(traceback=False)

    def progress(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", flush=True)


class PlainScreen:
    def show(self, handle: Handle) -> Refresh:
        print(render_text(handle.snapshot(figures=False)))
        return lambda: None

    @contextlib.contextmanager
    def watching(self, handle: Handle) -> Iterator[Refresh]:
        """The log goes to standard output, whole; all else goes to standard error."""
        log = handle.log_reader(tracebacks=False)

        def copy_log() -> None:
            sys.stdout.writelines(log.read())
            sys.stdout.flush()

        print(f"Job {handle.id}", file=sys.stderr, flush=True)
        try:
            yield copy_log
        finally:
            copy_log()
            print(render_text(handle.snapshot(figures=False), log=False, traceback=False), file=sys.stderr)

    def progress(self, text: str) -> None:
        """Nobody watches a pipe."""
