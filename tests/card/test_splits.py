"""Tests what a card says of the calls that a distributed job splits."""

from dataclasses import replace

import pytest

from jupyter_dtrain.card import render_html, render_text
from jupyter_dtrain.card.public_json import as_json
from jupyter_dtrain.runtime.output.console import ConsolePrinter
from jupyter_dtrain.status.splits import Splits
from tests.card.samples import RUNNING


def report(shares, is_training=True, reason="", name="model"):
    return {"kind": "split", "name": name, "is_training": is_training, "shares": shares, "reason": reason}


def snapshot_after(*events):
    splits = Splits()
    for event in events:
        splits.add(event)
    return replace(RUNNING, splits=splits.splits())


@pytest.mark.parametrize(
    ("event", "rest"),
    [
        (report([32, 32]), ": 64 rows a step, 32 on each of 2 ranks"),
        (report([22, 21, 21]), ": 64 rows a step, 21 or 22 on each of 3 ranks"),
        (report([1, 1, 0, 0]), ": 2 rows a step, 1 on each of 2 ranks and none on 2 others"),
        (report([1, 0]), ": 1 row a step, on 1 rank and none on 1 other"),
        (report([500, 500], False), " in evaluation: 1,000 rows a call, 500 on each of 2 ranks"),
        (report([], reason="it mixes rows"), " runs whole on every rank: it mixes rows"),
        (report([], False, "it mixes rows"), " runs whole on every rank in evaluation: it mixes rows"),
    ],
)
def test_every_view_says_how_a_call_is_shared(event, rest, capsys):
    snapshot = snapshot_after(event)
    assert f"  `model`{rest}\n" in render_text(snapshot)
    assert f">model</code>{rest}<" in render_html(snapshot)
    assert as_json(snapshot, detailed=True)["splits"][0]["text"] == f"`model`{rest}"
    ConsolePrinter(0)({**event, "rank": 0})
    assert capsys.readouterr().out == f"[rank 0] `model`{rest}\n"


def test_the_usual_batch_of_each_kind_of_call_is_shown_with_training_first():
    events = [report([5, 5], False), report([4, 4]), report([1, 0]), report([2, 2], name="critic")]
    shown = [(each.name, each.shares) for each in snapshot_after(*events).splits]
    assert shown == [("model", ((4, 2),)), ("critic", ((2, 2),)), ("model", ((5, 2),))]
    assert len(snapshot_after(*(report([1] * 999, name=str(n)) for n in range(999))).splits) < 30
    assert not snapshot_after(*events, {"kind": "undistributed"}, report([3, 3], name="late")).splits
