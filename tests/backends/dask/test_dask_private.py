"""With no address, a job gets a cluster of its own."""

import contextlib
import re
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import Gate, failure_of, kill_follower, processes_of, submit, until, write
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow


def scheduler_of(job):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if all(word in str(process.cmdline()) for word in ("dask.private_main", job.id)):
                return process
    raise AssertionError("the job has no cluster")


def test_it_serves_a_driver_and_goes_with_the_job_though_the_follower_is_dead(project, index, store):
    gate = Gate(project)
    build_wheel(index, "tiny", "1.0")
    write("rows.csv", "1,2")
    job = submit(
        f"""
        from distributed import Client

        def work():
            print(__import__("tiny").VERSION, open("rows.csv").read())

        client = Client()
        answer = len(client.nthreads()), client.scheduler.address.rpartition(":")[0]
        client.submit(work).result()
        {gate.code}
        """,
        backend="dask",
        nodes=2,
        pip="tiny",
        pull="answer",
    )
    until(lambda: job.logs(0) or job.state.finished)
    listening = [each.laddr.ip for each in scheduler_of(job).net_connections() if each.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
    kill_follower(job.id)
    gate.open()
    until(lambda: not processes_of(job))
    assert job.result("answer") == (2, "tls://127.0.0.1")
    assert job.logs(0) == "1.0 1,2\n"
    assert list(store.home.rglob("*.pem")) == []


def test_all_that_its_workers_print_is_masked_or_dropped(project, store, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    job = submit(
        """
        from distributed import Client
        client = Client()
        client.run(lambda: print("outside a task", os.environ["HUB_TOKEN"]))
        client.submit(os.system, "echo $HUB_TOKEN; echo $HUB_TOKEN >&2").result()
        """,
        backend="dask",
        secret="HUB_TOKEN",
    )
    assert job.wait().logs(0) == "outside a task ***\n"
    files = filter(Path.is_file, store.home.rglob("*"))
    assert [path for path in files if b"swordfish" in path.read_bytes()] == []


def test_it_does_not_wait_for_gpus_that_this_machine_lacks(project):
    error = failure_of(submit("pass", backend="dask", accelerator="H100:64"))
    assert "needs 1 worker with H100:64, and its private cluster has 1 worker with" in error


def test_its_ranks_and_workers_end_if_its_scheduler_is_killed_which_costs_an_attempt(project):
    job = submit("print('ready'); time.sleep(600)", backend="dask", nodes=2, retries=1)
    for lines in (2, 4):
        until(lambda lines=lines: job.logs().count("ready") == lines)
        scheduler_of(job).kill()
    assert re.search("private cluster went down|with the Dask scheduler", failure_of(job))
    until(lambda: not processes_of(job))
