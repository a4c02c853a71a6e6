import contextlib
import json
import os
import shutil

import pytest

from jupyter_dtrain.errors import DTrainError
from jupyter_dtrain.server.job_index import JobIndex
from jupyter_dtrain.server.jobs import JobService, Query
from jupyter_dtrain.snapshot import State
from jupyter_dtrain.store.job_folder import JobFolder
from tests.support.server import add_finished_job


def ids(index):
    return [entry.id for entry in index.newest_first()]


def test_a_later_process_reads_only_the_jobs_that_are_new(store, monkeypatch):
    folders = [add_finished_job(store, number) for number in range(60)]
    assert len(ids(JobIndex(store))) == 60
    shutil.rmtree(folders.pop(3).path)
    folders.append(add_finished_job(store, 99))
    read, snapshot = [], JobFolder.snapshot
    monkeypatch.setattr(
        JobFolder, "snapshot", lambda self, **how: read.append(self.id) or snapshot(self, **how)
    )
    assert ids(JobIndex(store)) == [each.id for each in reversed(folders)]
    assert read == [folders[-1].id]


def test_two_changes_at_one_time_are_both_seen(store):
    index, jobs = JobIndex(store), add_finished_job(store, 1).path.parent
    moment = jobs.stat().st_mtime_ns
    assert len(ids(index)) == 1
    add_finished_job(store, 2)
    os.utime(jobs, ns=(moment, moment))
    assert len(ids(index)) == 2


@pytest.mark.parametrize("name", ["job.json", "launch.json"])
def test_damage_to_a_live_job_is_seen_and_so_is_its_repair(store, name):
    index, folder = JobIndex(store), add_finished_job(store, 1, state=State.RUNNING)
    path = folder.path / name
    whole = path.read_text()

    def state():
        [entry] = index.newest_first()
        return entry.state

    with contextlib.closing(folder.follower_lock()) as lock:
        assert lock.acquire()
        assert state() == "running"
        kept = index.handle(folder.id)
        assert index.handle(folder.id) is kept
        path.write_text("{")
        assert state() == "damaged"
        path.write_text(whole)
        assert state() == "running"
        for removed in (folder.path / "state.json", path):
            removed.unlink()
        assert state() == "damaged"


def test_an_ended_job_that_is_half_removed_is_damaged_and_not_started_again(store):
    index, folder = JobIndex(store), add_finished_job(store, 1)
    assert ids(index) == [folder.id]
    for name in ("finished", "state.json"):
        (folder.path / name).unlink()
    with pytest.raises(DTrainError, match="is damaged"):
        index.snapshot(folder.id)
    assert [entry.state for entry in index.newest_first()] == ["damaged"]
    assert not folder.follower_log.exists()
    index.handle(folder.id).delete()
    assert ids(index) == []


def test_a_store_that_could_not_be_listed_is_listed_again(store, monkeypatch):
    index, folder = JobIndex(store), add_finished_job(store, 1)
    os.utime(folder.path.parent, (1, 1))

    def refuse(path):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", refuse)
        with pytest.raises(DTrainError, match="can't be used"):
            ids(index)
    assert ids(index) == [folder.id]


@pytest.mark.parametrize("content", ["", "7", "[[1]]", '{"a": 1}'])
def test_a_damaged_index_is_rebuilt(store, content):
    folder = add_finished_job(store, 1)
    (store.home / "catalog.json").write_text(content)
    assert ids(JobIndex(store)) == [folder.id]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("state.json", {"started_at": "noon"}),
        ("state.json", {"ended_at": 1e99}),
        ("state.json", {"activity": {"a": 1}}),
        ("state.json", {"curves": [{"name": "loss", "points": [[0, "low"]]}]}),
        ("state.json", {"curves": [{"name": "loss", "points": [[0]]}]}),
        ("state.json", {"usage": {"node_hours": None}}),
        ("job.json", {"submitted_at": "noon"}),
        ("job.json", {"origin": {"folder": 7}}),
    ],
)
def test_a_value_of_the_wrong_kind_damages_only_its_job(store, name, change):
    good, bad = (add_finished_job(store, number) for number in (1, 2))
    (bad.path / name).write_text(json.dumps(json.loads((bad.path / name).read_text()) | change))
    page = JobService(JobIndex(store), "/").page(Query())
    assert {job["id"]: job["state"] for job in page["jobs"]} == {good.id: "succeeded", bad.id: "damaged"}
