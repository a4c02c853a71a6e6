import base64
import math
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from jupyter_dtrain.card import render_html
from jupyter_dtrain.card.content import chart
from jupyter_dtrain.card.html import ansi
from jupyter_dtrain.snapshot import Curve, LogLine
from tests.card.samples import FAILED, PENDING, PIXEL, RUNNING, SUCCEEDED, ranks, saying


def words(snapshot, **options):
    return " ".join(re.sub(r"<[^>]*>", " ", render_html(snapshot, **options)).split())


def test_a_pending_card_has_no_empty_sections():
    assert words(PENDING).startswith(
        "○ Pending digits local · 2 nodes × 2 procs · torch 3s 1 of 2 nodes up"
        " %dtrain logs k3v9x2 %dtrain cancel k3v9x2 as of Jan"
    )
    assert render_html(PENDING).count("border-top") == 1


@pytest.mark.parametrize(
    "phrase",
    [
        "3m 07s",
        "4 running",
        "accuracy 0.9791",
        "1,203 earlier lines",
        "saved checkpoint",
        "Will return model to kernel 42",
    ],
)
def test_a_running_card_shows_its_facts(phrase):
    assert phrase in words(RUNNING)


def test_a_finished_card_says_what_came_back_and_offers_no_cancel():
    assert words(SUCCEEDED).endswith(
        "Returned model to kernel 42 · 2 artifacts "
        "%dtrain pull k3v9x2 %dtrain logs k3v9x2 %dtrain download k3v9x2"
    )


def test_a_failure_is_shown_whole_or_as_its_summary():
    whole, brief = words(FAILED), words(FAILED, traceback=False)
    assert FAILED.failure.summary in brief
    for detail in ("check(batch)", FAILED.failure.hint):
        assert detail in whole
        assert detail not in brief
    assert FAILED.warnings[0] in whole
    assert FAILED.notes[0] in whole
    assert "return" not in whole.lower()


def test_the_receipt_is_folded():
    assert re.search(r"<details><summary[^>]*>Sent 3 values.*</summary>.*38 kB", render_html(RUNNING))


def test_curves_and_figures_are_images_which_an_untrusted_notebook_keeps():
    markup = render_html(replace(RUNNING, figures=(PIXEL,)))
    charts = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]+)"', markup)
    assert [base64.b64decode(data).decode() for data in charts] == list(map(chart.svg, RUNNING.curves))
    assert f'<img src="data:image/png;base64,{PIXEL}"' in markup
    assert not re.search(r"<style|<svg|var\(", markup)


def test_many_ranks_are_summed_up():
    states = ["running"] * 256
    states[7:10] = ["failed"] * 3
    snapshot = replace(PENDING, ranks=ranks(*states))
    assert "253 running · 3 failed (ranks 7–9)" in words(snapshot)
    assert words(snapshot).count("■") == 256
    assert len(render_html(snapshot)) < 3000


def test_the_card_stays_small():
    crowded = replace(
        RUNNING,
        name="n" * 100_000,
        ranks=ranks(*["running", "pending"] * 128),
        tail=(LogLine("rank 0", "\x1b[31m<\x1b[32m>" * 150),) * 200,
        curves=(Curve("loss", tuple((step, math.sin(step)) for step in range(130))),) * 12,
        receipt=("a value",) * 5000,
    )
    assert len(render_html(crowded).encode()) < 80_000


def test_what_users_wrote_makes_no_markup():
    markup = render_html(saying('"\'><blink onload="x">\x1b]0;title\x07'))
    assert "<blink" not in markup
    assert 'onload="' not in "".join(re.findall(r"<[^>]*>", markup))
    assert not re.search(r"\x1b", re.sub(r'src="[^"]*"', "", markup))


@pytest.mark.parametrize(
    "values",
    [(1, 1), (1, math.nan, 2), (math.inf, 1, -math.inf), (-1.7e308, 1.7e308), (0, 5e-324)],
)
def test_awkward_values_are_drawn_inside_the_picture(values):
    curve = Curve("loss", tuple(enumerate(values)))
    for path in ElementTree.fromstring(chart.svg(curve)).findall(".//{*}path"):
        for x, y in re.findall(r"[ML](\S+) ([^MLHhv]+)", path.get("d")):
            assert 0 <= float(x) <= chart.WIDTH
            assert 0 <= float(y) <= chart.HEIGHT
    assert len(chart.sparkline(curve, 40)) == len(values)


def test_a_curve_with_nothing_to_draw_shows_its_value():
    snapshot = replace(PENDING, curves=(Curve("acc", ((0, 0.5),)), Curve("loss", ((0, math.nan),) * 2)))
    assert "acc 0.5 loss nan" in words(snapshot)
    assert "<img" not in render_html(snapshot)


@pytest.mark.parametrize(
    ("codes", "style"),
    [
        ("31", f"color:{ansi.RED}"),
        ("01;92", f"font-weight:bold;color:{ansi.GREEN}"),
        ("1;31;22", f"color:{ansi.RED}"),
        ("38;5;9;4", f"color:{ansi.RED};text-decoration:underline"),
        ("38;5;196", "color:#d21e1e"),
        ("38;2;0;0;0", "color:#6e6e6e"),
        ("38;2;999;999;999", "color:#8c8c8c"),
        ("38;2", f"color:{ansi.GREY}"),
        ("41", f"background-color:{ansi.tint(ansi.RED, 0.3)}"),
    ],
)
def test_colours_become_styles(codes, style):
    assert ansi.to_html(f"a\x1b[{codes}m<\x1b[mb") == f'a<span style="{style}">&lt;</span>b'


@pytest.mark.parametrize("codes", ["30", "97", "31;39", "5", "8"])
def test_nothing_can_make_text_invisible(codes):
    assert ansi.to_html(f"\x1b[{codes}mtext") == "text"
