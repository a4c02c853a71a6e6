import os

import pytest

from jupyter_dtrain.storage import Location
from tests.standins.gcs import gcs_server
from tests.standins.s3 import s3_server


@pytest.fixture(scope="package")
def servers():
    with gcs_server() as gcs, s3_server() as s3:
        yield gcs | s3


@pytest.fixture(autouse=True)
def pointed_at_servers(servers, monkeypatch):
    for name, value in servers.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["gs", "s3"])
def location(request):
    """Returns an empty location, in each kind of store."""
    return Location(f"{request.param}://bucket/{os.urandom(4).hex()}")
