"""Hang detection and stack dumps, on a clock that the test moves."""

from dataclasses import asdict
from types import SimpleNamespace

import pytest

from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.diagnostics.stack_locations import StackLocation
from jupyter_dtrain.runtime.protocol.launch import TIMEOUT_REQUEST, Launch, Node
from jupyter_dtrain.status import hang_detector

REDUCE = StackLocation("all_reduce, cell 12 line 9", frames="…", awaits_peers=True)
BARRIER = StackLocation("barrier, cell 12 line 2", awaits_peers=True)
LOAD = StackLocation("load_batch, cell 5 line 3")


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(nodes, skew=0):
        job = Job(nodes, SimpleNamespace(path=tmp_path), skew)
        monkeypatch.setattr(hang_detector, "time", SimpleNamespace(time=lambda: job.now))
        for node in range(nodes):
            job.emit(node, "node", state="ready")
            job.emit(node, "rank", rank=node, state="running")
        return job

    return start


class Job:
    def __init__(self, nodes, folder, skew):
        self.launch, self.folder, self.skew = Launch("job", "torch", (Node(),) * nodes), folder, skew
        self.watch, self.now, self.asks, self.events = hang_detector.HangDetector(self.launch), 1e6, [], []

    def emit(self, node, kind, **fields):
        self.events.append({"time": self.now + self.skew, "attempt": 0, "node": node, "kind": kind, **fields})
        self.watch.add(self.events[-1])

    def wait(self, seconds):
        self.now += seconds
        self.watch.ask_if_due(self.folder, self.asks.append)
        return self.watch.stacks(finished=False)

    def answer(self, *places, moving=()):
        for node, place in enumerate(places):
            group = {
                **asdict(place),
                "noun": "rank",
                "members": [node],
                "seen": True,
                "moving": node in moving,
            }
            self.emit(node, "stacks", ask=self.asks[-1], groups=[group], world_size=0)
        return self.wait(0)


@pytest.mark.parametrize(
    ("places", "moving", "headline"),
    [
        ([REDUCE] * 7 + [LOAD], [], "No progress for 5 min. Rank 7 is the odd one out."),
        ([LOAD, REDUCE], [], "No progress for 5 min. Rank 0 is the odd one out."),
        (
            [REDUCE, BARRIER],
            [],
            "No output for 5 min. The ranks are in different places, and none stands out.",
        ),
        ([REDUCE] * 2, [], "No output for 5 min. All ranks stay at one line, in a long call or stuck."),
        ([REDUCE, REDUCE, LOAD], [0, 1, 2], "No output for 5 min. The ranks are at work."),
        (
            [LOAD, BARRIER],
            [0],
            "No output for 5 min. Rank 0 is the odd one out, at work while the others wait.",
        ),
    ],
)
def test_headlines(start, places, moving, headline):
    job = start(len(places))
    job.wait(300)
    assert job.answer(*places, moving=moving).headline == headline


@pytest.mark.parametrize("skew", [0, -7200, 7200])
def test_it_backs_off_whatever_the_nodes_clocks_say_and_across_followers(start, skew):
    job, asked_after = start(2, skew), []
    for minute in range(1, 200):
        job.emit(0, "usage")
        job.wait(60)
        if len(job.asks) > len(asked_after):
            asked_after.append(minute)
            shown = job.answer(REDUCE, LOAD)
            job.watch = hang_detector.HangDetector(job.launch)
            for event in job.events:
                job.watch.add(event)
            assert job.wait(0) == shown
    assert asked_after == [5, 10, 20, 40, 80, 140]
    job.emit(1, "log", text="Timeout!")
    assert job.wait(0) is None
    assert job.watch.stacks(finished=True) == shown  # since that output was the hung job's end
    job.watch.begin(1)
    assert job.wait(9000) is None
    assert len(job.asks) == 6


def test_a_silent_node_is_named_in_bounded_time(start):
    job = start(3)
    job.wait(300)
    assert job.answer(REDUCE, REDUCE) is None
    assert job.wait(31).headline.endswith("Rank 2 is the odd one out: it is on a node that does not answer.")


def test_the_stacks_of_a_timeout_outlast_the_ranks_and_later_asks(start, tmp_path):
    job = start(2)
    job.now += 300  # so a stall is due too
    job.asks.append(TIMEOUT_REQUEST)
    job.answer(LOAD, REDUCE)
    (request := tmp_path / "stacks-wanted" / "one").parent.mkdir()
    request.touch()
    job.wait(1)
    assert job.asks == [TIMEOUT_REQUEST] and not request.exists()
    job.emit(0, "log", text="Terminated")
    job.emit(0, "rank", rank=0, state="stopped")
    stacks = job.watch.stacks(finished=True)
    assert stacks.headline == "The job ran out of time. Rank 0 is the odd one out."
    assert [group.where for group in stacks.groups] == [REDUCE.where, LOAD.where]


def test_a_thousand_places_stay_readable(start):
    job = start(1024)
    job.wait(300)
    stacks = job.answer(
        *(REDUCE if rank % 10 else StackLocation(f"cell 1 line {rank}") for rank in range(1024))
    )
    assert len(stacks.groups) == 9
    assert stacks.groups[0].who.endswith("… (921 in all)")
    assert stacks.groups[-1].where == "96 other places"
    assert len(stacks.headline) < 120


def test_stacks_that_were_asked_for_leave_the_card(start, tmp_path):
    job = start(1)
    (request := tmp_path / "stacks-wanted" / "one").parent.mkdir()
    request.touch()
    job.wait(1)
    assert request.exists()
    assert job.answer(LOAD).reason == "asked"
    assert not request.exists()
    assert job.wait(61) is None


def test_a_backend_that_can_not_ask_says_so(start):
    def refuse(name):
        raise Refused("It can't.")

    job = start(1)
    job.now += 300
    job.watch.ask_if_due(job.folder, refuse)
    assert job.wait(1).headline == "No output for 5 min. It can't."
    assert not job.asks
