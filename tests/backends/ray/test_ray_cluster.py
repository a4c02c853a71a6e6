"""Jobs on a real cluster: a head with one CPU, and two workers with two each."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import ssl
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain import storage
from jupyter_dtrain.backends.cluster import ClusterOutput, fetch_staged_job, is_staged
from jupyter_dtrain.backends.ray.jobs import discover
from jupyter_dtrain.backends.staging import Staging
from tests.harnesses.ray import TOKEN, Ingress
from tests.standins.s3 import SECRET, s3_server
from tests.support.jobs import Gate, command, failure_of, processes_of, status, until, write
from tests.support.wheels import build_wheel

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

WHERE = "os.environ['TEST_RAY_NODE']"
# A driver leaves once its tasks have been quiet for a second. A busy machine can delay a line for longer.
PATIENT_DRIVER = """
import threading
from jupyter_dtrain.runtime.cluster.ray.attached import driver as ray_driver

def let_go():
    {gate.code}
    ray_driver._QUIET = 0

ray_driver._QUIET = ray_driver._LONGEST_DRAIN = 600
threading.Thread(target=let_go, daemon=True).start()
"""


@pytest.fixture
def drive(run, project):
    """Runs a driver that waits at its exit until the job's log has a line that many times."""

    def drive(code, line, times, **flags):
        gate = Gate(project)
        job = run(PATIENT_DRIVER.format(gate=gate) + textwrap.dedent(code), **flags)
        until(lambda: job.logs().count(line) >= times or job.state.finished, timeout=240)
        gate.open()
        return job.wait()

    return drive


