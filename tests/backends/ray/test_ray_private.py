"""With no address, the job has a cluster of its own."""

import contextlib
import re
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import Gate, command, kill_follower, submit, until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def _processes_in(folder):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("DTRAIN_PRIVATE_CLUSTER") == folder:
                yield process


def test_it_has_the_jobs_nodes_and_goes_without_a_follower(project, run, shared_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")
    gate = Gate(project)
    code = (
        f"print(os.environ['RAY_AUTH_MODE'], os.environ['DTRAIN_PRIVATE_CLUSTER'])\n{gate.code}\nanswer = 7"
    )
    job = submit(code, backend="ray", nodes=2, pull="answer")
    until(lambda: job.logs().count("token") == 2 or job.state == "failed", timeout=300)
    mode, folder = job.logs(1).split()
    assert mode == "token"
    assert [process.name() for process in _processes_in(folder)].count("raylet") == 2
    assert re.search(r"ranks 0–1: .*line", command("stacks", job.id).stdout)
    # The machine now has two clusters, and the kernel names a third. Each job must keep to its own.
    neighbour = run(f"print(os.environ['RAY_ADDRESS'])\n{gate.code}", framework="ray")
    until(lambda: neighbour.logs(0))
    assert re.search(r"rank 0: .*line", command("stacks", neighbour.id).stdout)
    assert neighbour.logs(0).split() == [shared_ray.machines[0].node.cluster_address]
    kill_follower(job.id)
    gate.open()
    until(lambda: not Path(folder).exists() and not list(_processes_in(folder)))
    assert job.result("answer") == 7
    neighbour.wait()
