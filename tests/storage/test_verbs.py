"""`upload` and `download URI`."""

import socket
from pathlib import Path

import psutil
import pytest

from jupyter_dtrain.storage import Location
from tests.support.jobs import command, write

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.slow
def test_a_folder_there_and_back(location):
    write("sets/a.txt", "store")
    assert (
        command("upload", "sets", f"{location}/sets").stdout == f"Uploaded 1 file (5 B) to {location}/sets.\n"
    )
    write("sets/a.txt", "users")
    assert command("download", f"{location}/sets").stdout.splitlines() == [
        "sets/a.txt is taken, so the store's file is sets/a.new.txt.",
        "Downloaded 1 file (5 B) to sets.",
    ]
    assert Path("sets/a.txt").read_text() == "users"


@pytest.mark.slow
def test_one_file_keeps_its_name_and_the_kernel_loads_no_driver(kernel):
    write("a.txt", "1")
    assert "to s3://bucket/one/a.txt." in kernel.run("%dtrain upload a.txt s3://bucket/one/").stdout
    kernel.run("%dtrain download s3://bucket/one/a.txt --to back")
    assert Path("back/a.txt").read_text() == Location("s3://bucket/one/a.txt").read().decode() == "1"
    assert "There is no bucket absent" in kernel.error_of("%dtrain upload a.txt s3://absent")
    assert kernel.value("'fsspec' in __import__('sys').modules") is False


@pytest.mark.slow
def test_an_interrupt_ends_the_helper(start_kernel, monkeypatch):
    write("a.txt", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        kernel = start_kernel()
        process = psutil.Process(kernel.value("__import__('os').getpid()"))
        cell = kernel.start("%dtrain upload a.txt s3://bucket/a")
        with silent.accept()[0]:
            kernel.interrupt()
            kernel.read_until(lambda: cell.done)
    assert "Stopped. Run it again" in cell.error
    assert process.children() == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["upload", "."], ["Give a path and a URI"]),
        (["upload", "gone", "ftp://x"], ["There is no gone", "ftp:// is not"]),
        (["download", "gs://", "here"], ["names no bucket", "Use --to DIR"]),
    ],
)
def test_mistakes(words, said):
    done = command(*words, check=False)
    assert done.returncode == 2
    assert all(part in done.stderr for part in said), done.stderr
