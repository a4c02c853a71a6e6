import shutil

import pytest

from jupyter_dtrain.store.store import JobStore
from tests.support.server import jupyter_server

# Ends the server at once, so that no test can pass over it.
NO_UNPICKLING = """
import os, pickle, sys
def refuse(*arguments, **options): os._exit(1)
pickle.load = pickle.loads = refuse
sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and refuse())
"""


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    root, home = tmp_path_factory.mktemp("root"), tmp_path_factory.mktemp("served") / "store"
    with jupyter_server(root, home, NO_UNPICKLING) as client:
        client.root, client.store = root, JobStore(home)
        yield client


@pytest.fixture
def api(_server, store, monkeypatch):
    """The server's store is the test's, and starts empty. Its root is the working folder."""
    monkeypatch.setenv("DTRAIN_HOME", str(_server.store.home))
    monkeypatch.chdir(_server.root)
    yield _server
    shutil.rmtree(_server.store.home, ignore_errors=True)
