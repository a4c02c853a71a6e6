"""Attempts, stacks and usage, on the card and as JSON."""

import json
import re
from dataclasses import asdict, replace

import pytest

from jupyter_dtrain.card import mime_bundle, render_html, render_text
from jupyter_dtrain.card.content import chart
from jupyter_dtrain.card.public_json import as_json
from jupyter_dtrain.snapshot import Snapshot, Stack
from tests.card.samples import RUNNING, STALLED, ranks, usage

BOTH = pytest.mark.parametrize("draw", [render_text, lambda job: re.sub("<.*?>", "", render_html(job))])


@BOTH
def test_the_card_tells_of_attempts_stacks_and_usage(draw):
    card = draw(STALLED)
    assert re.search("Attempt 1 ended at .*: node 1 was lost. Resumed from 2 files", card)
    for said in (
        "attempt 2 of 3",
        "No progress for 5 min.",
        "2 × 4%",
        "61 of 80 GiB",
        "6 GPU-hours",
        "sit idle",
    ):
        assert said in card
    assert card.count("◀ odd one out") == card.count("rank 3: load_batch, cell 5 line 3 ◀") == 1
    assert not re.search("attempt|CPU|hours", draw(replace(RUNNING, retries=2)))


def test_frames_are_folded_and_restarts_marked():
    assert re.search(r"<details><summary.*?rank 3.*?</summary>.*?queue.get\(\)", render_html(STALLED), re.S)
    assert "queue.get()" not in render_text(STALLED)
    plain, resumed = RUNNING.curves[1], STALLED.curves[1]
    assert ("dasharray" in chart.svg(plain), "dasharray" in chart.svg(resumed)) == (False, True)
    assert chart.sparkline(resumed, 20).index("↻") == 12


def test_the_usage_of_one_node_takes_one_line():
    assert (
        render_text(replace(RUNNING, usage=usage(1)), width=130).count("\n")
        == render_text(RUNNING).count("\n") + 1
    )


@pytest.mark.parametrize("nodes", [128, 1024])
def test_the_card_of_a_thousand_ranks_is_short_and_small(nodes):
    groups = tuple(Stack(f"rank {rank}", "wait", "frame\n" * 100, rank == 1000) for rank in range(1024))
    job = replace(
        STALLED,
        ranks=ranks(*["running", "failed"] * 512),
        usage=usage(nodes, 1024 // nodes),
        stacks=replace(STALLED.stacks, groups=groups),
        attempts=STALLED.attempts * 100,
    )
    text, html = render_text(job), render_html(job)
    assert text.count("\n") < 50
    assert f"{nodes:,} nodes: CPU 35% · Memory 32% · GPU 4–96%" in text
    assert "rank 1000: wait ◀" in text
    assert re.search(r">(8 × )?4%<", html)  # the idle node is among the few rows
    assert len(json.dumps(mime_bundle(job))) < 60_000


def test_scripts_get_them_as_json():
    shown = json.loads(json.dumps(as_json(STALLED, detailed=True)))
    assert (shown["attempt"], shown["retries"], shown["attempts"][0]["cause"]) == (2, 2, "node 1 was lost")
    assert [group["odd"] for group in shown["stacks"]["groups"]] == [False, True]
    assert (shown["usage"]["gpu_hours"], shown["usage"]["nodes"][1]["gpu_load"]) == (6, 0.04)


def test_a_snapshot_is_read_as_it_was_saved_also_before_it_had_these():
    assert Snapshot.from_json(json.loads(json.dumps(asdict(STALLED)))) == STALLED
    saved = json.loads(json.dumps(asdict(RUNNING)))
    older = {key: saved[key] for key in saved.keys() - {"retries", "attempts", "stacks", "usage", "trial"}}
    assert Snapshot.from_json(older) == RUNNING
    with pytest.raises(ValueError, match="not a time"):
        Snapshot.from_json(saved | {"attempts": [{"ended_at": 1e30, "cause": ""}]})
