"""One JupyterLab serves every test here. Each test gets a new tab, an empty folder and an empty job store."""

import shutil
from pathlib import Path

import pytest

from jupyter_dtrain.runtime.protocol.launch import JOB_VARIABLE
from jupyter_dtrain.runtime.system.reaper import kill_marked
from jupyter_dtrain.store.store import JobStore
from tests.browser import chromium
from tests.lab.lab import PATIENCE, Lab
from tests.lab.server import Server
from tests.support.jobs import until


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("lab"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("lab"))
    server.start()
    yield server
    server.stop()


# Not for the session: while Playwright runs, no other test in this process could start an event loop.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        from playwright.sync_api import expect

        expect.set_options(timeout=PATIENCE / 2)
        yield browser


@pytest.fixture(autouse=True)
def store(store, server, monkeypatch, tmp_path):
    """The server's, so that what a test submits shows in the page."""
    monkeypatch.setenv("DTRAIN_HOME", str(server.store))
    shared = JobStore()
    yield shared
    for job_id in shared.ids():
        if not shared.folder(job_id).finished:
            shared.folder(job_id).request_cancel()
            kill_marked(f"{JOB_VARIABLE}={job_id}")
    # A follower that outlived its folder could make it anew, in the next test's store.
    until(lambda: not any(shared.folder(job_id).follower_lock().held() for job_id in shared.ids()))
    # At one stroke, so that the server never sees half a job.
    if server.store.exists():
        shutil.rmtree(server.store.rename(tmp_path / "store"), ignore_errors=True)


@pytest.fixture
def project(server, monkeypatch):
    monkeypatch.chdir(server.root)
    yield server.root
    for path in server.root.iterdir():
        # The server may still be writing a checkpoint.
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.fixture
def lab(server, browser, project, request):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        lab = Lab(server, context.new_page())
        yield lab
        lab.screenshot(f"end-of-{request.node.originalname}")
    for session in server.request("GET", "api/sessions").json():
        server.request("DELETE", f"api/sessions/{session['id']}")
    server.reset_settings()
    assert lab.errors == []
