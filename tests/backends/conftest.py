"""A harness for each backend. To put a new one under the contract, add its fixture to `HARNESSES`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from jupyter_dtrain import backends

HARNESSES = ["local", "relay"]


@dataclass
class Harness:
    flags: dict
    lose_next_reply: Callable[[], object]  # the backend takes the job, but the follower never hears of it
    leftovers: Callable[[str], list]  # what the backend still holds of a job


@pytest.fixture(params=HARNESSES)
def backend(request, project):
    return request.getfixturevalue(request.param)


@pytest.fixture
def local():
    return Harness({}, lose_next_reply=lambda: None, leftovers=lambda job_id: [])


@pytest.fixture
def yard(tmp_path):
    (tmp_path / "yard").mkdir()
    return tmp_path / "yard"


@pytest.fixture
def relay(project, yard, monkeypatch):
    package = Path(__file__).parent / "relay"
    monkeypatch.syspath_prepend(package)
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    backends.installed.cache_clear()
    yield Harness(
        {"backend": "relay", "yard": str(yard)},
        lose_next_reply=(yard / "lose-reply").touch,
        leftovers=lambda job_id: list(yard.glob(job_id)),
    )
    backends.installed.cache_clear()
