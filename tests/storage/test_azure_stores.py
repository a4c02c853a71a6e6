"""Blob containers and file shares, through Azure's own SDKs."""

import base64
import os
from pathlib import Path

import pytest

from jupyter_dtrain.storage import Location, NoBucket, StorageError, Transferred, download, upload
from jupyter_dtrain.storage.store import CHUNK
from tests.storage.test_transfers import contents
from tests.support.jobs import command, write

pytestmark = [pytest.mark.usefixtures("project", "azure_key"), pytest.mark.xdist_group("azure")]
ODD_NAMES = ["a b", "[x]", "hash#1", "100%25", "a&b=<c>", "what?sv=1", "плюс+é/深い", "{brace}"]


@pytest.fixture(autouse=True)
def pointed_at_servers():
    """Overrides the fixture, so that the other stores' servers are not started."""


@pytest.fixture(params=["az", "azfile"])
def scheme(request):
    return request.param


@pytest.fixture
def service(azure, scheme):
    return azure.blobs if scheme == "az" else azure.shares


@pytest.fixture
def folder(azure, service):
    """Returns the folder in which the stand-in keeps a new container or share."""
    return service.make(azure.account, f"sets-{os.urandom(4).hex()}")


@pytest.fixture
def location(azure, scheme, folder):
    return Location(f"{scheme}://{folder.name}@{azure.account}/deep/place")


def test_objects_are_written_listed_and_removed(location, folder):
    assert (location.exists(), location.sizes()) == (False, {})
    with pytest.raises(FileNotFoundError, match=location.uri):
        location.read()
    Location(f"{location}-sibling/a").write(b"no")
    written = {"empty": b"", "b/c": bytes(range(256)), **{f"many/{number}": b"1" for number in range(60)}}
    for name, content in written.items():
        (location / name).write(content)
    assert location.sizes() == {name: len(content) for name, content in written.items()}
    assert [(location / name).read() for name in ("b/c", "empty")] == [written["b/c"], b""]
    for _ in range(2):
        location.remove()
    assert (location.exists(), contents(folder)) == (False, {"deep/place-sibling/a": b"no"})


def test_a_tree_goes_there_and_back_and_only_changes_follow(location, folder, scheme):
    names = [name for name in ODD_NAMES if scheme == "az" or not set(name) & set("<?")]
    for name in names:
        write(f"tree/{name}", "old")
    assert (
        upload("tree", location) == download(location, "back") == Transferred(len(names), 0, 3 * len(names))
    )
    write("tree/a b", "new")
    assert upload("tree", location) == download(location, "back") == Transferred(1, len(names) - 1, 3)
    assert contents("back") == contents(folder / location.key) == contents("tree")


def test_a_large_file_goes_in_parts_or_not_at_all(location, folder):
    large, size = Path("large"), 2 * CHUNK + 1
    large.write_bytes(os.urandom(size))

    def give_up(sent):
        if sent:
            raise InterruptedError

    with pytest.raises((InterruptedError, StorageError)), location.connected() as store:
        store.put(location.bucket, location.key, large, give_up)
    assert contents(folder) == {}
    assert [upload(large, location), upload(large, location)] == [
        Transferred(1, 0, size),
        Transferred(0, 1, 0),
    ]
    assert [download(location, "back").copied, download(location, "back").copied] == [1, 0]
    assert Path("back").read_bytes() == large.read_bytes()


def test_parts_of_two_versions_are_never_mixed(location):
    location.write(b"first")
    entry = location.entry()
    location.write(b"second")
    with pytest.raises(StorageError, match="changed while"), location.connected() as store:
        store.read_part(entry, 0, 2)


def test_folders_that_a_mount_made_are_no_files(location, folder, azure):
    write(folder / location.key / "run/model.pt", "weights")
    (folder / location.key / "run/nothing").mkdir()
    assert download(location, "back").copied == 1
    assert contents("back") == {"run/model.pt": b"weights"}
    location.remove()
    assert (location.exists(), azure.leftovers("place/run")) == (False, [])


def test_each_way_to_sign_in(azure, service, scheme, folder, monkeypatch):
    write(folder / "a", "1")
    location = Location(f"{scheme}://{folder.name}/a")
    assert location.read() == b"1"
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "?" + service.sign(azure.account, folder.name))
    location.write(b"2")
    for name in ("ACCOUNT", "SAS_TOKEN", "BLOB_ENDPOINT", "FILE_ENDPOINT"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}")
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING",
        f"AccountName={azure.account};AccountKey={azure.keys[azure.account]};"
        f"BlobEndpoint={azure.blob_endpoint}/{azure.account};FileEndpoint={azure.file_endpoint}/{azure.account}",
    )
    assert location.read() == b"2"


def test_a_signature_of_no_known_account_is_sent_to_none(azure, service, scheme, folder, monkeypatch):
    write(folder / "a", "1")
    for name in ("ACCOUNT", "KEY"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", service.sign(azure.account, folder.name))
    with pytest.raises(StorageError, match="AZURE_STORAGE_ACCOUNT") as caught:
        Location(f"{scheme}://{folder.name}@{azure.account}/a").read()
    assert "<" not in str(caught.value)  # the XML of the reply


def test_a_refusal_names_its_cause_and_no_secret(azure, service, scheme, location, folder, monkeypatch):
    with pytest.raises(NoBucket, match="absent"):
        Location(f"{scheme}://absent@{azure.account}/a").read()

    def refusal(**variables):
        monkeypatch.delenv("AZURE_STORAGE_KEY", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
        with pytest.raises(StorageError) as caught:
            location.write(b"1")
        assert caught.value.permanent != ("have expired" in str(caught.value))  # those may be renewed
        assert not any(value[-20:] in str(caught.value) for value in variables.values())
        return str(caught.value)

    assert "Check the key" in refusal(KEY=base64.b64encode(b"another account's key").decode())
    assert "AZURE_STORAGE_KEY" in refusal(KEY="this is not base64")
    assert "have expired" in refusal(SAS_TOKEN=service.sign(azure.account, folder.name, seconds=-1))
    assert folder.name in refusal(SAS_TOKEN=service.sign(azure.account, folder.name, permissions="rl"))
    assert contents(folder) == {}


@pytest.mark.slow
def test_the_upload_command(location, folder):
    write("sets/a.txt", "store")
    assert command("upload", "sets", location.uri).stdout == f"Uploaded 1 file (5 B) to {location}.\n"
    assert contents(folder) == {"deep/place/a.txt": b"store"}
