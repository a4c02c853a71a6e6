"""Keeps a card up to date, as one output in a notebook or as the last lines of a terminal."""

from __future__ import annotations

import contextvars
import math
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TextIO

from ..errors import DTrainError
from ..snapshot import Snapshot, SweepSnapshot, Usage
from .content.phrases import Shown
from .render import mime_bundle, render_text
from .text.terminal import columns, wants_colour

_PAUSE = 0.25
_BYTES_PER_SECOND = 1_000_000  # every update carries the whole card, figures included
_MAX_CPU_SHARE = 0.1  # a large sweep is slow to read and compare, and cells are running meanwhile
_DEFAULT_SIZE = os.terminal_size((100, 24))


class NotebookCard:
    def __init__(self, read: Callable[[], Shown]) -> None:
        self._read = read
        self._lock = threading.RLock()
        self._display_id = uuid.uuid4().hex
        self._publisher: Any = None
        self._shown: Shown | None = None
        self._traceback = True
        self._pause = _PAUSE

    def refresh(self, traceback: bool = True) -> Shown:
        """Displays the card the first time, and later updates it if it has changed. Returns the snapshot."""
        with self._lock:
            snapshot = self._read()
            if self._shown is None or traceback != self._traceback or _needs_update(snapshot, self._shown):
                self._traceback = traceback
                self._show(snapshot)
            return snapshot

    def redraw(self) -> None:
        """Updates the card even if unchanged, since papermill drops updates sent while no cell ran."""
        with self._lock:
            self._show(self._read())

    def follow(self) -> None:
        """Refreshes the card in a background thread until the job has finished."""
        if self._shown is None:
            self.refresh()  # display from the calling thread, so that the card appears under this cell
        # Run in an empty context, since papermill drops updates that are attributed to a finished cell.
        run = contextvars.Context().run
        threading.Thread(target=run, args=(self._keep_fresh,), name="dtrain-card", daemon=True).start()

    def _keep_fresh(self) -> None:
        cost = 0.0
        while self._shown and not self._shown.state.finished:
            time.sleep(max(self._pause, cost / _MAX_CPU_SHARE))
            start = time.thread_time()
            with self._lock:
                try:
                    self.refresh(self._traceback)
                except (DTrainError, OSError) as error:
                    self._show(_with_warning(self._shown, f"This card is no longer updated. {error}"))
                    return
            cost = time.thread_time() - start

    def _show(self, snapshot: Shown) -> None:
        from IPython.core.interactiveshell import InteractiveShell  # the CLI must not load IPython

        # Keep the first publisher: %%capture in a later cell installs one that would swallow updates.
        self._publisher = self._publisher or InteractiveShell.instance().display_pub
        bundle = mime_bundle(snapshot, traceback=self._traceback)
        self._publisher.publish(bundle, transient={"display_id": self._display_id}, update=bool(self._shown))
        self._shown = snapshot
        self._pause = max(_PAUSE, len(bundle["text/html"]) / _BYTES_PER_SECOND)


def _needs_update(snapshot: Shown, shown: Shown) -> bool:
    """Returns whether the card has changed enough to send.

    Each update marks the notebook as unsaved, so updates for time and usage alone get rarer as the job ages.
    """
    if _comparable(snapshot) != _comparable(shown):
        return True
    tick = min(max(2, (snapshot.as_of - snapshot.submitted_at) / 20), 60)
    return not snapshot.state.finished and snapshot.as_of - shown.as_of >= tick


def _comparable(shown: Shown) -> object:
    if isinstance(shown, SweepSnapshot):
        return [_comparable(replace(trial, tail=(), log_lines=0)) for trial in shown.trials]
    # Compare curves by repr, since a NaN never equals itself.
    return replace(shown, as_of=0, curves=(), usage=Usage(hints=shown.usage.hints)), repr(shown.curves)


def _with_warning(shown: Shown, warning: str) -> Shown:
    def warn(job: Snapshot) -> Snapshot:
        return replace(job, warnings=(warning, *job.warnings))

    if isinstance(shown, SweepSnapshot):
        return replace(shown, trials=tuple(map(warn, shown.trials)))
    return warn(shown)


class TerminalCard:
    """Redraws a card in place. If the cursor can't move, it prints the card once for each stage."""

    def __init__(self, read: Callable[[], Shown], stream: TextIO) -> None:
        self._read = read
        self._stream = stream
        self._frame = ""
        self._stage: object = None

    def refresh(self, traceback: bool = True) -> Shown:
        snapshot = self._read()
        if self._stream.isatty() and os.environ.get("TERM") != "dumb":
            self._redraw(snapshot, traceback)
        elif (stage := _stage(snapshot)) != self._stage:
            self._stage = stage
            self._write(render_text(snapshot, traceback=traceback) + "\n")
        return snapshot

    def close(self) -> None:
        """Leaves the card as it is, so that other output can follow it."""
        self._frame = ""

    def _redraw(self, snapshot: Shown, traceback: bool) -> None:
        width, height = self._size()
        # The cursor can't return to lines that have scrolled away, so only the final frame may be taller.
        limit = None if snapshot.state.finished else height - 1
        frame = render_text(snapshot, colour=wants_colour(), width=width, height=limit, traceback=traceback)
        if frame == self._frame:
            return
        # A terminal that was made narrower has wrapped the old lines.
        rows = sum(max(1, math.ceil(columns(line) / width)) for line in self._frame.splitlines())
        back = f"\r\x1b[{rows}A" if rows else ""
        # Erasing line by line avoids flicker. Wrapping is off in case a character is wider than we think.
        lines = "".join(f"\x1b[2K{line}\n" for line in frame.split("\n"))
        self._write(f"{back}\x1b[?7l{lines}\x1b[?7h\x1b[J")
        self._frame = frame

    def _size(self) -> os.terminal_size:
        try:
            size = os.get_terminal_size(self._stream.fileno())
        except OSError:
            return _DEFAULT_SIZE
        return size if size.columns and size.lines else _DEFAULT_SIZE

    def _write(self, text: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(text.encode(encoding, "replace").decode(encoding))
        self._stream.flush()


def _stage(shown: Shown) -> object:
    """Returns a value that changes with a new state, a new attempt or a stall."""
    if isinstance(shown, SweepSnapshot):
        return shown.state
    return shown.state, len(shown.attempts), bool(shown.stacks and shown.stacks.reason == "stalled")
