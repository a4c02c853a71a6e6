"""The suite's time rests on forked followers, and nothing else would fail if they were not forked."""

import psutil
import pytest

from tests.support.jobs import follower_pid, submit

pytestmark = pytest.mark.slow


def test_a_clouds_follower_is_a_fork_of_the_preloaded_python(vertex, google):
    google.faults.stay_queued = True
    job = submit("pass", **vertex.flags)
    assert "preloading.serve" in " ".join(psutil.Process(follower_pid(job.id)).cmdline())
    job.cancel()
