import io
import tracemalloc

import pytest
from tqdm import tqdm

from jupyter_dtrain.snapshot import LogLine
from jupyter_dtrain.status.log_tail import LONGEST_LINE, MOST_LINES, LogTail


def shown(*chunks):
    tail = LogTail()
    for chunk in chunks:
        tail.feed("rank 0", chunk)
    return [line.text for line in tail.lines()]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("one\n\ntwo", ["one", "", "two"]),
        ("one\r\ntwo\r\n", ["one", "two"]),
        ("\r10%\r20%\r30%", ["30%"]),
        ("10%\r20%\r", ["20%"]),
        ("a long status\rshort\n", ["short"]),
        ("10%\r   \rnews\n\r20%", ["news", "20%"]),
        ("wait |\b/\b-", ["wait -"]),
        ("1/2 loss: 9" + "\b" * 11 + "\r2/2 loss: 8\n", ["2/2 loss: 8"]),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\n", ["a 2", "b 2"]),
        ("a 1\nb 1\r\x1b[2K\x1b[1A\x1b[2Ka 2\nb 2", ["a 2", "b 2"]),
        ("\x1b[5Atop\n", ["top"]),
        ("a\tb\n", ["a       b"]),
        ("\x1b[1;31mred\x1b[0m plain\n", ["\x1b[1;31mred\x1b[0m plain"]),
        ("\x1b[31mone\ntwo\x1b[0m\nthree\n", ["\x1b[31mone", "\x1b[31mtwo\x1b[0m", "three"]),
        ("\x1b[2J\x1b[?25l\x1b]0;title\x07\x1b(B\x00a\x07\x9b\u202eb\udcff\n", ["ab"]),
        ("\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\\n", ["link"]),
    ],
)
def test_lines_are_as_a_terminal_leaves_them_wherever_a_chunk_ends(text, lines):
    for cut in range(len(text)):
        assert shown(text[:cut], text[cut:]) == lines, cut


def test_nested_tqdm_bars_take_a_line_each():
    out = io.StringIO()
    options = {"file": out, "mininterval": 0, "bar_format": "{desc} {n}"}
    with tqdm(desc="outer", **options) as outer:
        for _ in range(3):
            for _ in tqdm(range(5), desc="inner", leave=False, **options):
                during = out.getvalue()
            outer.update()
    assert shown(during) == ["outer 2", "inner 4"]
    assert shown(out.getvalue()) == ["outer 3"]


def test_each_source_keeps_its_own_bar_below_the_finished_lines():
    tail = LogTail()
    for percent in range(300):
        tail.feed("rank 10", f"\r{percent}")
        tail.feed("rank 2", f"\r{percent}")
        tail.feed("node 0", "news\n")
    assert tail.lines()[-3:] == (
        LogLine("node 0", "news"),
        LogLine("rank 2", "299"),
        LogLine("rank 10", "299"),
    )
    assert tail.count == 302


def test_a_source_moves_up_over_its_own_lines_only():
    tail = LogTail()
    tail.feed("rank 0", "old\n")
    tail.feed("rank 1", "other\n")
    tail.feed("rank 0", "\x1b[Anew\n")
    assert [line.text for line in tail.lines()] == ["other", "new"]
    assert tail.count == 2


def test_the_bars_of_many_ranks_leave_room_for_the_log():
    tail = LogTail()
    tail.feed("rank 0", "news\n")
    for rank in range(256):
        tail.feed(f"rank {rank}", "\r50%")
    assert tail.lines()[0].text == "news"


def test_a_million_lines_are_counted_and_the_last_kept():
    tail = LogTail()
    for start in range(0, 1_000_000, 50_000):
        tail.feed("rank 0", "\n".join(map(str, range(start, start + 50_000))) + "\n")
    assert tail.count == 1_000_000
    assert [int(line.text) for line in tail.lines()] == list(range(1_000_000 - MOST_LINES, 1_000_000))


def test_a_huge_line_is_cut_and_not_held():
    tail, piece = LogTail(), "x" * 1_000_000
    tracemalloc.start()
    for _ in range(50):
        tail.feed("rank 0", piece)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tail.feed("rank 0", "\nnext\n")
    assert [line.text for line in tail.lines()] == ["x" * LONGEST_LINE + "…", "next"]
    assert held < 100_000


def test_colours_do_not_count_towards_the_length():
    assert shown("\x1b[31mx" * (LONGEST_LINE + 1))[0].count("x") == LONGEST_LINE


def test_the_last_of_a_flood_of_redraws_is_shown():
    assert shown("".join(f"\r{step}" for step in range(100_000))) == ["99999"]
