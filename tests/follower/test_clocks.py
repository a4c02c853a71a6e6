"""The follower's deadlines, when nodes fall silent and when wall clocks disagree or are stepped."""

import json
import os
import time
from types import SimpleNamespace

import pytest

from jupyter_dtrain.backends import Status
from jupyter_dtrain.follower.stopping import SilenceWatch, Stopper
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from jupyter_dtrain.status.attempt_state import AttemptState
from jupyter_dtrain.status.hang_detector import HangDetector
from jupyter_dtrain.status.usage import UsageMeter
from jupyter_dtrain.store import heartbeat

DAY = 86_400


class Attempt:
    """Simulates nodes that write events, and a follower whose monotonic clock the test moves."""

    def __init__(self, folder, nodes=1, remote=False):
        self.now, self.stops = 0.0, []
        self.launch = Launch("job", "none", (Node(),) * nodes, timeout=3600)
        self.state, self.meter = AttemptState(self.launch, lambda: self.now), UsageMeter(self.launch)
        self.hangs = HangDetector(self.launch)
        self.backend = SimpleNamespace(
            remote=remote,
            poll_seconds=5,
            seconds_to_save=5,
            stops_by_itself=False,
            cancel=lambda *_, force: self.stops.append(force),
        )
        self.job = SimpleNamespace(check_cancelled=lambda: False, path=folder)
        attempt = SimpleNamespace(
            job=self.job,
            launch=self.launch,
            stopped=folder / "stopped",
            paths=None,
            request=None,
            may_be_retried_elsewhere=False,
        )
        self.stopper = Stopper(attempt, self.backend, self.state)
        for node in range(nodes):
            self.emit(node, "node", state="up", skew=node * DAY)

    def emit(self, node, kind, skew=0, **fields):
        stamps = {"time": time.time() + skew, "uptime": self.now}
        for reader in (self.state, self.meter, self.hangs):
            reader.add({**stamps, "attempt": 0, "node": node, "kind": kind, **fields})

    def seconds_until_lost(self, most):
        watch, start = SilenceWatch(self.state, self.backend, lambda: self.now), self.now
        while not watch.has_expired() and self.now - start < most:
            self.now += 5
        return self.now - start


def step_wall_clock(monkeypatch, seconds):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


@pytest.mark.parametrize("step", [2 * DAY, -2 * DAY])
def test_only_time_that_passes_counts_against_the_timeout(tmp_path, monkeypatch, step):
    attempt = Attempt(tmp_path, nodes=2)
    attempt.emit(0, "rank", rank=0, state="running")
    step_wall_clock(monkeypatch, step)
    asked = []
    attempt.hangs.ask_if_due(attempt.job, asked.append)
    attempt.now = 1800
    attempt.emit(0, "heartbeat")
    attempt.stopper.stop_if_due(caught_up=True)
    assert (attempt.state.seconds_run, attempt.stops, asked) == (1800, [], [])
    assert attempt.meter.usage(finished=True).node_hours == 0.5

    attempt.now = 3700
    attempt.stopper.stop_if_due(caught_up=True)
    assert attempt.stops and "past its timeout" in attempt.state.cause()["summary"]


def test_a_stop_is_not_forced_while_files_arrive(tmp_path, monkeypatch):
    attempt = Attempt(tmp_path)
    attempt.job.check_cancelled = lambda: True
    monkeypatch.setattr(
        "jupyter_dtrain.follower.stopping.time", SimpleNamespace(monotonic=lambda: attempt.now)
    )
    for attempt.now, sending in ((0, False), (1000, True), (1010, False)):
        attempt.stopper.stop_if_due(caught_up=True, sending=sending)
    assert attempt.stops == [False]
    attempt.now = 1100
    attempt.stopper.stop_if_due(caught_up=True)
    assert attempt.stops == [False, True]


