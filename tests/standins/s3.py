"""moto's S3 server, on loopback."""

from __future__ import annotations

import contextlib
import logging
import os
import urllib.request
from collections.abc import Iterator

BUCKET = "bucket"
SECRET = "dummy-secret-of-the-s3-stand-in"


@contextlib.contextmanager
def s3_server() -> Iterator[dict[str, str]]:
    """Yields the variables that point a process at it, and keep it from any real credentials."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        _ask("POST", f"{endpoint}/moto-api/reset")  # its buckets belong to the process
        _ask("PUT", f"{endpoint}/{BUCKET}")
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy-key-of-the-s3-stand-in",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        server.stop()


def _ask(method: str, url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(url, method=method)).close()
