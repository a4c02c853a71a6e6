"""Checkpoints on their way: through the relay to a cluster's head, and into a bundle."""

import hashlib
from concurrent.futures import Future

import pytest

from jupyter_dtrain.runtime.checkpoints.records import CheckpointPart, FileEntry, read_index, unpack
from jupyter_dtrain.runtime.checkpoints.restoring import lay_out, restore
from jupyter_dtrain.runtime.cluster import node_ops
from jupyter_dtrain.runtime.cluster.controller import RelayReceiver
from jupyter_dtrain.runtime.output.relay import RelayStore
from jupyter_dtrain.runtime.output.uploader import OutputUploader
from jupyter_dtrain.runtime.system.files import files_under
from jupyter_dtrain.runtime.system.processes import in_background


def write_part(out, generation, content, name="last", nodes=(0,), link=None):
    folder, digest = out / "checkpoints" / "0-0", hashlib.sha256(content).hexdigest()
    (folder / "files").mkdir(parents=True, exist_ok=True)
    (folder / "files" / digest).write_bytes(content)
    links = {link: FileEntry("", 0, 0, 0, "..", 0)} if link else {}
    entries = {**links, name: FileEntry(digest, len(content), 0, 0o644, "", 0)}
    (folder / f"{generation}.json").write_bytes(
        CheckpointPart(generation, entries, {}, [], list(nodes)).to_json()
    )
    return folder / "files" / digest


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: write_part(out, 10, b"new").unlink(),
        lambda out: write_part(out, 10, b"new").write_bytes(b"n"),
        lambda out: write_part(out, 10, b"new").write_bytes(b"bad"),
        lambda out: write_part(out, 10, b"new", nodes=(0, 1)),
        lambda out: write_part(out, 10, b"new", name="../escaped"),
        lambda out: write_part(out, 10, b"new", name=str(out / "escaped")),
        lambda out: write_part(out, 10, b"new", name="up/escaped", link="up"),
        lambda out: (out / "checkpoints/0-0/10.json").write_text('{"time": 1'),
    ],
)
def test_a_generation_that_is_not_whole_is_passed_over(spoil, tmp_path):
    write_part(tmp_path / "out", 9, b"old")
    spoil(tmp_path / "out")
    for _ in range(2):
        assert restore(tmp_path / "out", tmp_path / "packed")
        assert read_index(tmp_path / "packed").time == 9
    assert restore(tmp_path / "nothing", tmp_path / "again", tmp_path / "packed")
    unpack(tmp_path / "again", tmp_path / "folder")
    assert [(path.name, path.read_text()) for path in files_under(tmp_path / "folder")] == [("last", "old")]


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_librarys_checkpoint_is_an_artifact_only_if_its_original_was_lost(tmp_path, has_arrived):
    out, tree = tmp_path / "out", tmp_path / "tree"
    write_part(out, 9, b"weights", name=".trainings/0-ab12/files/0/checkpoint-4/model")
    if has_arrived:
        (out / "artifacts/0/work/out/checkpoint-4").mkdir(parents=True)
        (out / "artifacts/0/work/out/checkpoint-4/model").write_bytes(b"weights")
    lay_out(out, out / "artifacts", tree)
    names = [str(path.relative_to(tree)) for path in files_under(tree)]
    assert names == ([] if has_arrived else ["checkpoints/training-1/checkpoint-4/model"])


def test_the_head_keeps_only_what_is_current_and_a_commit_waits_until_it_is_safe(tmp_path, monkeypatch):
    monkeypatch.setenv("DTRAIN_SCRATCH", str(tmp_path))
    monkeypatch.setattr(node_ops, "_REPORT_BYTES", 4)
    out, head, copied = tmp_path / "node" / "out", tmp_path / "head", Future()
    uploader = OutputUploader(out, RelayStore(tmp_path / "node" / node_ops.RELAY), 0, 1)
    receiver = RelayReceiver(head, lambda name: copied if name.endswith(".json") else None)

    def relay_until(condition):
        while not condition():
            chunks, _ = node_ops.report("node", [], receiver.take_confirmed(), receiver.received, 0.01)
            receiver.receive(chunks)

    old = write_part(out, 1, b"old")
    head.mkdir()
    (tmp_path / "node" / "lease").touch()
    commit = in_background(uploader.send_checkpoints)
    relay_until((head / "checkpoints/0-0/1.json").exists)
    assert receiver.take_confirmed() == [] and commit.is_alive()
    copied.set_result(None)
    relay_until(lambda: not commit.is_alive())

    old.unlink()
    (out / "checkpoints/0-0/1.json").unlink()
    new = write_part(out, 2, b"the new one")
    commit = in_background(uploader.send_checkpoints)
    relay_until(lambda: not commit.is_alive())
    assert sorted(path.name for path in files_under(head)) == sorted(["2.json", new.name])
    assert (head / new.relative_to(out)).read_bytes() == b"the new one"
    assert not any(files_under(tmp_path / "node" / node_ops.RELAY))