def test_a_step_of_the_clock_does_not_make_a_follower_look_frozen(tmp_path, monkeypatch):
    folder, killed = SimpleNamespace(heartbeat=tmp_path / "follower.json"), []
    monkeypatch.setattr(heartbeat.threading.Thread, "start", lambda self: None)
    monkeypatch.setattr(os, "kill", lambda pid, number: killed.append(pid))
    heartbeat.start(folder)
    step_wall_clock(monkeypatch, DAY)
    heartbeat.end_if_frozen(folder)
    assert not killed
    os.utime(folder.heartbeat, (0, 0))
    heartbeat.end_if_frozen(folder)
    assert killed == [json.loads(folder.heartbeat.read_text())["pid"]]


def test_silence_takes_longer_on_a_remote_node_unless_its_peers_have_lost_it_too(tmp_path):
    assert Attempt(tmp_path).seconds_until_lost(DAY) == 65
    attempt = Attempt(tmp_path, nodes=2, remote=True)
    assert attempt.seconds_until_lost(DAY) == 620
    attempt.emit(0, "failure", lost=1, summary="node 1 was lost")
    attempt.emit(0, "node", state="ended")
    assert attempt.seconds_until_lost(DAY) == 80
    attempt.emit(1, "node", state="ended")
    assert attempt.seconds_until_lost(DAY) == DAY


def test_time_that_the_follower_was_away_is_no_silence(tmp_path):
    attempt = Attempt(tmp_path)
    watch = SilenceWatch(attempt.state, attempt.backend, lambda: attempt.now)
    watch.has_expired()
    attempt.now += DAY
    assert not watch.has_expired()


@pytest.mark.parametrize(
    ("then", "interrupted"),
    [("answered", False), ("unanswered", True), ("preempted", True)],
)
def test_a_ranks_failure_stands_only_once_all_nodes_have_answered(tmp_path, then, interrupted):
    attempt, failure = Attempt(tmp_path, nodes=3), {"time": 5, "rank": 0, "summary": "RuntimeError"}
    attempt.emit(0, "failure", **failure, echo=True, unconfirmed=True)
    attempt.emit(2, "node", state="ended")
    attempt.stopper.stop_if_due(caught_up=True)
    assert attempt.state.is_probing and not attempt.stops
    if then == "answered":
        attempt.emit(0, "failure", **failure)
        attempt.state.add_status(Status(exited_nodes={1: "was killed"}), forced=False)
    elif then == "unanswered":
        attempt.emit(0, "failure", lost=1, summary="node 1 was lost")
    else:
        attempt.state.add_status(Status(finished=True, error="preempted", interrupted=True), forced=False)
    assert attempt.state.interrupted == interrupted


@pytest.mark.parametrize(
    ("silent", "error", "summary"),
    [
        (True, "replica 0 failed", "node 1 was lost"),
        (False, "replica 0 exited with a non-zero status of 1.", "node 1 was lost"),
        (False, "replica 1 ran out of memory, status of 137", "replica 1 ran out"),
    ],
)
def test_a_platform_does_not_shift_the_blame_to_the_node_that_saw_a_loss(tmp_path, silent, error, summary):
    attempt = Attempt(tmp_path, nodes=2)
    attempt.emit(0, "failure", lost=1, silent=silent, summary="node 1 was lost")
    attempt.emit(0, "node", state="ended")
    attempt.state.add_status(Status(finished=True, error=error), forced=False)
    assert attempt.state.cause()["summary"].startswith(summary)


def test_a_silent_node_keeps_the_blame_in_events_of_format_1(tmp_path):
    attempt = Attempt(tmp_path, nodes=2)
    attempt.emit(0, "failure", lost=1, summary="node 1 was lost: it was silent for 60 s")
    attempt.emit(0, "node", state="ended")
    attempt.state.add_status(Status(finished=True, error="replica 0 failed"), forced=False)
    assert attempt.state.cause()["summary"].startswith("node 1 was lost")
