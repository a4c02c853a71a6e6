import math

import pytest

from jupyter_dtrain.runtime.protocol import events
from jupyter_dtrain.runtime.protocol.events import EventWriter, segment_path
from jupyter_dtrain.status import log_pages
from jupyter_dtrain.status.log_pages import LogPages, read_cursor

LINES = [f"line {number} {'é' * (number % 7 * 30)}\n" for number in range(300)]


@pytest.fixture
def writers(tmp_path, monkeypatch):
    """Two nodes have written LINES in turn, over many segments, blocks and pages."""
    monkeypatch.setattr(events, "SEGMENT_BYTES", 5000)
    monkeypatch.setattr(log_pages, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(log_pages, "_PAGE_CHARACTERS", 1000)
    monkeypatch.setattr(log_pages, "_SECONDS_PER_PAGE", math.inf)
    found = [EventWriter(tmp_path, node) for node in (0, 1)]
    for number, line in enumerate(LINES):
        found[number % 2].write("log", rank=number % 2, text=line)
        found[0].write("metrics", rank=0, step=number, values={})
    return found


def texts(page):
    return [piece["text"] for piece in page.pieces]


def backwards(pages):
    page = pages.last()
    found = texts(page)
    while page.before is not None:
        page = pages.before(read_cursor(page.before))
        found[:0] = texts(page)
    return found


def forwards(pages, cursor=""):
    page = pages.after(read_cursor(cursor))
    return texts(page) + (forwards(pages, page.after) if page.more else [])


@pytest.mark.parametrize("read", [backwards, forwards])
def test_every_line_comes_once_and_in_order(writers, tmp_path, read):
    assert read(LogPages(tmp_path)) == LINES
    assert read(LogPages(tmp_path, rank=1)) == LINES[1::2]
    assert read(LogPages(tmp_path, search="LINE 29")) == [LINES[29], *LINES[290:]]


def test_a_page_is_joined_at_both_ends(writers, tmp_path):
    pages = LogPages(tmp_path)
    last = pages.last()
    assert 0 < len(last.pieces) < 20
    assert forwards(pages, last.before) == texts(last) == LINES[-len(last.pieces) :]
    assert forwards(pages, last.after) == []
    writers[1].write("log", rank=1, text="new\n")
    EventWriter(tmp_path, 2).write("log", rank=None, text="late node\n")
    assert forwards(pages, last.after) == ["new\n", "late node\n"]


@pytest.mark.parametrize("read", [backwards, forwards])
def test_repeats_damage_and_half_a_line(tmp_path, read):
    writer, stream = EventWriter(tmp_path, 0), tmp_path / "events" / "0-0-0"
    for text in "abc":
        writer.write("log", rank=0, text=text)
    a, b, c = segment_path(stream, 0).read_bytes().splitlines(keepends=True)
    segment_path(stream, 0).write_bytes(a + b)
    segment_path(stream, 1).write_bytes(b + c + b"\0\0\n" + c[:20])
    assert read(LogPages(tmp_path)) == ["a", "b", "c", events.DAMAGE["text"]]


def test_a_log_that_has_not_begun(tmp_path):
    assert vars(LogPages(tmp_path).last()) == {"pieces": [], "before": None, "after": "", "more": False}
