import base64
import json
import math
import re
from dataclasses import replace

import pytest

from jupyter_dtrain.card import MIME_TYPE, mime_bundle, render_html, render_text
from jupyter_dtrain.card.content import chart, trials
from jupyter_dtrain.card.text.terminal import columns
from jupyter_dtrain.snapshot import Curve, State, SweepSnapshot, overall_state
from jupyter_dtrain.views.output import listing
from tests.card.samples import FAILED, PENDING, RUNNING, SUCCEEDED, saying, sweep_of

MIXED = sweep_of(SUCCEEDED, FAILED, RUNNING, PENDING)


def pictures(sweep):
    return [base64.b64decode(data).decode() for data in re.findall(r'base64,(.*?)"', render_html(sweep))]


@pytest.mark.parametrize(
    ("states", "overall"),
    [
        ("pending pending", "pending"),
        ("failed pending", "running"),
        ("cancelled failed succeeded", "failed"),
        ("damaged succeeded", "failed"),
        ("cancelled succeeded", "cancelled"),
        ("succeeded", "succeeded"),
    ],
)
def test_a_sweeps_state_follows_from_its_trials(states, overall):
    assert overall_state(states.split()) == overall


def test_each_trial_has_a_row_and_a_line_of_its_own():
    text = render_text(MIXED)
    assert re.search(r"trial +job +state +lr +width +loss +accuracy +time", text)
    assert re.search(r"1 +job00001 +✗ failed +0.1 +128 +0.276 .*\n +rank 1 failed in cell 4", text)
    for drawn in (text, render_html(MIXED)):
        assert "sweep of 4 trials, 2 at a time" in drawn
        assert "1 pending · 1 running · 1 succeeded · 1 failed" in drawn
        assert "ValueError: bad batch" in drawn
        assert "dtrain cancel sweepabc" in drawn
    loss, _ = pictures(MIXED)
    assert [chart.pen(index)[0] in loss for index in range(4)] == [True, True, True, False]
    assert len({chart.pen(index) for index in range(trials.MOST_ROWS)}) == trials.MOST_ROWS


def test_a_saved_card_knows_its_sweep_whichever_trials_are_deleted():
    sweep = sweep_of(*[replace(PENDING, submitted_at=1_800_000_000.123456)] * 200)
    assert {replace(sweep, trials=(job,)).submitted_at for job in sweep.trials} == {1_800_000_000.123456}


def test_a_trial_that_diverges_flattens_no_other():
    curves = (((0, 1), (1, 1e9)), ((0, math.nan), (1, math.nan)), ((0, 1), (1, 0.1)))
    [picture] = pictures(sweep_of(*(replace(RUNNING, curves=(Curve("loss", each),)) for each in curves)))
    assert ">log<" in picture
    assert "nan" not in picture


def test_a_large_grid_keeps_the_best_the_running_and_some_that_failed():
    sweep = sweep_of(*[SUCCEEDED] * 900, *[FAILED] * 50, RUNNING, *[PENDING] * 49)
    table = trials.table(sweep)
    assert trials.tally(row.job.state for row in table.rows) == "1 running · 15 succeeded · 8 failed"
    assert {0, 145, 870} <= {row.number for row in table.rows}  # they share the lowest loss
    assert table.left_out.startswith("Not shown: 49 pending · 885 succeeded · 42 failed.")
    bundle = mime_bundle(sweep, for_lab=True)
    assert len(json.dumps(bundle)) < 80_000
    assert bundle[MIME_TYPE]["snapshot"]["state"] == State.RUNNING


@pytest.mark.parametrize(("width", "height"), [(100, 12), (30, 5), (3, 1)])
def test_it_fits_a_terminal(width, height):
    lines = render_text(sweep_of(*[FAILED] * 30), colour=True, width=width, height=height).split("\n")
    assert len(lines) <= height
    assert max(map(columns, lines)) <= width


def test_a_list_puts_trials_in_order_below_their_sweep():
    _, job, sweep, *below = listing.job_table([RUNNING, *reversed(MIXED.trials)]).splitlines()
    assert job.startswith(RUNNING.id)
    assert re.match(r"sweepabc +digits +running +local +4 trials", sweep)
    assert [line.split()[1:4] for line in below[:2]] == [
        ["0:", "lr=0.1", "width=64"],
        ["1:", "lr=0.1", "width=128"],
    ]


def test_what_users_wrote_stays_text():
    job = saying("<b>'\"")
    job = replace(job, trial=replace(job.trial, values=((job.name, job.name),)))
    html = render_html(SweepSnapshot(job.name, job.name, (job,), 1))
    assert "<b>" not in html
    assert html.count("&lt;b&gt;&#x27;&quot;") > 10
