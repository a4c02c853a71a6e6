"""A job's files are kept up in a mounted store while it runs."""

import json
import shutil
import time
from pathlib import Path

from jupyter_dtrain.runtime.output import store
from jupyter_dtrain.runtime.output.uploader import OutputUploader
from jupyter_dtrain.runtime.protocol.agent_args import Sync
from jupyter_dtrain.runtime.setup.workspace import Workspace
from jupyter_dtrain.runtime.system.files import files_under


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in files_under(folder)}


def await_tree(folder, wanted):
    limit = time.monotonic() + 30
    while time.monotonic() < limit:
        try:
            if tree(folder) == wanted:
                return
        except FileNotFoundError:  # removed between the listing and the read
            continue
        time.sleep(0.01)
    assert tree(folder) == wanted


def test_files_follow_the_job_and_are_sent_once(tmp_path, monkeypatch):
    bundle, out, staged, users = (tmp_path / name for name in ("bundle", "out", "staged", "users"))
    (bundle / "files").mkdir(parents=True)
    (bundle / "files" / "shipped.py").write_text("pass")
    (bundle / "manifest.json").write_text(json.dumps({"env": {}, "cwd": ".", "path": [], "folders": []}))
    (users / "node-1").mkdir(parents=True)
    (users / "node-1" / "theirs").write_text("kept")
    workspace = Workspace(bundle, tmp_path / "node")
    workspace.create()
    uploader = OutputUploader(out, store.PathStore(staged, mounted=True), 1, 1, Sync(0.01, users))
    uploader.start_syncing(workspace.written)

    (workspace.output / "epoch-1").mkdir()
    (workspace.output / "epoch-1" / "weights").write_text("1")
    (workspace.cwd / "notes").write_text("a")
    await_tree(users / "node-1", {"theirs": "kept", "epoch-1/weights": "1", "notes": "a"})
    shutil.rmtree(workspace.output / "epoch-1")
    (workspace.cwd / "notes").write_text("ab")
    await_tree(users / "node-1", {"theirs": "kept", "notes": "ab"})
    (workspace.cwd / "mark").touch()  # a round that sees this has also seen the notes whole
    await_tree(users / "node-1", {"theirs": "kept", "notes": "ab", "mark": ""})
    (workspace.cwd / "mark").unlink()

    uploader.stop_syncing()
    (workspace.output / "epoch-1").write_text("now a file")
    sent, copy = [], shutil.copyfile
    monkeypatch.setattr(
        store.shutil, "copyfile", lambda old, new: sent.append(Path(new).name) or copy(old, new)
    )
    workspace.collect(out / "artifacts" / "1")
    uploader.send_files()
    assert tree(staged / "artifacts" / "1") == {"output/epoch-1": "now a file", "work/notes": "ab"}
    assert tree(users / "node-1") == {"theirs": "kept", "epoch-1": "now a file", "notes": "ab"}
    assert sent == ["epoch-1", "epoch-1"]