def test_a_plain_job_runs_on_the_head_through_tls(run, shared_ray, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=ingress -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")
    with Ingress(shared_ray.dashboard_port, tls) as ingress:
        flags = {"address": ingress.url, "token_file": write(tmp_path / "token", f"{TOKEN}\n")}
        assert "is not trusted" in failure_of(run("pass", **flags))
        assert ingress.seen == []
        # The head takes one such job at a time.
        until(lambda: all(each["end_time"] for each in shared_ray.dashboard.jobs() if each["submission_id"]))
        job = run(f"print({WHERE})", ca=certificate, **flags).wait()
    assert job.logs(0) == f"{shared_ray.machines[0].folder}\n"


def test_a_wrong_or_missing_token_fails_the_job(run, store, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert "needs a token" in failure_of(run("pass"))
    job = run("pass", token="not-the-token")
    assert "refused the token" in failure_of(job)
    assert not [file for file in store.home.rglob("*.json") if "not-the-token" in file.read_text()]
    job.delete()


def test_secrets_are_sent_last_and_expire_even_if_the_sender_is_killed(run, ray_ingress, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    job = run("print(os.environ['HUB_TOKEN'][::-1])", secret="HUB_TOKEN").wait()
    assert job.logs(0) == "3210-hsifdrows\n"
    calls = [call for call in ray_ingress.seen if "/api/packages/" in call[1]]
    _, secrets = [path for method, path in calls if method == "PUT"]
    assert calls[1:3] == [("GET", secrets), ("PUT", secrets)]  # asking about a package sets it to expire


def test_nodes_are_spread_and_no_line_is_taken_for_a_duplicate(run, shared_ray, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    # Whole lines, since in Ray's log another node's could come between the two writes of a `print`.
    code = f"for line in [{WHERE}, *['loss 1'] * 50]: sys.stdout.write(line + '\\n')"
    job = run(code, nodes=2, spare_head=True, secret="HUB_TOKEN").wait()
    firsts, *rest = zip(*(job.logs(rank).splitlines() for rank in (0, 1)), strict=True)
    assert set(firsts) == {str(machine.folder) for machine in shared_ray.machines[1:3]}
    assert rest == [("loss 1", "loss 1")] * 50
    assert shared_ray.dashboard.job_log(f"dtrain-{job.id}").count("[rank 1] loss 1\n") == 50
    assert "swordfish" not in json.dumps(shared_ray.dashboard.jobs())


def test_a_node_gets_its_gpus_and_another_job_queues_for_them(run, project):
    gate = Gate(project)
    show = "print(os.environ['CUDA_VISIBLE_DEVICES'], dtrain.world_size())"
    first = run(f"{show}\n{gate.code}", accelerator="A100:2")
    until(lambda: first.state == "running")
    second = run(show, accelerator="gpu:1")
    until(lambda: status(second)["activity"] == "waiting for 1 × (1 CPU, 1 GPU) to be free")
    gate.open()
    assert first.wait().logs(1) == "0,1 2\n"
    assert second.wait().logs(0) in ("0 1\n", "1 1\n")


def test_an_impossible_request_says_so(run):
    error = failure_of(run("pass", accelerator="H100"))
    assert "can never run this job: it needs 1 × (1 CPU, 1 H100 GPU)" in error
    assert "1 × (2 CPUs, 2 A100 GPUs)" in error


def test_a_cancelled_rank_gets_to_save(run, monkeypatch):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "60")
    job = run(
        """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(open("saved", "w").close()))
        print("up"); time.sleep(600)
        """
    )
    until(lambda: "up" in job.logs())
    job.cancel()
    assert (job.state, job.artifacts()) == ("cancelled", ["saved"])


@pytest.mark.parametrize(("size", "limit"), [(105 << 20, None), (3 << 20, 1 << 20)])
def test_large_bundles_go_in_parts(run, ray_ingress, project, size, limit):
    ray_ingress.max_body_bytes = limit
    (project / "large.bin").write_bytes(content := os.urandom(size))
    code = """
        import hashlib
        content = open("large.bin", "rb").read()
        print(hashlib.sha256(content).hexdigest())
        open("back.bin", "wb").write(content[: 2 << 20])
        """
    job = run(code, include="large.bin").wait()
    assert job.logs(0) == f"{hashlib.sha256(content).hexdigest()}\n"
    assert (job.download(project / "got") / "back.bin").read_bytes() == content[: 2 << 20]


def freeze(machine):
    """Its processes are killed one by one, and none may live to tell of another's end."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_RAY_NODE") == str(machine.folder):
                process.suspend()


def start_with_a100(cluster, folder, mebibytes):
    """Starts a node that Ray labels A100, and whose driver reports that much memory."""
    program = write(folder / "nvidia-smi", f"#!/bin/sh\necho '0, GPU-0, {mebibytes}'\n")
    program.chmod(0o755)
    labels = {"resources": {"accelerator_type:A100": 1}, "labels": {"memory": str(mebibytes)}}
    return cluster.start_worker(cpus=3, gpus=1, **labels, env={"PATH": f"{folder}:{os.environ['PATH']}"})


def test_a_killed_node_is_named_and_a_retry_waits_for_one_with_the_same_gpu(run, shared_ray, tmp_path, store):
    sizes = {"first": 81920, "small": 40960}
    machines = [start_with_a100(shared_ray, tmp_path / name, size) for name, size in sizes.items()]
    try:
        for machine in machines:
            machine.wait()
        [node] = [each for each in shared_ray.dashboard.nodes() if each["labels"].get("memory") == "81920"]
        gate = Gate(tmp_path)
        code = f"print('up on', os.environ['PATH'])\n{gate.code}"
        job = run(code, pool="worker:replicas=1,cpus=3,accelerator=A100-80GB", retries=1)
        until(lambda: job.logs().count("up on") == 2 or job.error)
        freeze(machines[0])
        machines[0].kill()
        until(lambda: "cluster to grow" in store.folder(job.id).snapshot().activity or job.error)
        gate.open()
        machines.append(start_with_a100(shared_ray, tmp_path / "large", 81920))
        log = job.wait().logs()
    finally:
        for machine in machines:
            machine.kill()
    assert "node 1 was lost" in log and f"Ray node {node['node_id'][:8]}" in log
    assert re.findall(f"{tmp_path}/(\\w+)", job.logs(1)) == ["first", "large"]
    until(lambda: not processes_of(job))
    until(lambda: len(shared_ray.dashboard.nodes()) == 3)


def test_the_output_can_be_read_from_staging_alone(run, store, tmp_path, monkeypatch):
    with s3_server() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        job = run("print('kept')", staging="s3://bucket/runs").wait()
        staging = Staging("s3://bucket/runs", job.id)
        with type(store)(tmp_path / "elsewhere").draft(job.id) as draft:
            assert is_staged(staging)
            fetch_staged_job(staging, draft.paths)
            until(lambda: ClusterOutput(draft.paths, staging).status_from_staging().finished)
            assert any("kept" in piece.read_text() for piece in draft.paths.out.glob("events/*/*.jsonl"))
        job.delete()
        assert not storage.Location("s3://bucket/runs").sizes()


def test_jobs_that_others_submitted(shared_ray, where):
    dashboard, python = shared_ray.dashboard, shlex.quote(sys.executable)
    dashboard.submit({"submission_id": "theirs", "entrypoint": "echo working; sleep 600"})
    dashboard.submit({"submission_id": "broken", "entrypoint": f"{python} -c 'exit(3)'"})
    until(lambda: "working\n" in dashboard.job_log("theirs") and dashboard.job("broken")["end_time"])
    listed = {each["name"]: each["state"] for each in json.loads(command("list", "--json", *where).stdout)}
    assert (listed["theirs"], listed["broken"]) == ("running", "failed")
    assert "[rank 0] working" in command("logs", "theirs", *where).stdout.splitlines()
    assert "ended with code 3" in command("status", "broken", *where, check=False).stdout
    command("cancel", "theirs", *where)
    assert dtrain.get_job("theirs").state == "cancelled"
    command("delete", "theirs", *where)
    assert dashboard.job("theirs") is None

    adopted = dtrain.get_job("broken")
    dashboard.delete("broken")
    dashboard.submit({"submission_id": "broken", "entrypoint": "echo another job of that name"})
    until(lambda: dashboard.job("broken")["end_time"])
    adopted.delete()
    assert dashboard.job("broken")["status"] == "SUCCEEDED"


def test_a_job_that_is_deleted_as_it_ends_stays_deleted(run, shared_ray):
    dashboard = shared_ray.dashboard
    dashboard.submit({"submission_id": "hasty", "entrypoint": "true"})
    until(lambda: dashboard.job("hasty")["end_time"])
    dashboard.delete("hasty")  # as another client would, without a wait
    before = {each["submission_id"] for each in dashboard.jobs()}
    run("pass").wait().delete()
    time.sleep(4)  # Ray's monitor takes up to three turns of a second to write a job back
    assert {each["submission_id"] for each in dashboard.jobs()} <= {*before, "hasty", None}
    assert not discover(dashboard, "hasty")


def test_doctor(where):
    said = command("doctor", *where, check=False).stdout
    assert "2 A100 GPUs" in said and "log folder can be read" in said


def test_a_driver_finds_its_things_on_every_node(drive, shared_ray, on_ray, project, monkeypatch):
    build_wheel(shared_ray.wheels, "tiny", "1.0")
    write("helper.py", "def double(x): return 2 * x")
    write("notes.txt", "shipped")
    write(project.parent / "table.csv", "copied")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    job = drive(
        """
        import ray, helper
        ray.init()

        @ray.remote
        def look():
            import tiny
            for _ in range(20):
                print("loss 1")
            files = [open(name).read() for name in ("notes.txt", "table.csv", "made")]
            secret = os.environ["AWS_SECRET_ACCESS_KEY"][::-1]
            return helper.double(2), tiny.VERSION, files, os.environ["COLOUR"], secret, dtrain.rank()

        seen = ray.get([look.options(resources={name: 1}).remote() for name in ("first", "second")])
        ray.shutdown()
        """,
        line="loss 1",
        times=40,
        pull="seen",
        pip="tiny",
        env="COLOUR=blue",
        secret="AWS_SECRET_ACCESS_KEY",
        setup="echo set up > made",
        data=f"table.csv={project.parent / 'table.csv'}",
    )
    assert job.result("seen") == [(4, "1.0", ["shipped", "copied", "set up\n"], "blue", SECRET[::-1], 0)] * 2
    assert job.logs().count("loss 1") == 40
    assert SECRET not in json.dumps(shared_ray.dashboard.jobs())
    job.delete()
    until(lambda: on_ray.leftovers(job.id) == [])


def test_ray_train_and_ray_data(drive):
    write("helper.py", "def square(row): return {'id': row['id'] ** 2}")
    job = drive(
        """
        import ray, ray.data, ray.train, helper
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        def loop():
            total = sum(int(row["id"]) for row in ray.train.get_dataset_shard("train").iter_rows())
            print(f"sum {total}")  # in one piece, since Ray takes each that it finds for a line

        DataParallelTrainer(
            loop,
            datasets={"train": ray.data.range(4, override_num_blocks=1).map(helper.square)},
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(storage_path=str(dtrain.output_dir())),
        ).fit()
        """,
        line="sum 14",
        times=1,
    )
    assert "sum 14" in job.logs()


def test_a_bad_requirement_is_named(run):
    assert "no-such-package" in failure_of(run("import ray", pip="no-such-package"))
