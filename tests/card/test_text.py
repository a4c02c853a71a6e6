import math
import time
from dataclasses import replace

import pytest

from jupyter_dtrain.card import format_duration, format_limit, render_html, render_text
from jupyter_dtrain.card.content import chart
from jupyter_dtrain.card.text.terminal import columns
from jupyter_dtrain.snapshot import Curve
from jupyter_dtrain.spec.values import duration
from jupyter_dtrain.status.log_tail import COLOUR
from tests.card.samples import FAILED, RUNNING, saying


def test_the_whole_card():
    assert render_text(replace(FAILED, tail=FAILED.tail[-2:], curves=FAILED.curves[1:]), width=70).split(
        "\n"
    ) == [
        "✗ failed  digits  3m 07s  local · 2 nodes × 2 procs · torch",
        "  Ranks: 3 stopped · 1 failed (rank 1)",
        "  Warning: 4 ranks, but no sign of data sharding. Each may train on",
        "  the same batches.",
        "  Job 8fj2la from this cell is still running.",
        "  Sent 3 values and 2 definitions (1.2 MB)",
        "  accuracy     0.9791  ▁▃▅▆▆▇▇▇████████████",
        "  rank 0 │ saved checkpoint",
        "  rank 0 │  62%|██████▏   | 31/50 [03:07<01:54,  6.03s/it]",
        "  rank 1 failed in cell 4, line 7: ValueError: bad batch",
        "  Traceback (most recent call last):",
        "    Cell 4, line 7",
        "      check(batch)",
        "  ValueError: bad batch",
        "  Use a smaller batch.",
        "  dtrain logs k3v9x2",
    ]


def test_the_log_and_the_traceback_can_be_left_out():
    text = render_text(FAILED, log=False, traceback=False)
    assert FAILED.failure.summary in text
    assert "checkpoint" not in text
    assert "check(batch)" not in text


def test_colour_adds_colours_and_nothing_else():
    coloured = render_text(FAILED, colour=True)
    assert "\x1b[32msaved" in coloured
    assert COLOUR.sub("", coloured) == render_text(FAILED)


def test_what_users_wrote_cannot_control_the_terminal():
    text = render_text(saying("\x1b[2J\x1b]0;title\x07\r\x1b[8m"), colour=True)
    assert COLOUR.sub("", text).replace("\n", "").isprintable()
    assert all("\x1b" not in line.rpartition("\x1b[0m")[2] for line in text.split("\n"))


@pytest.mark.parametrize("snapshot", [RUNNING, FAILED, saying("損失 " * 60)])
@pytest.mark.parametrize(("width", "height"), [(1, 1), (20, 3), (40, 10), (80, 23)])
def test_it_fits(snapshot, width, height):
    lines = render_text(snapshot, colour=True, width=width, height=height).split("\n")
    assert len(lines) <= height
    assert max(map(columns, lines)) <= width


def test_wide_characters_take_two_columns():
    assert columns("\x1b[31m損失\x1b[0me\u0301") == 5


def test_a_short_card_keeps_the_latest_lines_and_how_to_cancel():
    text = render_text(RUNNING, height=8)
    assert "62%" in text
    assert "dtrain cancel k3v9x2" in text


def test_a_sparkline_shows_spikes_and_nans():
    values = [0] * 40
    values[13], values[35] = 9, math.nan
    assert chart.sparkline(Curve("loss", tuple(enumerate(values))), 4) == "▁█▁!"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0.0s"), (0.42, "0.4s"), (9.99, "10s"), (59.7, "1m 00s"), (3725, "1h 02m"), (187_200, "2d 4h")],
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize("text", ["1d", "1d 30m", "1h 30m", "1m 0.1s", "5s", "0.5s", "0s"])
def test_a_limit_reads_as_it_was_typed(text):
    assert format_limit(duration(text)) == text


def test_a_live_card_shows_the_time_limit(monkeypatch):
    monkeypatch.setattr(time, "localtime", time.gmtime)
    queued = replace(RUNNING, timeout=86_400)
    for render in (render_text, render_html):
        assert "--timeout 24h" in render(queued)
        assert "times out Jan 16, 08:00" in render(replace(queued, deadline=RUNNING.submitted_at + 86_400))
        assert "--timeout" not in render(replace(FAILED, timeout=86_400))
