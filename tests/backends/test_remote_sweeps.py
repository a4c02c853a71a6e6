"""A sweep is ordinary jobs to a backend, so one whose bundles travel stands for all."""

import pytest

from tests.support.jobs import submit

pytestmark = pytest.mark.slow


def test_each_trial_gets_its_own_values(vertex):
    sweep = submit("square = n * n", sweep={"n": [2, 3, 4]}, max_parallel=2, pull="square", **vertex.flags)
    sweep[2].cancel()
    assert [job.result("square") for job in sweep[:2]] == [4, 9]
    for job in sweep:
        job.delete()
        assert not vertex.leftovers(job.id)
