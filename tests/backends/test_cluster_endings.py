"""What a Ray or Dask job keeps when it stops slowly, or its controller or the head's files are lost."""

import json
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from jupyter_dtrain.backends import AttemptPaths
from jupyter_dtrain.backends.cluster import ClusterOutput
from jupyter_dtrain.backends.downloader import OutputDownloader
from jupyter_dtrain.backends.ray import jobs
from jupyter_dtrain.backends.ray.head_store import RayHeadStore
from jupyter_dtrain.runtime.cluster import controller
from jupyter_dtrain.runtime.cluster.ray.controller import NO_CHECKPOINT, _Observer
from jupyter_dtrain.runtime.output.store import PathStore
from jupyter_dtrain.runtime.protocol.launch import KILL_FILE, Launch, Node
from tests.support.jobs import until, write


def paths_of(folder, attempt=0):
    own = (folder / name for name in ("bundle", "launch.json", "out", f"private-{attempt}", "cache"))
    return AttemptPaths("job" + f"-{attempt + 1}" * bool(attempt), *own, attempt)


class SlowNodes:
    """Node 1 sends `name` for 2000 s after a cancel, and then only heartbeats. Node 0 waits for it."""

    def __init__(self, folder, name):
        self.folder, self.name, self.now, self.killed_at = folder, name, 0, {}
        self.copy, self.both_started, self.was_sending = Future(), threading.Barrier(2, timeout=30), False

    def reserve(self):
        return ""

    def host(self, node):
        return "127.0.0.1"

    def call(self, node, function, name, *arguments):
        if function != "report":
            return 0
        self.both_started.wait()  # so each node hears of every step of the clock
        if node:
            (self.folder / "stop").touch()
            until(lambda: json.loads((self.folder / "status.json").read_bytes())["cancelled"])
            if self.now == 1500 and self.name != "events/0-1-0/log":
                self.was_sending = until(self.follower_sees_sending, timeout=10)
            self.now += 50
        if KILL_FILE in arguments[0]:
            self.killed_at[node] = self.now
        self.both_started.wait()
        if len(self.killed_at) == 2:
            return [], ""
        chunks = [(f"beat{node}", f"events/0-{node}-0/beat", 1, b"\n")]
        if node and self.now <= (50 if self.name.startswith("checkpoints/") else 2000):
            chunks.append(("file", self.name, 1, b"\n"))
        if node and self.now == 2000:
            self.copy.set_result(None)
        return chunks, None

    def follower_sees_sending(self):
        output = ClusterOutput(paths_of(self.folder / "follower"))
        return output.update(PathStore(self.folder)) and output.status.sending


@pytest.mark.parametrize("name", ["artifacts/1/model", "checkpoints/0-1/last.json", "events/0-1-0/log"])
def test_stopped_agents_are_killed_only_once_no_file_moves(tmp_path, monkeypatch, name):
    nodes = SlowNodes(tmp_path, name)
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: nodes.now, sleep=time.sleep))
    write(tmp_path / "job.tar", "")
    write(tmp_path / "status.json", '{"cancelled": false}')
    job = controller.JobController(
        Launch("job", "none", (Node(),) * 2), tmp_path, tmp_path, {"bucket": ""}, {}
    )
    job._request, job._copier = {"id": "job"}, SimpleNamespace(save=lambda *_: nodes.copy)
    job.run(nodes)
    assert len(nodes.killed_at) == 2
    if name.startswith("events/"):
        assert max(nodes.killed_at.values()) < 2000
    else:
        assert min(nodes.killed_at.values()) > 2600 and nodes.was_sending


def dashboard_of(logs, **methods):
    """Serves a folder as Ray's log API does."""
    return SimpleNamespace(
        files=lambda node, pattern: [str(path.relative_to(logs)) for path in logs.glob(pattern)],
        read=lambda node, name: [(logs / name).read_bytes()],
        **methods,
    )


@pytest.mark.parametrize("then", ["ended/0", "events/0-1-0/000000.jsonl"])
def test_files_on_a_ray_head_are_fetched_after_its_controller_is_killed(tmp_path, then):
    observer = _Observer(head := tmp_path / "dtrain/job")
    for name in ("results/0", "artifacts/0/model", "artifacts/0/removed", then):
        write(head / name, "" if name == then else "whole")
        observer(name)
    (head / "artifacts/0/removed").unlink()
    OutputDownloader(RayHeadStore(dashboard_of(tmp_path), "job", "node"), tmp_path / "out").fetch_files()
    assert PathStore(tmp_path / "out").sizes() == {"results/0": 5, "artifacts/0/model": 5}


def test_a_checkpoint_that_the_head_lost_is_sent_with_the_next_attempt(tmp_path, monkeypatch):
    references = {"checkpoints/files/0": "jobs/job/out/checkpoints/0-0/files/0"}
    monkeypatch.setattr(jobs, "checkpoint_references", lambda paths: references)
    job = {"status": "FAILED", "start_time": 1, "driver_node_id": "node", "driver_exit_code": NO_CHECKPOINT}
    dashboard = dashboard_of(tmp_path, job=lambda name: job, link=str)
    request = {"submission_id": "name", "staging": None}
    second, third = (jobs.RayAttempt(paths_of(tmp_path, number), request, dashboard) for number in (1, 2))
    assert second._references() == references
    write(second.paths.private / "offered", "")
    status = second.status()
    assert status.finished and status.interrupted
    assert third._references() == {}
