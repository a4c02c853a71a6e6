"""Both ends of a job's place in a store: the follower's, and the node's through a mount."""

import json
import threading

import pytest

from jupyter_dtrain.backends import AttemptPaths
from jupyter_dtrain.backends.staging import Staging
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.output.bucket import BucketStore
from jupyter_dtrain.runtime.output.store import PathStore
from jupyter_dtrain.runtime.output.uploader import OutputUploader
from jupyter_dtrain.runtime.protocol.events import EventReader, EventWriter
from tests.support.jobs import until, write


@pytest.fixture
def stage(vertex, tmp_path):
    """Returns where a local source has been put."""
    paths = AttemptPaths(
        "job", *(tmp_path / name for name in ("bundle", "launch.json", "out", "private", "cache"))
    )
    for name in ("bundle/manifest.json", "launch.json", "job.json"):
        write(tmp_path / name, "{}")
    staging = Staging(vertex.flags["staging"], paths.id)

    def stage(source):
        staging.put(paths, [source], lambda activity: None)
        return staging.shared / json.loads((staging.shared / "uses/job").read())["data"][source]

    return stage


def test_a_change_behind_a_link_never_alters_an_earlier_jobs_data(stage, project):
    write("set/index", "rows")
    write("elsewhere/rows", "old")
    (project / "set/linked").symlink_to(project / "elsewhere")
    first = stage("set")
    write("elsewhere/rows", "newer")
    assert [(place / "linked/rows").read() for place in (stage("set"), first)] == [b"newer", b"old"]


def test_data_that_cannot_be_staged_is_refused(stage, project):
    (project / "set").mkdir()
    with pytest.raises(Refused, match="set has no files"):
        stage("set")
    (project / "set/broken").symlink_to("nowhere")
    with pytest.raises(Refused, match="set/broken can't be read"):
        stage("set")


def test_half_a_download_never_becomes_an_artifact(google, project):
    google.put("halves/work/model", "whole")
    write(f"fetched/work/.dtrain-{'0' * 32}.part", "wh")
    BucketStore(f"gs://{google.bucket}/halves").download_all(project / "fetched")
    assert [path.name for path in (project / "fetched/work").iterdir()] == ["model"]


@pytest.mark.parametrize("writable", [True, False], ids=["never caught up", "not writable"])
def test_a_node_hears_of_a_stop_whatever_becomes_of_its_log(tmp_path, monkeypatch, writable):
    out, mount, real_write, hushed = tmp_path / "out", tmp_path / "mount", PathStore.write, threading.Event()
    events, node = EventWriter(out, 0), OutputUploader(out, PathStore(mount, mounted=True), 0, interval=0.01)

    def slow_write(store, data):
        if store.path.suffix == ".jsonl" and not hushed.is_set():
            events.write("log", text="printed meanwhile")
            (mount / "stop").touch()
            if not writable:
                raise PermissionError
        real_write(store, data)

    monkeypatch.setattr(PathStore, "write", slow_write)
    events.write("log", text="first")
    node.start()
    try:
        until((out / "stop").exists, timeout=30)
    finally:
        hushed.set()
    node.finish(0)
    assert list(EventReader(mount).read()) == list(EventReader(out).read())
