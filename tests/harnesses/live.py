"""Runs a backend on a real service and a real account. Only `make test-live` passes --live."""

import os
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.spec.layers import ConfigFiles
from tests.harnesses import Harness
from tests.support import jobs

_SECONDS_TO_PROVISION = 1800


class Pause:
    """Replaces a `Gate`, whose file a real node can't see."""

    code = "time.sleep(180)"

    def __init__(self, folder):
        pass

    def open(self):
        pass


@pytest.fixture
def live(request, monkeypatch):
    backend, root = request.config.getoption("live"), request.config.invocation_params.dir
    profile = ConfigFiles(root, Path(os.devnull)).profile(f"live-{backend}")
    monkeypatch.setattr(jobs, "DEFAULT_TIMEOUT", _SECONDS_TO_PROVISION)

    def leftovers(job_id):
        where = [f"--{key}={harness.flags[key]}" for key in harness.where]
        return [line for line in jobs.command("list", *where).stdout.splitlines() if job_id in line]

    harness = Harness(
        {**profile.values, "backend": backend},
        lose_next_reply=lambda: pytest.skip("a real service can't be made to lose a reply"),
        leftovers=leftovers,
        shared=backend != "local",
        gate=jobs.Gate if backend == "local" else Pause,
    )
    yield harness
    for job in dtrain.list_jobs():  # they cost money
        job.cancel()
        job.delete()
