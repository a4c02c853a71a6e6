"""Each failure says its cause and its fix, and whether trying again can help."""

import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from jupyter_dtrain.storage import Location, StorageError, schemes

ENDPOINTS = ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL")


@pytest.fixture
def answer_with(monkeypatch):
    """Points both drivers at a server that gives one answer to everything."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = self.server.answer
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ENDPOINTS:
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        yield lambda *answer: setattr(server, "answer", answer)
        server.shutdown()


def error_of(call):
    with pytest.raises(StorageError) as raised:
        call()
    return str(raised.value), raised.value.permanent


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_no_such_bucket(scheme):
    location = Location(f"{scheme}://absent/x")
    address = {"gs": "gs://absent --location REGION", "s3": "s3://absent"}[scheme]
    calls = [location.read, location.sizes, location.exists, lambda: location.write(b"1")]
    for call in [*calls, location.bucket_info] if scheme == "gs" else calls:
        said, permanent = error_of(call)
        assert permanent
        assert said.startswith("There is no bucket absent.") and said.endswith(address)


@pytest.mark.parametrize(
    ("scheme", "status", "code", "expected", "lasts"),
    [
        ("gs", 403, "Forbidden", "roles/storage.objectUser on the bucket bucket", True),
        ("gs", 401, "Unauthorized", "have expired. Run `gcloud auth", False),
        ("gs", 400, "BadRequest", "rejected", True),
        ("s3", 403, "AccessDenied", "was denied", True),
        ("s3", 400, "ExpiredToken", "have expired", False),
        pytest.param("gs", 503, "Unavailable", "can't be reached", False, marks=pytest.mark.slow),
        pytest.param("s3", 503, "ServiceUnavailable", "can't be reached", False, marks=pytest.mark.slow),
    ],
)
def test_a_refusal(answer_with, scheme, status, code, expected, lasts):
    answer_with(status, code)
    location = Location(f"{scheme}://bucket/x")
    if scheme == "gs":
        schemes.store_of(location.uri)._fs.credentials.token = "as if signed in"
    said, permanent = error_of(location.read)
    assert expected in said
    assert permanent == lasts


def test_no_credentials(answer_with, monkeypatch, location):
    answer_with(403, "AccessDenied")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    before = schemes.store_of(location.uri)
    said, permanent = error_of(location.sizes)
    assert permanent and said.startswith(f"There are no credentials for {location}.")
    assert schemes.store_of(location.uri) is not before  # so signing in takes effect


def test_half_of_a_key_pair(monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "missing: AWS_SECRET_ACCESS_KEY" in error_of(Location("s3://bucket").sizes)[0]


@pytest.mark.slow
def test_a_store_that_is_down(monkeypatch, location, capfd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ENDPOINTS:
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        said, permanent = error_of(location.sizes)
    assert "can't be reached" in said and not permanent
    assert "Traceback" not in capfd.readouterr().err


def test_the_google_store_loads_with_a_gcsfs_that_lacks_its_private_method():
    code = "import gcsfs.core; del gcsfs.core.GCSFileSystem._request; import jupyter_dtrain.storage.gcs"
    subprocess.run([sys.executable, "-c", code], check=True)
