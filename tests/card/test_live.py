import io
import math
import os
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from IPython.core.interactiveshell import InteractiveShell

from jupyter_dtrain.card import render_text
from jupyter_dtrain.card.live import NotebookCard, TerminalCard
from jupyter_dtrain.errors import DTrainError
from jupyter_dtrain.snapshot import Curve
from jupyter_dtrain.status.log_tail import LogTail
from jupyter_dtrain.views.output.screens import NotebookScreen, TerminalScreen
from tests.card.samples import FAILED, PENDING, RUNNING, SUCCEEDED


def reading(*snapshots):
    remaining = list(snapshots)

    def read():
        if isinstance(remaining[0], Exception):
            raise remaining[0]
        return remaining.pop(0)

    return read


@pytest.fixture
def sent(monkeypatch):
    messages = []

    def publish(data, transient, update):
        messages.append(SimpleNamespace(text=data["text/plain"], id=transient["display_id"], update=update))

    shell = SimpleNamespace(display_pub=SimpleNamespace(publish=publish))
    monkeypatch.setattr(InteractiveShell, "instance", lambda: shell)
    return messages


def follow_to_the_end(card):
    others = set(threading.enumerate())
    card.follow()
    for thread in set(threading.enumerate()) - others:
        if thread.name == "dtrain-card":
            thread.join()


def test_one_output_is_displayed_and_then_updated_until_the_end(sent):
    follow_to_the_end(NotebookCard(reading(PENDING, RUNNING, RUNNING, SUCCEEDED)))
    assert [message.text.split()[1] for message in sent] == ["pending", "running", "succeeded"]
    assert [message.update for message in sent] == [False, True, True]
    assert len({message.id for message in sent}) == 1


def test_the_clock_alone_updates_it_seldom(sent):
    card = NotebookCard(reading(*(replace(RUNNING, as_of=RUNNING.as_of + later) for later in (0, 1, 2, 60))))
    for _ in range(4):
        card.refresh()
    assert [message.text.split()[3] for message in sent] == ["3m", "4m"]


def test_a_nan_causes_no_update(sent):
    card = NotebookCard(lambda: replace(RUNNING, curves=(Curve("loss", ((0, math.inf - math.inf),)),)))
    card.refresh()
    card.refresh()
    assert len(sent) == 1


def test_the_latest_choice_about_the_traceback_holds(sent):
    card = NotebookCard(reading(RUNNING, FAILED, FAILED))
    card.refresh(traceback=False)
    follow_to_the_end(card)
    card.refresh()
    assert ["check(batch)" in message.text for message in sent] == [False, False, True]


def test_a_job_that_cannot_be_read_stops_the_updates_with_a_warning(sent):
    follow_to_the_end(NotebookCard(reading(RUNNING, DTrainError("Job k3v9x2 was deleted."))))
    assert "This card is no longer updated. Job k3v9x2 was deleted." in sent[-1].text


def test_a_cell_that_takes_a_pull_sends_the_last_card_again(sent):
    refresh = NotebookScreen().show(SimpleNamespace(snapshot=lambda figures: SUCCEEDED))
    refresh()
    assert [message.update for message in sent] == [False, True]


@pytest.mark.slow
def test_updates_arrive_while_another_cell_captures_output(start_kernel):
    kernel = start_kernel(
        set_up=f"import sys, threading; sys.path.append({str(Path(__file__).parents[2])!r})"
    )
    output = kernel.run("""
        from jupyter_dtrain.card.live import NotebookCard
        from tests.card.samples import RUNNING, SUCCEEDED
        now = RUNNING
        NotebookCard(lambda: now).follow()
        [follower] = [thread for thread in threading.enumerate() if thread.name == "dtrain-card"]
    """)
    assert "Running" in output.card["text/html"]
    kernel.run("%%capture\nnow = SUCCEEDED\nfollower.join()")
    kernel.read_until(lambda: "Succeeded" in output.card["text/html"])
    assert len(output.displays) == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def fileno(self):
        return 1

    def screen(self):
        tail = LogTail()
        tail.feed("", self.getvalue())
        return "\n".join(line.text for line in tail.lines())


@pytest.fixture
def terminal(monkeypatch):
    terminal = Terminal()
    terminal.size = (60, 12)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(os, "get_terminal_size", lambda *_: os.terminal_size(terminal.size))
    return terminal


def test_a_terminal_card_is_redrawn_in_place_and_fits_until_its_last_frame(terminal):
    terminal.write("$ dtrain wait\n")
    card = TerminalCard(reading(PENDING, RUNNING, FAILED), terminal)
    card.refresh()
    card.refresh()
    assert terminal.screen() == "$ dtrain wait\n" + render_text(RUNNING, width=60, height=11)
    assert card.refresh() is FAILED
    assert terminal.screen() == "$ dtrain wait\n" + render_text(FAILED, width=60)


def test_an_unchanged_frame_is_not_written_and_a_closed_one_is_not_erased(terminal):
    card = TerminalCard(lambda: PENDING, terminal)
    card.refresh()
    once = terminal.getvalue()
    card.refresh()
    assert terminal.getvalue() == once
    card.close()
    card.refresh()
    assert terminal.getvalue() == once * 2


@pytest.mark.parametrize(
    ("term", "no_color", "coloured"), [("xterm", "", True), ("xterm", "1", False), ("dumb", "", False)]
)
def test_a_status_has_colours_only_where_they_are_wanted(monkeypatch, capsys, term, no_color, coloured):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("NO_COLOR", no_color)
    TerminalScreen().show(SimpleNamespace(snapshot=lambda figures: RUNNING))
    assert ("\x1b" in capsys.readouterr().out) == coloured


def test_an_ascii_pipe_gets_one_plain_card_for_each_state():
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    card = TerminalCard(reading(RUNNING, replace(RUNNING, tail=()), SUCCEEDED), pipe)
    for _ in range(3):
        card.refresh()
    expected = f"{render_text(RUNNING)}\n{render_text(SUCCEEDED)}\n"
    assert pipe.buffer.getvalue() == expected.encode("ascii", "replace")
