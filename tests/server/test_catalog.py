import os
import shutil

import pytest

from jupyter_dtrain.jobs.catalog import Catalog
from jupyter_dtrain.jobs.folder import JobFolder
from tests.support.server import add_finished_job


def ids(catalog):
    return [entry.id for entry in catalog.newest_first()]


def test_a_later_process_reads_only_the_jobs_that_are_new(store, monkeypatch):
    folders = [add_finished_job(store, number) for number in range(60)]
    assert len(ids(Catalog(store))) == 60
    shutil.rmtree(folders.pop(3).path)
    folders.append(add_finished_job(store, 99))
    read, snapshot = [], JobFolder.snapshot
    monkeypatch.setattr(
        JobFolder, "snapshot", lambda self, **how: read.append(self.id) or snapshot(self, **how)
    )
    assert ids(Catalog(store)) == [each.id for each in reversed(folders)]
    assert read == [folders[-1].id]


def test_two_changes_at_one_time_are_both_seen(store):
    catalog, jobs = Catalog(store), add_finished_job(store, 1).path.parent
    moment = jobs.stat().st_mtime_ns
    assert len(ids(catalog)) == 1
    add_finished_job(store, 2)
    os.utime(jobs, ns=(moment, moment))
    assert len(ids(catalog)) == 2


@pytest.mark.parametrize("content", ["", "7", "[[1]]", '{"a": 1}'])
def test_a_damaged_catalog_is_made_again(store, content):
    folder = add_finished_job(store, 1)
    (store.home / "catalog.json").write_text(content)
    assert ids(Catalog(store)) == [folder.id]
