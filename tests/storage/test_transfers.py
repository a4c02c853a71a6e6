"""Files and trees, up and down, and the cache."""

import dataclasses
import os
from pathlib import Path

import pytest

from jupyter_dtrain.storage import Location, StorageError, Transferred, download, schemes, upload
from jupyter_dtrain.storage.cache import cached
from jupyter_dtrain.storage.store import CHUNK
from tests.support.jobs import write

pytestmark = pytest.mark.usefixtures("project")
ODD_NAMES = ["a b", "star*", "[x]", "x", "hash#1", "what?generation=1", "100%25", "плюс+é/深い", "{brace}"]


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.fixture
def large(project):
    (project / "large").write_bytes(os.urandom(2 * CHUNK + 1))
    return project / "large"


@pytest.fixture
def driver(location):
    return schemes.store_of(location.uri)


def test_a_tree_with_odd_names_goes_there_and_back(location):
    for name in ODD_NAMES:
        write(f"tree/{name}", name)
    write("tree/empty", "")
    size, seen = sum(len(name.encode()) for name in ODD_NAMES), []
    assert upload("tree", location, lambda *told: seen.append(told)) == Transferred(10, 0, size)
    assert seen[-1] == (size, size)
    assert set(location.sizes()) == {*ODD_NAMES, "empty"}
    assert download(location, "back") == Transferred(10, 0, size)
    assert contents("back") == contents("tree")


def test_only_what_differs_is_copied_even_at_the_same_size(location):
    for name in "abc":
        write(f"tree/{name}", "old")
    upload("tree", location)
    download(location, "back")
    write("tree/b", "new")
    assert upload("tree", location) == Transferred(1, 2, 3)
    assert download(location, "back") == Transferred(1, 2, 3)
    assert contents("back") == {"a": b"old", "b": b"new", "c": b"old"}


def test_a_large_file_goes_in_parts(location, large):
    size = large.stat().st_size
    assert [upload(large, location), upload(large, location)] == [
        Transferred(1, 0, size),
        Transferred(0, 1, 0),
    ]
    assert [download(location, "back").copied, download(location, "back").copied] == [1, 0]
    assert Path("back").read_bytes() == large.read_bytes()
    large.write_bytes(large.read_bytes()[::-1])
    assert upload(large, location).copied == 1


def test_another_tools_multipart_upload_is_recognised(large):
    location = Location("s3://bucket/foreign")
    schemes.store_of(location.uri)._fs.put_file(str(large), "bucket/foreign", chunksize=6 << 20)
    assert upload(large, location).skipped == 1
    large.write_bytes(large.read_bytes()[::-1])
    assert upload(large, location).skipped == 0


def test_a_composed_object_is_recognised_by_its_crc():
    location = Location("gs://bucket/composed")
    location.write(b"123456789")
    entry = dataclasses.replace(location.entry(), checksum="crc32c:4waSgw==")  # the standard's check value
    assert location.has_content_of(write("same", "123456789"), entry)
    assert not location.has_content_of(write("other", "123456780"), entry)


def interrupt(done, total):
    raise KeyboardInterrupt


def test_an_interrupted_upload_leaves_no_object(location, large, driver):
    with pytest.raises(KeyboardInterrupt):
        upload(large, location / "whole", interrupt)
    assert location.sizes() in ({}, {"whole": large.stat().st_size})

    def give_up(size):
        if size:
            raise InterruptedError

    with pytest.raises((InterruptedError, StorageError)), location.connected():  # the emulator can't cancel
        driver.put(location.bucket, f"{location.key}/half", large, give_up)
    assert not (location / "half").exists()


def test_a_broken_download_leaves_no_file_and_can_be_repeated(location, large, driver, monkeypatch):
    upload(large, location / "large")
    read_part = driver.read_part

    def flaky(entry, start, end):
        if start:
            raise TimeoutError
        return read_part(entry, start, end)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="can't be reached"):
        patch.setattr(driver, "read_part", flaky)
        download(location, "back")
    assert os.listdir("back") == []
    assert download(location, "back").copied == 1


def test_parts_of_two_versions_are_never_mixed():
    location = Location("s3://bucket/rewritten")
    location.write(b"first")
    entry = location.entry()
    location.write(b"later")
    with pytest.raises(StorageError, match="changed while"), location.connected() as store:
        store.read_part(entry, 0, 2)


def test_no_name_leads_out_of_the_target(project):
    location = Location("s3://bucket/dots")
    for name in ("../up", "/rooted", "a/../../b"):
        (location / name).write(b"1")
    download(location, "in/here")
    assert set(contents(project)) == {"in/here/_parent/up", "in/here/rooted", "in/here/a/_parent/_parent/b"}


def test_objects_that_need_one_path_are_refused():
    location = Location("s3://bucket/clash")
    for name in ("a", "a/b"):
        (location / name).write(b"1")
    with pytest.raises(StorageError, match="clash/a and clash/a/b need the same path"):
        download(location, "back")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_without_overwrite_a_differing_file_stays(location, driver, monkeypatch, has_checksums):
    if not has_checksums:
        monkeypatch.setattr(driver, "has_content_of", lambda entry, file: False)
    (location / "a.txt").write(b"store")
    write("back/a.txt", "users")
    beside = {"back/a.txt": "back/a.new.txt"}
    assert download(location, "back", overwrite=False) == Transferred(1, 0, 5, beside)
    assert download(location, "back", overwrite=False) == Transferred(0, 1, 0, beside)
    assert contents("back") == {"a.txt": b"users", "a.new.txt": b"store"}


def test_links_are_followed_but_not_in_circles(location):
    write("elsewhere/a", "1")
    write("tree/b", "2")
    Path("tree/linked").symlink_to("../elsewhere")
    Path("tree/loop").symlink_to(".")
    upload("tree", location)
    assert location.sizes() == {"b": 1, "linked/a": 1}


def test_mistakes(location):
    with pytest.raises(StorageError, match="gone can't be read"):
        upload("gone", location)
    with pytest.raises(StorageError, match="There is nothing at"):
        download(location, "back")
    (location / "a").write(b"1")
    with pytest.raises(StorageError, match="can't be copied to file"):
        download(location, write("file", ""))


def test_the_cache_follows_the_store_and_fetches_only_what_changed(location, project, driver, monkeypatch):
    fetched, read = [], driver.read
    monkeypatch.setattr(driver, "read", lambda bucket, key: fetched.append(key[-1]) or read(bucket, key))

    def copy():
        fetched.clear()
        with cached(location, project / "cache") as folder:
            return contents(folder), sorted(fetched)

    for name in ("a", "b", "gone/c"):
        (location / name).write(b"1")
    first, _ = copy()
    assert copy() == (first, [])
    (location / "b").write(b"2")
    (location / "gone").remove()
    assert copy() == ({"a": b"1", "b": b"2"}, ["b"])
    next(project.glob("cache/**/a")).write_text("spoilt")
    assert copy() == ({"a": b"1", "b": b"2"}, ["a"])
