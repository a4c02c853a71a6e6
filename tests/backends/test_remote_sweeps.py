"""A sweep is ordinary jobs to a backend, so one whose bundles travel stands for all."""

import os

import pytest

from tests.support.jobs import submit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", os.environ.get("SW", "vertex").split(), indirect=True)
def test_each_trial_gets_its_own_values(backend):
    sweep = submit("square = n * n", sweep={"n": [2, 3, 4]}, max_parallel=2, pull="square", **backend.flags)
    sweep[2].cancel()
    assert [job.result("square") for job in sweep[:2]] == [4, 9]
    for job in sweep:
        job.delete()
        assert not backend.leftovers(job.id)
