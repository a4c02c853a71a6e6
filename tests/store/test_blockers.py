"""A snapshot's `blocker`, which must not depend on the wording of its activity."""

import dataclasses
import json

import pytest

from jupyter_dtrain import DTrainError
from jupyter_dtrain.client.job_handle import JobHandle
from jupyter_dtrain.context import Origin
from jupyter_dtrain.follower.supervisor import FollowerSupervisor
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from jupyter_dtrain.snapshot import Blocker
from jupyter_dtrain.store.record import Record


@pytest.fixture
def folder(store):
    record = Record("abcdefgh", "job", 1, Origin(""), "", "local", "", {}, {}, "none", "1 node")
    with store.draft(record.id) as draft:
        draft.create(record, Launch(record.id, "none", (Node(),)))
        return store.publish(draft)


@pytest.mark.parametrize(
    ("activity", "blocker"),
    [
        ("needs HUB_TOKEN, key", Blocker.MISSING_SECRET),
        ("lost contact: timed out", Blocker.LOST_CONTACT),
        ("waiting for the machine that submitted it to start attempt 2", Blocker.AWAITING_SUBMITTER),
        ("needs attention", None),
        ("1 of 2 nodes up", None),
    ],
)
def test_a_stored_snapshot_with_only_the_text_has_the_same_blocker(folder, activity, blocker):
    folder.save(dataclasses.replace(folder.snapshot(), activity=activity))
    saved = json.loads((path := folder.path / "state.json").read_text())
    del saved["blocker"]
    path.write_text(json.dumps(saved))
    assert (folder.snapshot().activity, folder.snapshot().blocker) == (activity, blocker)


def test_a_backends_wording_is_not_taken_for_a_missing_secret(store, folder, monkeypatch):
    folder.save(dataclasses.replace(folder.snapshot(), activity="needs more quota"))
    monkeypatch.setattr(FollowerSupervisor, "failure", "no disk")
    with folder.follower_lock(), pytest.raises(DTrainError, match="can't be followed: no disk"):
        JobHandle(store, folder).await_end()
