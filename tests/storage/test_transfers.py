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
def driver(place):
    return schemes.store_of(place.uri)


def test_a_tree_with_odd_names_goes_there_and_back(place):
    for name in ODD_NAMES:
        write(f"tree/{name}", name)
    write("tree/empty", "")
    size, seen = sum(len(name.encode()) for name in ODD_NAMES), []
    assert upload("tree", place, lambda *told: seen.append(told)) == Transferred(10, 0, size)
    assert seen[-1] == (size, size)
    assert set(place.sizes()) == {*ODD_NAMES, "empty"}
    assert download(place, "back") == Transferred(10, 0, size)
    assert contents("back") == contents("tree")


def test_only_what_differs_is_copied_even_at_the_same_size(place):
    for name in "abc":
        write(f"tree/{name}", "old")
    upload("tree", place)
    download(place, "back")
    write("tree/b", "new")
    assert upload("tree", place) == Transferred(1, 2, 3)
    assert download(place, "back") == Transferred(1, 2, 3)
    assert contents("back") == {"a": b"old", "b": b"new", "c": b"old"}


def test_a_large_file_goes_in_parts(place, large):
    size = large.stat().st_size
    assert [upload(large, place), upload(large, place)] == [Transferred(1, 0, size), Transferred(0, 1, 0)]
    assert [download(place, "back").copied, download(place, "back").copied] == [1, 0]
    assert Path("back").read_bytes() == large.read_bytes()
    large.write_bytes(large.read_bytes()[::-1])
    assert upload(large, place).copied == 1


def test_another_tools_multipart_upload_is_recognised(large):
    place = Location("s3://bucket/foreign")
    schemes.store_of(place.uri)._fs.put_file(str(large), "bucket/foreign", chunksize=6 << 20)
    assert upload(large, place).skipped == 1
    large.write_bytes(large.read_bytes()[::-1])
    assert upload(large, place).skipped == 0


def test_a_composed_object_is_recognised_by_its_crc():
    place = Location("gs://bucket/composed")
    place.write(b"123456789")
    entry = dataclasses.replace(place.entry(), checksum="crc32c:4waSgw==")  # the standard's check value
    assert place.has_content_of(write("same", "123456789"), entry)
    assert not place.has_content_of(write("other", "123456780"), entry)


def interrupt(done, total):
    raise KeyboardInterrupt


def test_an_interrupted_upload_leaves_no_object(place, large, driver):
    with pytest.raises(KeyboardInterrupt):
        upload(large, place / "whole", interrupt)
    assert place.sizes() in ({}, {"whole": large.stat().st_size})

    def give_up(size):
        if size:
            raise InterruptedError

    with pytest.raises((InterruptedError, StorageError)), place.connected():  # the emulator can't cancel
        driver.put(place.bucket, f"{place.key}/half", large, give_up)
    assert not (place / "half").exists()


def test_a_broken_download_leaves_no_file_and_can_be_repeated(place, large, driver, monkeypatch):
    upload(large, place / "large")
    read_part = driver.read_part

    def flaky(entry, start, end):
        if start:
            raise TimeoutError
        return read_part(entry, start, end)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="can't be reached"):
        patch.setattr(driver, "read_part", flaky)
        download(place, "back")
    assert os.listdir("back") == []
    assert download(place, "back").copied == 1


def test_parts_of_two_versions_are_never_mixed():
    place = Location("s3://bucket/rewritten")
    place.write(b"first")
    entry = place.entry()
    place.write(b"later")
    with pytest.raises(StorageError, match="changed while"), place.connected() as store:
        store.read_part(entry, 0, 2)


def test_no_name_leads_out_of_the_target(project):
    place = Location("s3://bucket/dots")
    for name in ("../up", "/rooted", "a/../../b"):
        (place / name).write(b"1")
    download(place, "in/here")
    assert set(contents(project)) == {"in/here/_parent/up", "in/here/rooted", "in/here/a/_parent/_parent/b"}


def test_objects_that_need_one_path_are_refused():
    place = Location("s3://bucket/clash")
    for name in ("a", "a/b"):
        (place / name).write(b"1")
    with pytest.raises(StorageError, match="clash/a and clash/a/b need the same path"):
        download(place, "back")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_without_overwrite_a_differing_file_stays(place, driver, monkeypatch, has_checksums):
    if not has_checksums:
        monkeypatch.setattr(driver, "has_content_of", lambda entry, file: False)
    (place / "a.txt").write(b"store")
    write("back/a.txt", "users")
    beside = {"back/a.txt": "back/a.new.txt"}
    assert download(place, "back", overwrite=False) == Transferred(1, 0, 5, beside)
    assert download(place, "back", overwrite=False) == Transferred(0, 1, 0, beside)
    assert contents("back") == {"a.txt": b"users", "a.new.txt": b"store"}


def test_links_are_followed_but_not_in_circles(place):
    write("elsewhere/a", "1")
    write("tree/b", "2")
    Path("tree/linked").symlink_to("../elsewhere")
    Path("tree/loop").symlink_to(".")
    upload("tree", place)
    assert place.sizes() == {"b": 1, "linked/a": 1}


def test_mistakes(place):
    with pytest.raises(StorageError, match="gone can't be read"):
        upload("gone", place)
    with pytest.raises(StorageError, match="There is nothing at"):
        download(place, "back")
    (place / "a").write(b"1")
    with pytest.raises(StorageError, match="can't be copied to file"):
        download(place, write("file", ""))


def test_the_cache_follows_the_store_and_fetches_only_what_changed(place, project, driver, monkeypatch):
    fetched, read = [], driver.read
    monkeypatch.setattr(driver, "read", lambda bucket, key: fetched.append(key[-1]) or read(bucket, key))

    def copy():
        fetched.clear()
        with cached(place, project / "cache") as folder:
            return contents(folder), sorted(fetched)

    for name in ("a", "b", "gone/c"):
        (place / name).write(b"1")
    first, _ = copy()
    assert copy() == (first, [])
    (place / "b").write(b"2")
    (place / "gone").remove()
    assert copy() == ({"a": b"1", "b": b"2"}, ["b"])
    next(project.glob("cache/**/a")).write_text("spoilt")
    assert copy() == ({"a": b"1", "b": b"2"}, ["a"])
