import math

import pytest

from jupyter_dtrain.status.metrics import _BUCKETS, MOST_CURVES, Curves

MOST_POINTS = 2 * _BUCKETS + 2  # each bucket's extremes, and the curve's ends


@pytest.fixture
def curves():
    return Curves()


def drawn(curves):
    return {curve.name: list(curve.points) for curve in curves.curves()}


@pytest.mark.parametrize(
    ("steps", "axis"),
    [
        ([10, 20, 30, 40], [10, 20, 30, 40]),
        ([None, None, None, None], [0, 1, 2, 3]),
        ([10, 20, 30, None], [10, 20, 30, 31]),
        ([10, 20, 30, 30], [10, 20, 30, 30]),
        ([10, math.nan, math.inf, 20], [10, 11, 12, 20]),
        ([10, 20, 10, 20], [0, 1, 2, 3]),
        ([5, 5, 5, 5], [0, 1, 2, 3]),
    ],
)
def test_steps_are_the_axis_unless_they_restart_or_stand_still(curves, steps, axis):
    for step in steps:
        curves.logged(0, step, {"loss": 1})
    assert [step for step, _ in drawn(curves)["loss"]] == axis


def test_thinning_keeps_the_ends_and_the_spikes(curves):
    spikes = {7_777: 1000, 12_345: -1000, 15_000: math.nan}
    for step in range(20_000):
        curves.logged(0, step, {"loss": spikes.get(step, math.sin(step))})
    points = dict(drawn(curves)["loss"])
    assert MOST_POINTS / 3 < len(points) <= MOST_POINTS
    assert list(points) == sorted(points)
    assert {0, *spikes, 19_999} <= points.keys()


def test_the_latest_value_may_be_nan(curves):
    curves.printed(0, "loss=1.0\nloss=nan\n")
    assert math.isnan(drawn(curves)["loss"][-1][1])


def test_a_logged_name_outranks_a_printed_one_however_it_is_spelt(curves):
    curves.printed(0, "Train Loss: 9.0 acc=0.5\n")
    curves.logged(0, 1, {"train/loss": 1})
    assert drawn(curves) == {"train/loss": [(1, 1)], "acc": [(0, 0.5)]}


def test_the_lowest_rank_that_reports_a_name_owns_it(curves):
    for rank in (2, 1, 3, 1):
        curves.logged(rank, None, {"loss": rank, f"own{rank}": rank})
    assert drawn(curves)["loss"] == [(0, 1), (1, 1)]
    assert drawn(curves)["own3"] == [(0, 3)]


def test_a_line_is_read_once_it_is_whole(curves):
    curves.printed(0, "step 5 loss=0.")
    curves.printed(1, "noise\n")
    assert drawn(curves) == {}
    curves.printed(0, "25\n")
    assert drawn(curves) == {"loss": [(5, 0.25)]}


def test_familiar_names_are_chosen_among_too_many(curves):
    curves.logged(0, 0, {f"layer{index}": 1 for index in range(50)} | {"loss": 1})
    assert len(drawn(curves)) == MOST_CURVES
    assert "loss" in drawn(curves)


def test_dumped_settings_neither_show_nor_crowd_out_metrics(curves):
    curves.printed(0, "".join(f"setting{index}: 0.5\n" for index in range(500)))
    curves.printed(0, "kl=0.5 entropy=1.5\nkl=0.25 entropy=1.0\n")
    assert list(drawn(curves)) == ["kl", "entropy"]


def test_a_burst_is_read_in_full(curves):
    curves.printed(0, "".join(f"step {step} loss={99 if step == 1234 else 1}\n" for step in range(2000)))
    assert (1234, 99) in drawn(curves)["loss"]


def test_a_flood_is_sampled_in_whole_lines_up_to_the_last(curves):
    text = "".join(f"step {step} loss={step}.5\n" for step in range(300_000))
    for start in range(0, len(text), 250_000):
        curves.printed(0, text[start : start + 250_000])
    points = drawn(curves)["loss"]
    assert MOST_POINTS / 3 < len(points) <= MOST_POINTS
    assert all(value == step + 0.5 for step, value in points)
    assert points[-1][0] == 299_999


def test_a_rare_loss_is_found_in_a_flood_of_other_lines(curves):
    noise = "nothing to see\n" * 20_000
    curves.printed(0, f"{noise}Loss: 0.5\n{noise}")
    assert drawn(curves) == {"loss": [(0, 0.5)]}


def test_no_part_of_a_huge_line_is_taken_for_a_line(curves):
    for _ in range(3):
        curves.printed(0, "loss=9.5 " * 100_000)
    curves.printed(0, "loss=9.5 " * 100_000 + "\nloss=0.5\n")
    assert drawn(curves) == {"loss": [(0, 0.5)]}


def reported(curves, step, values, origin="library", attempt=0, **fields):
    event = {"kind": "metrics", "attempt": attempt, "rank": 0, "step": step, "values": values}
    curves.add({**event, "origin": origin, **fields})


def test_a_value_that_is_reported_in_several_ways_has_one_curve(curves):
    reported(curves, 1, {"Loss/train": 0.31416, "lr": 3, "Accuracy/val": 0.5}, "writer")
    reported(curves, 1, {"lr": 2, "kl": 2})
    curves.logged(0, 1, {"kl": 1})
    curves.printed(0, "loss=0.314 lr=4.0 acc=0.9 best_acc=0.5\n")
    firsts = {name: points[0][1] for name, points in drawn(curves).items()}
    assert firsts == {
        "kl": 1,
        "lr": 2,
        "Loss/train": 0.31416,
        "Accuracy/val": 0.5,
        "acc": 0.9,
        "best_acc": 0.5,
    }


def test_a_tag_is_named_after_its_folder_once_a_second_writer_has_it(curves):
    reported(curves, 1, {"loss": 1}, "writer")
    reported(curves, 1, {"val/loss": 2}, "writer", renamed={"loss": "train/loss"})
    reported(curves, 2, {"loss": 3}, "writer", attempt=1)
    assert drawn(curves) == {"train/loss": [(1, 1), (2, 3)], "val/loss": [(1, 2)]}


@pytest.mark.parametrize(
    ("attempts", "axis"),
    [
        ([[10, 20, 10, 20, 5]], [10, 20, 30, 40, 45]),
        ([[10, 20, 30], [20, 30, 10]], [10, 20, 30, 40]),
        ([[10, 20, 10, 20], [20, 30]], [10, 20, 30, 40, 40, 50]),
    ],
)
def test_a_second_fit_is_drawn_after_the_first_and_a_retry_replaces_its_steps(curves, attempts, axis):
    for attempt, steps in enumerate(attempts):
        for step in steps:
            reported(curves, step, {"loss": 1}, attempt=attempt)
    assert [step for step, _ in drawn(curves)["loss"]] == axis
