"""Checkpoints on their way: through a steward's safe, and into a bundle."""

import hashlib

import pytest

from jupyter_dtrain.runtime.checkpoints.packing import unpack
from jupyter_dtrain.runtime.checkpoints.records import CheckpointPart, FileEntry, read_index
from jupyter_dtrain.runtime.checkpoints.restoring import restore
from jupyter_dtrain.runtime.cluster import node_ops
from jupyter_dtrain.runtime.cluster.checkpoint_cache import CheckpointCache
from jupyter_dtrain.runtime.system.files import files_under


def seal(out, generation, content, name="last", nodes=(0,), link=None):
    shelf, digest = out / "checkpoints" / "0-0", hashlib.sha256(content).hexdigest()
    (shelf / "files").mkdir(parents=True, exist_ok=True)
    (shelf / "files" / digest).write_bytes(content)
    links = {link: FileEntry("", 0, 0, 0, "..", 0)} if link else {}
    entries = {**links, name: FileEntry(digest, len(content), 0, 0o644, "", 0)}
    (shelf / f"{generation}.json").write_bytes(
        CheckpointPart(generation, entries, {}, [], list(nodes)).to_json()
    )
    return shelf / "files" / digest


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: seal(out, 10, b"new").unlink(),
        lambda out: seal(out, 10, b"new").write_bytes(b"n"),
        lambda out: seal(out, 10, b"new").write_bytes(b"bad"),
        lambda out: seal(out, 10, b"new", nodes=(0, 1)),
        lambda out: seal(out, 10, b"new", name="../escaped"),
        lambda out: seal(out, 10, b"new", name=str(out / "escaped")),
        lambda out: seal(out, 10, b"new", name="up/escaped", link="up"),
        lambda out: (out / "checkpoints/0-0/10.json").write_text('{"time": 1'),
    ],
)
def test_a_generation_that_is_not_whole_is_passed_over(spoil, tmp_path):
    seal(tmp_path / "out", 9, b"old")
    spoil(tmp_path / "out")
    for _ in range(2):
        assert restore(tmp_path / "out", tmp_path / "packed")
        assert read_index(tmp_path / "packed").time == 9
    assert restore(tmp_path / "nothing", tmp_path / "again", tmp_path / "packed")
    unpack(tmp_path / "again", tmp_path / "folder")
    assert [(path.name, path.read_text()) for path in files_under(tmp_path / "folder")] == [("last", "old")]


def test_a_steward_keeps_and_hands_over_only_what_is_current(tmp_path, monkeypatch):
    monkeypatch.setenv("DTRAIN_SCRATCH", str(tmp_path))
    out, safe = tmp_path / "node" / "out", CheckpointCache(tmp_path / "depot")
    old = seal(out, 1, b"old")
    (tmp_path / "node" / "lease").touch()
    slices, _ = node_ops.report("node", {})
    assert safe.keep(slices) == [] and not (out / "receipts").exists()
    sent = {path: len(data) for path, *_, data in slices}
    node_ops.report("node", sent)
    assert (out / "receipts" / "1.json").exists()

    old.unlink()
    (out / "checkpoints/0-0/1.json").unlink()
    new = seal(out, 2, b"the new one")
    safe.keep(node_ops.report("node", sent)[0])
    assert sorted(path.name for path in files_under(tmp_path / "depot")) == sorted(["2.json", new.name])
    handed = [each for parcel in safe.hand_over(4) for each in parcel]
    assert b"".join(data for path, *_, data in handed if new.name in path) == b"the new one"
    assert not any(files_under(tmp_path / "depot"))
