"""URIs, single objects and listings."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from jupyter_dtrain import storage
from jupyter_dtrain.storage import Location, schemes


@pytest.mark.parametrize(
    ("uri", "said"),
    [
        ("ftp://host/x", "ftp:// is not a known kind of store. Write gs://BUCKET/PATH or s3://"),
        ("bucket/x", "is not in an object store"),
        ("gs:///x", "names no bucket"),
        ("s3://key:secret@bucket/x", "only letters, digits"),
    ],
)
def test_a_bad_uri_is_explained(uri, said):
    assert said in storage.problem_with(uri)
    assert "secret" not in storage.problem_with(uri)


def test_a_missing_driver_comes_with_its_install_command(monkeypatch):
    monkeypatch.setitem(schemes.SCHEMES, "xy", schemes.Scheme("xy.Store", "xyfs", ()))
    assert storage.problem_with("xy://bucket").endswith("Run: pip install xyfs")


def test_checking_and_joining_load_no_driver():
    code = (
        "import sys; from jupyter_dtrain.storage import *; import jupyter_dtrain.views.commands.transfer;"
        "print(problem_with('gs://b'), Location('s3://b/x/') / 'y', 'fsspec' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None s3://b/x/y False\n"


@pytest.mark.parametrize("content", [b"", b"text", b"ends in\r", bytes(range(256))])
def test_what_is_written_is_read(location, content):
    assert not location.exists()
    location.write(content)
    assert (location.exists(), location.read()) == (True, content)


def test_a_missing_object(location):
    with pytest.raises(FileNotFoundError, match=location.uri):
        location.read()
    with pytest.raises(FileNotFoundError):
        (location / "a").read()
    assert location.sizes() == {}


def test_a_listing_is_fresh_deep_and_of_that_folder_alone(location):
    Location(f"{location}-sibling/a").write(b"no")
    (location / "a").write(b"1")
    assert location.sizes() == {"a": 1}
    (location / "b/c").write(b"22")
    (location / "b").write(b"")  # a folder's mark, as Hadoop writes them
    assert location.sizes() == {"a": 1, "b/c": 2}
    assert [(location / name).read() for name in ("b/c", "a")] == [b"22", b"1"]
    assert location.exists()


def test_a_consoles_folder_marks_are_not_listed_but_are_removed():
    location = Location("s3://bucket/marked")
    with location.connected() as store:
        store.write("bucket", "marked/", b"")
        store.write("bucket", "marked/empty/", b"")
    assert location.sizes() == {}
    location.remove()
    assert not location.exists()


def test_a_listing_of_several_pages(monkeypatch):
    location = Location("s3://bucket/paged")
    for name in "abcde":
        (location / name).write(b"")
    with location.connected() as store:
        monkeypatch.setitem(store._fs.s3_additional_kwargs, "MaxKeys", 2)
    assert list(location.sizes()) == list("abcde")


def test_remove_takes_its_name_literally(location):
    for name in ("a*/x", "a*/y/z", "ab/x"):
        (location / name).write(b"1")
    for _ in range(2):
        (location / "a*").remove()
    assert location.sizes() == {"ab/x": 1}
    (location / "ab/x").remove()
    assert not location.exists()


def test_google_describes_a_bucket():
    info = Location("gs://bucket/x").bucket_info()
    assert (info["name"], info["location"]) == ("bucket", "US")


def test_openshifts_endpoint_variable(monkeypatch, servers):
    Location("s3://bucket/openshift").write(b"found")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_S3_ENDPOINT", servers["AWS_ENDPOINT_URL"])
    assert Location("s3://bucket/openshift").read() == b"found"
    monkeypatch.setenv("AWS_S3_ENDPOINT", "127.0.0.1:9000")
    assert schemes.store_of("s3://bucket")._fs.endpoint_url == "https://127.0.0.1:9000"


def test_a_kind_of_store_is_added_by_the_names_in_the_manual(monkeypatch):
    from jupyter_dtrain.storage.store import Store

    methods = dict.fromkeys(Store.__abstractmethods__, lambda self, bucket, key: f"{bucket} {key}".encode())
    module = SimpleNamespace(EchoStore=type("EchoStore", (Store,), methods))
    monkeypatch.setitem(sys.modules, "jupyter_dtrain.storage.echo", module)
    monkeypatch.setitem(schemes.SCHEMES, "echo", schemes.Scheme("echo.EchoStore", "json", ()))
    assert Location("echo://bucket/key").read() == b"bucket key"
