"""With no address, the job has a cluster of its own."""

import contextlib
import re
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import Gate, command, kill_follower, submit, until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def _programs_in(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("DTRAIN_PRIVATE_CLUSTER") == folder:
                found.append(process.name())
    return found


def _await_stacks(job, ranks):
    """A rank that has just printed may not be at the gate yet, nor its job known to run."""
    until(lambda: re.search(f"{ranks}: .*line", command("stacks", job.id, check=False).stdout))


def test_it_has_the_jobs_nodes_and_goes_without_a_follower(project, run, shared_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")
    gate = Gate(project)
    code = (
        f"print(os.environ['RAY_AUTH_MODE'], os.environ['DTRAIN_PRIVATE_CLUSTER'])\n{gate.code}\nanswer = 7"
    )
    job = submit(code, backend="ray", nodes=2, pull="answer")
    until(lambda: all(job.logs(rank).endswith("\n") for rank in (0, 1)) or job.state == "failed", timeout=300)
    mode, folder = job.logs(1).split()
    assert mode == "token"
    until(lambda: _programs_in(folder).count("raylet") == 2)  # a worker has that name until its exec
    _await_stacks(job, "ranks 0–1")
    # The machine now has two clusters, and the kernel names a third. Each job must keep to its own.
    neighbour = run(f"print(os.environ['RAY_ADDRESS'])\n{gate.code}", framework="ray")
    until(lambda: neighbour.logs(0))
    _await_stacks(neighbour, "rank 0")
    assert neighbour.logs(0).split() == [shared_ray.machines[0].node.cluster_address]
    kill_follower(job.id)
    gate.open()
    until(lambda: not Path(folder).exists() and not _programs_in(folder))
    assert job.result("answer") == 7
    neighbour.wait()
