"""Jobs on a real cluster, and what can go wrong on the way to it."""

import contextlib
import json
import os
import shutil
import signal

import psutil
import pytest

from jupyter_dtrain import storage
from jupyter_dtrain.runtime.frameworks.engines.tls_identity import write_identity
from jupyter_dtrain.runtime.system.network import ReservedPort
from tests.standins.s3 import BUCKET, s3_server
from tests.support.dask import DaskCluster
from tests.support.folders import paths_under
from tests.support.jobs import (
    Gate,
    command,
    failure_of,
    kill_follower,
    processes_of,
    status,
    submit,
    until,
    write,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dask")]


def test_two_jobs_never_share_a_gpu_and_the_second_says_what_it_waits_for(run, project):
    gate, show = Gate(project), "print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    first = run(f"{show}\n{gate.code}", accelerator="A100")
    until(first.logs)
    second = run(show, nodes=2, accelerator="gpu")
    until(lambda: f"waiting for GPUs that are in use by {first.id}" in status(second)["activity"])
    assert run(show).wait().logs(0) == "''\n"
    gate.open()
    assert first.wait().logs(0) == "'GPU-aaaa'\n"
    assert {second.wait().logs(rank) for rank in (0, 1)} == {"'GPU-aaaa'\n", "'GPU-bbbb'\n"}


def test_a_request_that_the_cluster_cannot_meet_says_what_is_there(run):
    error = failure_of(run("pass", nodes=2, accelerator="H100:8", worker_wait="0.1s"))
    assert "needs 2 workers with H100:8" in error
    assert "has 3 workers with 1 × NVIDIA A100-SXM4-40GB, 1 × Tesla T4 in all" in error


def test_an_adaptive_cluster_is_asked_for_workers_and_keeps_those_with_an_agent(run, dask_client):
    def ask(operation, **arguments):
        return dask_client.sync(getattr(dask_client.scheduler, operation), **arguments)

    running = run("print('up'); time.sleep(600)", nodes=2)
    until(lambda: running.logs().count("up") == 2)
    [spare] = until(lambda: ask("workers_to_close", n=3, attribute="name"))  # an earlier job may be leaving
    assert spare in ("a", "b")  # c is alone on its host, so it has a node
    waiting = run("pass", nodes=5)
    until(lambda: ask("adaptive_target") == 5)
    until(lambda: status(waiting)["activity"] == "waiting for 5 workers; the cluster has 3 workers")
    for job in (waiting, running):
        job.cancel()
    until(lambda: ask("adaptive_target") == 0)


def test_another_machine_sees_the_job_and_no_secret_is_left_about(run, dask_cluster, project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", secret := f"swordfish-{os.urandom(4).hex()}")
    gate = Gate(project)
    write("rows/one.csv", "1,2")
    code = f"print(open('data/one.csv').read(), os.environ['HUB_TOKEN'])\n{gate.code}"
    job = run(code, secret="HUB_TOKEN", data="data=rows")
    until(job.logs)
    kill_follower(job.id)
    for path in paths_under(dask_cluster.folder):
        with contextlib.suppress(FileNotFoundError):  # a draft, which has been renamed since
            assert not (path.is_file() and secret.encode() in path.read_bytes()), path
    assert secret not in str(processes_of(job))

    elsewhere = {"env": {**os.environ, "DTRAIN_HOME": str(project.parent / "elsewhere")}}
    listed = json.loads(command("list", "--json", *dask_cluster.words, **elsewhere).stdout)
    assert [each["state"] for each in listed if each["id"] == job.id] == ["running"]
    gate.open()
    assert "1,2 ***" in command("attach", job.id, *dask_cluster.words, **elsewhere).stdout


def test_the_output_goes_by_itself_and_is_then_read_from_staging(run, on_dask, project, monkeypatch):
    with s3_server() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        gate, staging = Gate(project), f"s3://{BUCKET}/staging"
        job = run(f"print('up')\n{gate.code}\nanswer = 7", pull="answer", staging=staging, keep="0.1s")
        until(job.logs)
        kill_follower(job.id)
        gate.open()
        until(lambda: not on_dask.leftovers(job.id))
        assert job.result("answer") == 7
        job.delete()
        assert storage.Location(staging).sizes() == {}


def forget_the_reply(job, store):
    """As if the user's machine had gone the moment that the job was sent."""
    kill_follower(job.id)
    folder = store.folder(job.id)
    for note in (folder.sent, folder.paths.private / "status.json"):
        note.unlink(missing_ok=True)
    shutil.rmtree(folder.paths.out / "events")


def test_a_job_that_the_scheduler_no_longer_keeps_is_not_sent_again(run, on_dask, project, store):
    gate = Gate(project)
    job = run(f"print('up')\n{gate.code}", keep="0.1s")
    until(job.logs)
    forget_the_reply(job, store)
    gate.open()
    until(lambda: not on_dask.leftovers(job.id))
    assert "It may have run, so it is not sent again" in failure_of(job)


def test_jobs_end_with_their_scheduler_and_are_not_sent_to_its_successor(project, tmp_path, store):
    with DaskCluster(tmp_path / "old", tls=False) as old, DaskCluster(tmp_path / "new", tls=False) as new:
        write("scheduler.json", json.dumps({"address": old.add_worker("a").wait().address}))
        flags = {"backend": "dask", "scheduler_file": "scheduler.json", "new": True}
        heard, unheard = jobs = [submit("print('up'); time.sleep(600)", **flags) for _ in range(2)]
        until(lambda: heard.logs() and unheard.logs())
        forget_the_reply(unheard, store)
        kill_follower(heard.id)
        old.kill("scheduler")
        until(lambda: not any(map(processes_of, jobs)))
        write("scheduler.json", json.dumps({"address": new.wait().address}))
        assert "no longer knows the job" in failure_of(heard)
        assert "It may have run, so it is not sent again" in failure_of(unheard)


def controllers_of(job, cluster):
    for child in psutil.Process(cluster.processes["scheduler"].pid).children():
        with contextlib.suppress(psutil.Error):  # an earlier job's, which has just ended
            if job.id in str(child.cmdline()):
                yield child


def test_a_killed_controller_fails_the_job_and_leaves_no_process(run, dask_cluster):
    job = run("print('up'); time.sleep(600)")
    until(job.logs)
    [controller] = controllers_of(job, dask_cluster)
    controller.send_signal(signal.SIGKILL)
    assert "from the scheduler's machine was killed by signal 9" in failure_of(job)
    until(lambda: not processes_of(job) and not controller.is_running())


def test_a_bad_requirement_is_named(run):
    assert "no-such-package" in failure_of(run("pass", pip="no-such-package"))


def test_killing_a_worker_fails_the_job_names_it_and_runs_nothing_again(project, tmp_path):
    with DaskCluster(tmp_path / "cluster", tls=False) as cluster:
        cluster.add_worker("first").add_worker("second").wait()
        write("scheduler.json", json.dumps({"address": cluster.address}))
        starts = tmp_path / "starts"
        code = f"open({str(starts)!r}, 'a').write('x'); print('up'); time.sleep(600)"
        job = submit(code, backend="dask", scheduler_file="scheduler.json", nodes=2)
        until(lambda: job.logs().count("up") == 2)
        cluster.kill("second")
        assert "was lost: its agent went down with the Dask worker second at tcp://" in failure_of(job)
        until(lambda: not processes_of(job))
        assert starts.read_text() == "xx"


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (("ca",), "is not trusted"),
        (("cert", "key"), "turned down your certificate"),
        (("key",), "the key must be the certificate's own"),
    ],
)
def test_a_wrong_certificate_is_named(run, project, wrong, cause):
    other = write_identity(project / "other.pem", "of another cluster")
    assert cause in failure_of(run("pass", **dict.fromkeys(wrong, other), connect_timeout="30s"))


def test_a_plain_link_to_a_scheduler_with_tls_is_named(dask_cluster, project):
    job = submit("pass", backend="dask", address=dask_cluster.address.replace("tls", "tcp"))
    assert "If it uses TLS, write tls://" in failure_of(job)


def test_an_unreachable_address_is_named_and_the_job_can_be_deleted(project):
    port = ReservedPort()
    job = submit("pass", backend="dask", address=f"127.0.0.1:{port.number}", connect_timeout="0.5s")
    assert f"127.0.0.1:{port.number} can't be reached: connection refused" in failure_of(job)
    job.delete()
    port.release()


def test_a_scheduler_that_runs_no_code_is_named(project, tmp_path):
    blocked = {"DASK_DISTRIBUTED__SCHEDULER__BLOCKED_HANDLERS": "['run_function']"}
    with DaskCluster(tmp_path / "cluster", env=blocked) as cluster:
        assert "is set to run no client's code" in failure_of(submit("pass", **cluster.wait().flags))


def test_doctor(dask_cluster, project):
    said = command("doctor", *dask_cluster.words).stdout
    assert dask_cluster.address in said
    assert "3 on 2 hosts, 1 × NVIDIA A100-SXM4-40GB, 1 × Tesla T4" in said
