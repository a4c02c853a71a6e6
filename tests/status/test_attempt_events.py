"""How the events of several attempts, and of very many ranks, are read and judged."""

import json
import resource

import pytest

from jupyter_dtrain.backends import Status
from jupyter_dtrain.runtime.protocol.events import segment_path, write_divider
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from jupyter_dtrain.status.attempt_state import AttemptState
from jupyter_dtrain.status.log_pages import LogPages, read_cursor
from jupyter_dtrain.status.log_reader import LogReader
from jupyter_dtrain.status.metrics import Curves


def write_stream(out, name, rank, texts, start=0):
    stream = out / "events" / name
    stream.mkdir(parents=True)
    events = (
        {"n": n, "time": start + n, "kind": "log", "rank": rank, "text": text} for n, text in enumerate(texts)
    )
    segment_path(stream, 0).write_text("".join(json.dumps(event) + "\n" for event in events))


def read_backwards(out):
    pages = LogPages(out)
    found = [pages.last()]
    while found[0].before:
        found.insert(0, pages.before(read_cursor(found[0].before)))
    return "".join(piece["text"] for page in found for piece in page.pieces)


def test_attempts_follow_one_another_whatever_the_clocks_say(tmp_path):
    following, followed, whole = LogReader(tmp_path, 0), "", ""
    for attempt in range(12):
        lines = [f"{attempt} {'x' * size}\n" for size in (1, 300_000, 5)]
        if attempt:
            write_divider(tmp_path, attempt, "--\n")
        write_stream(tmp_path, f"{attempt}-0-0", 0, lines, start=1000 - 10 * attempt)
        followed += "".join(following.read())
        whole += "--\n" * bool(attempt) + "".join(lines)
    assert followed == whole
    assert "".join(LogReader(tmp_path, 0).read()) == whole
    assert read_backwards(tmp_path) == whole


def test_more_streams_are_read_than_files_may_be_open(tmp_path):
    for node in range(600):
        write_stream(tmp_path, f"0-{node}-0", node, ["a\n", "b\n"])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, limits[1]))
    try:
        assert "".join(LogReader(tmp_path).read()).count("\n") == 1200
        assert read_backwards(tmp_path) == "a\n" * 600 + "b\n" * 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def curve_of(*attempts):
    curves = Curves()
    for attempt, steps in enumerate(attempts):
        for step in steps:
            curves.add(
                {"kind": "metrics", "attempt": attempt, "rank": 0, "step": step, "values": {"loss": attempt}}
            )
    return curves.curves()[0]


def test_steps_that_are_done_again_replace_the_earlier_ones():
    curve = curve_of(range(5000), range(3000, 4000), range(3500, 9000))
    assert curve.restarts == (3000, 3500)
    assert curve.points == tuple(sorted(curve.points)) and curve.points[-1] == (8999, 2)
    assert all(value == (step >= 3000) + (step >= 3500) for step, value in curve.points)
    assert curve_of([1, 2, 3], [1, 2]).points == ((1, 1), (2, 1))


def test_a_curve_without_an_axis_goes_on_across_attempts():
    assert curve_of([None] * 3, [None] * 2).points == ((0, 0), (1, 0), (2, 0), (3, 1), (4, 1))
    assert curve_of([None] * 3, [None] * 2).restarts == (3,)
    assert curve_of([0, 1, 0, 1], [0, 1]).restarts == (4,)


def test_a_metric_that_only_the_last_of_many_ranks_prints_has_a_curve():
    curves = Curves()
    for step in range(100):
        for rank in range(100):
            curves.printed(rank, f"step {step} loss=0.5\n" if rank == 99 and step > 40 else "working\n")
    assert curves.curves()[0].points[-50:] == tuple((step, 0.5) for step in range(50, 100))


def state_of(*failures, nodes=3):
    state = AttemptState(Launch("job", "none", (Node(),) * nodes))
    for moment, failure in enumerate(failures):
        state.add({"kind": "failure", "time": moment, "node": 0, "summary": "", **failure})
    return state


@pytest.mark.parametrize(
    ("reports", "cut_off"),
    [([(1, 0), (0, 1)], 1), ([(2, 0), (0, 2), (1, 2)], 2), ([(0, 1), (1, 0), (2, 0)], 0)],
)
def test_a_partition_is_blamed_on_the_node_that_was_cut_off(reports, cut_off):
    state = state_of(*({"node": node, "lost": lost} for node, lost in reports))
    assert state.cause()["lost"] == cut_off and state.interrupted


def test_only_the_first_real_failure_decides_on_a_retry():
    assert state_of({"echo": True}, {"lost": 1, "late": True}).interrupted
    assert not state_of({"rank": 0}, {"lost": 1}).interrupted
    for status, interrupted in [
        (Status(finished=True, error="preempted", interrupted=True), True),
        (Status(finished=True, error="no quota"), False),
        (Status(finished=True, exited_nodes={0: "ended without a word\nSyntaxError"}), False),
    ]:
        state = state_of()
        state.add_status(status, forced=False)
        assert state.interrupted == interrupted


@pytest.mark.parametrize("backend_first", [True, False])
def test_the_backends_account_of_a_lost_node_beats_its_peers_in_either_order(backend_first):
    state = state_of()
    report = {"kind": "failure", "time": 1, "node": 1, "lost": 0, "summary": "closed its connection"}
    arrivals = [
        lambda: state.add_status(Status(exited_nodes={0: "went down with its worker"}), forced=False),
        lambda: state.add(report),
    ]
    for arrive in arrivals if backend_first else reversed(arrivals):
        arrive()
    assert state.cause()["summary"] == "node 0 was lost: its agent went down with its worker"


def test_a_platforms_own_error_does_not_hide_which_node_was_lost():
    state = state_of({"lost": 1, "summary": "node 1 was lost: its agent was silent for 60 s"})
    state.add_status(Status(finished=True, error="exit code 1\nSee the console."), forced=False)
    assert state.cause()["summary"] == "exit code 1"
    assert state.cause()["hint"] == (
        "The other nodes report that node 1 was lost: its agent was silent for 60 s.\nSee the console."
    )


def test_a_lone_node_that_its_platform_restarts_has_a_new_chance():
    state = state_of({"outside": True}, nodes=1)
    state.add({"kind": "node", "time": 5, "node": 0, "state": "up"})
    assert state.cause() is None
