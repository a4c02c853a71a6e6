"""oci://, through Oracle's own SDK."""

import os
from pathlib import Path

import pytest

from jupyter_dtrain.storage import Location, StorageError, Transferred, download, schemes, upload
from jupyter_dtrain.storage.store import CHUNK
from tests.storage.test_errors import error_of
from tests.storage.test_transfers import ODD_NAMES, contents
from tests.support.jobs import write

pytestmark = pytest.mark.xdist_group("oci")


@pytest.fixture(scope="module")
def servers():
    """Overrides the fixture, so that the other stores' servers are not started."""
    return {}


@pytest.fixture(scope="module")
def _oci(tmp_path_factory):
    """Gives this module its own stand-in, since an earlier test's follower may still call a shared one."""
    from tests.standins.oci import Oci

    with Oci(tmp_path_factory.mktemp("oci")) as server:
        yield server


@pytest.fixture
def location(oracle):
    return Location(f"{oracle.uri}/{os.urandom(4).hex()}")


@pytest.fixture
def large(project):
    (project / "large").write_bytes(os.urandom(3 * CHUNK + 1))
    return project / "large"


@pytest.mark.parametrize("content", [b"", b"ends in\r", bytes(range(256))], ids=len)
def test_what_is_written_is_read(location, content):
    assert not location.exists()
    with pytest.raises(FileNotFoundError, match=location.uri):
        location.read()
    location.write(content)
    assert (location.exists(), location.read()) == (True, content)


def test_a_tree_with_odd_names_goes_there_and_back_and_only_changes_follow(location, oracle, monkeypatch):
    monkeypatch.setattr(oracle.storage, "page_size", 3)
    for name in ODD_NAMES:
        write(f"tree/{name}", "old")
    write("tree/empty", "")
    assert upload("tree", location) == download(location, "back") == Transferred(10, 0, 27)
    assert oracle.objects(location.key) == sorted(f"{location.key}/{name}" for name in [*ODD_NAMES, "empty"])
    write("tree/x", "new")
    assert upload("tree", location) == download(location, "back") == Transferred(1, 9, 3)
    assert contents("back") == contents("tree")


def test_a_folder_is_listed_and_removed_with_its_marks_and_without_its_siblings(location, oracle):
    for name in ("/", "/empty/", "/a/b", "-sibling/a"):
        oracle.put(location.key + name, "" if name.endswith("/") else "1")
    assert location.sizes() == {"a/b": 1}
    for _ in range(2):
        location.remove()
    assert oracle.objects(location.key) == [f"{location.key}-sibling/a"]


def test_a_large_file_goes_in_parts_and_is_recognised(location, large, oracle):
    assert [upload(large, location).copied, upload(large, location).copied] == [1, 0]
    assert "commit_multipart_upload" in dict(oracle.calls)
    assert [download(location, "back").copied, download(location, "back").copied] == [1, 0]
    assert Path("back").read_bytes() == large.read_bytes()
    large.write_bytes(large.read_bytes()[::-1])
    assert upload(large, location).copied == 1


def test_an_interrupted_upload_leaves_no_object_and_no_billed_parts(location, large, oracle):
    def give_up(size):
        if size:
            raise InterruptedError

    with pytest.raises((InterruptedError, StorageError)), location.connected() as store:
        store.put(location.bucket, location.key, large, give_up)
    assert (location.exists(), oracle.storage.uploads) == (False, {})


def test_parts_of_two_versions_are_never_mixed(location):
    location.write(b"first")
    entry = location.entry()
    assert schemes.store_of(location.uri).read_part(entry, 1, 3) == b"ir"
    location.write(b"later")
    with pytest.raises((StorageError, FileNotFoundError)), location.connected() as store:
        store.read_part(entry, 1, 3)


def test_no_such_bucket(oracle):
    location = Location(f"oci://absent@{oracle.namespace}/x")
    for call in (location.read, location.sizes, location.exists, lambda: location.write(b"1")):
        said, permanent = error_of(call)
        assert permanent and said.startswith("There is no bucket absent") and "oci os bucket create" in said


@pytest.mark.parametrize("kind", ["api_key", "security_token", "resource_principal"])
def test_each_kind_of_credentials(location, oracle, monkeypatch, kind):
    variables = {
        "security_token": {"OCI_CLI_PROFILE": "SESSION"},
        "resource_principal": oracle.identity.resource_principal(),
    }
    for name, value in {"OCI_CLI_AUTH": kind, **variables.get(kind, {})}.items():
        monkeypatch.setenv(name, value)
    location.write(b"1")
    assert oracle.calls == [("put_object", kind)]


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"OCI_CLI_PROFILE": "WRONG_KEY"}, "credentials"),
        ({"OCI_CLI_PROFILE": "EXPIRED", "OCI_CLI_AUTH": "security_token"}, "oci session"),
        ({"OCI_CLI_PROFILE": "ABSENT"}, "ABSENT"),
    ],
)
def test_bad_credentials(location, monkeypatch, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in error_of(location.sizes)[0]
