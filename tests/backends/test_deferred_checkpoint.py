"""A checkpoint that is left in --staging for a retry is downloaded, or reported, when the job ends."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from jupyter_dtrain.backends import AttemptPaths
from jupyter_dtrain.backends.downloader import OutputDownloader, fetch_deferred
from jupyter_dtrain.backends.staging import Staging
from jupyter_dtrain.client.job_handle import JobHandle
from jupyter_dtrain.errors import DTrainError, Refused
from jupyter_dtrain.runtime.checkpoints.records import CheckpointPart, FileEntry, digest_of, entries_in
from jupyter_dtrain.runtime.checkpoints.restoring import hand_back_uncommitted, lay_out, restore
from jupyter_dtrain.runtime.output.store import PathStore
from jupyter_dtrain.runtime.protocol.events import EventReader
from jupyter_dtrain.snapshot import State
from jupyter_dtrain.storage import StorageError
from tests.support.jobs import write


@pytest.fixture
def paths(tmp_path):
    names = ("bundle", "launch.json", "out", "private", "cache")
    return AttemptPaths("job-2", *(tmp_path / name for name in names), 1)


@pytest.fixture
def staged(tmp_path, paths):
    """Returns the store of a first attempt that has committed "old", and whose download was deferred."""
    store = Staging(str(tmp_path / "staging"), "job").out
    commit(store, 0, "old")
    OutputDownloader(store, paths.out).fetch_files(store)
    return store


def commit(store, attempt, text, name="1.json", **fields):
    folder = store.path / f"checkpoints/{attempt}-0"
    write(draft := folder / "files/draft", text)
    draft.rename(draft.with_name(digest := digest_of(draft)))
    entries = {"weights": FileEntry(digest, len(text), 0, 0o644, "", 0)}
    (folder / name).write_bytes(CheckpointPart(1, entries, {}, [], [0], **fields).to_json())


def downloaded(paths):
    return sorted(map(Path.read_text, paths.out.glob("checkpoints/*/files/*")))


def warnings_of(paths):
    return [event["text"] for event in EventReader(paths.out).read()]


def test_the_next_attempt_gets_a_reference_and_the_job_ends_with_the_files(staged, paths, tmp_path):
    assert restore(paths.out, paths.bundle / "checkpoints", job_id="job")
    assert list(entries_in(paths.bundle / "checkpoints")) == ["weights"] and downloaded(paths) == []
    [key] = Staging(str(tmp_path / "staging"), paths.id).reference_checkpoint(paths).values()
    assert (tmp_path / "staging/dtrain" / key).read_text() == "old"

    fetch_deferred(paths)
    lay_out(paths.out, tmp_path / "by node", tmp_path / "tree")
    assert (tmp_path / "tree/checkpoints/weights").read_text() == "old"


def test_a_checkpoint_that_was_replaced_is_never_downloaded(staged, paths, tmp_path):
    commit(later := PathStore(tmp_path / "later"), 1, "new")
    OutputDownloader(later, paths.out).fetch_files(later)
    fetch_deferred(paths)
    assert downloaded(paths) == ["new"]


def test_uncommitted_files_are_not_deferred(staged, paths, tmp_path):
    commit(staged, 0, "half", "last.json", ending="doubtful")
    OutputDownloader(staged, paths.out).fetch_files(staged)
    hand_back_uncommitted(paths.out, tmp_path / "left")
    assert (tmp_path / "left/0/output/checkpoints/weights").read_text() == "half"
    assert downloaded(paths) == ["half"]


def test_what_staging_lacks_is_downloaded_from_the_head(paths, tmp_path):
    commit(head := PathStore(tmp_path / "head"), 0, "old")
    OutputDownloader(head, paths.out).fetch_files(PathStore(tmp_path / "staging"))
    assert downloaded(paths) == ["old"]


def test_a_checkpoint_that_was_removed_from_staging_is_reported(staged, paths, tmp_path):
    assert restore(paths.out, paths.bundle / "checkpoints", job_id="job")
    shutil.rmtree(staged.path)
    with pytest.raises(Refused, match="removed from staging"):
        Staging(str(tmp_path / "staging"), paths.id).reference_checkpoint(paths)
    fetch_deferred(paths)
    assert warnings_of(paths) == [f"The last checkpoint has been removed from {staged}/checkpoints."]


DENIED, UNREACHABLE = StorageError("No access."), StorageError("No access.", permanent=False)
FULL = OSError(errno.ENOSPC, "No space left on device")


def fail_downloads(monkeypatch, error):
    class FailingStore(PathStore):
        def download_all(self, *_):
            raise error

    monkeypatch.setattr("jupyter_dtrain.backends.downloader.open_store", FailingStore)


def cancel(paths):
    folder, running = SimpleNamespace(paths=paths, request_cancel=lambda: None), State.RUNNING
    handle = SimpleNamespace(folder=folder, snapshot=lambda figures: SimpleNamespace(state=running))
    assert JobHandle.request_cancel(handle)


@pytest.mark.parametrize("error", [DENIED, UNREACHABLE, FULL])
def test_even_a_cancelled_job_waits_for_a_download_that_fails(staged, paths, monkeypatch, error):
    cancel(paths)
    expected = "^No access.$" if error is UNREACHABLE else "dtrain cancel job$"
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(DTrainError, match=expected):
            fail_downloads(patch, error)
            fetch_deferred(paths)
    fetch_deferred(paths)
    assert downloaded(paths) == ["old"] and warnings_of(paths) == []


def test_only_a_cancel_after_a_lasting_error_gives_up(staged, paths, monkeypatch):
    for error in (UNREACHABLE, DENIED):
        fail_downloads(monkeypatch, error)
        with pytest.raises(DTrainError):
            fetch_deferred(paths)
        cancel(paths)
    fetch_deferred(paths)
    [warning] = warnings_of(paths)
    assert f"is only in {staged}/checkpoints. No access." in warning


@pytest.mark.parametrize("is_deleted", [False, True])
def test_deleting_a_job_spares_one_of_format_1_that_it_resumed(staged, paths, tmp_path, is_deleted):
    assert restore(paths.out, paths.bundle / "checkpoints", job_id="job")
    old, new = (Staging(str(tmp_path / "staging"), name) for name in ("job", paths.id))
    new.reference_checkpoint(paths)
    if is_deleted:
        old.remove()
    else:
        old.out.remove()
        (old.job / "depot/000000.parcel").write(b"1")
    new.remove()
    assert list(new.shared.sizes()) == ([] if is_deleted else ["jobs/job/depot/000000.parcel"])
