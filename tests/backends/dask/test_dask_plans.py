"""What needs no cluster: flags, refusals and the choice of workers."""

import json
import subprocess
import sys
import tarfile

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.backends.base import AttemptPaths
from jupyter_dtrain.backends.cluster import fetch_job
from jupyter_dtrain.backends.dask import DaskBackend, DaskOptions
from jupyter_dtrain.backends.dask.shared import version_problem
from jupyter_dtrain.runtime.cluster.dask.placement import Worker, place
from jupyter_dtrain.runtime.output.store import PathStore
from tests.standins.s3 import s3_server
from tests.support.jobs import command, failure_of, submit, write

ADDRESS = "tcp://127.0.0.1:1"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"disk": "100G"}, "--disk"),
        ({"spot": True}, "--spot"),
        ({"secret": "KEY=some/reference"}, "--secret"),
        ({"accelerator": "tpu-v3:8"}, "only for NVIDIA's GPUs"),
        ({"address": "http://127.0.0.1:8787"}, "that is a dashboard"),
        ({"address": "tcp://127.0.0.1:port"}, "expected tcp://HOST:PORT"),
        ({"address": ADDRESS, "ca": "train.py"}, "is not encrypted"),
        ({"address": "127.0.0.1", "cert": "absent.pem"}, "absent.pem: there is no such file"),
        ({"address": ADDRESS, "scheduler_file": "train.py"}, "Give one of them"),
        ({"address": ADDRESS, "mount": "data=train.py"}, "Copy it with --data"),
        ({"ca": "train.py"}, "makes its own certificates"),
        ({"nodes": 65}, "at most 64 workers"),
    ],
)
def test_what_it_cannot_honour_is_refused(project, flags, complaint):
    with pytest.raises(dtrain.DTrainError, match=complaint):
        submit("pass", backend="dask", **flags)
    assert dtrain.list_jobs() == []


@pytest.mark.parametrize(("scheme", "warnings"), [("tcp", 1), ("tls", 0)])
def test_a_dry_run_says_once_that_a_secret_would_cross_a_plain_link(project, monkeypatch, scheme, warnings):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    where = ("--backend", "dask", "--address", f"{scheme}://127.0.0.1")
    done = command("submit", *where, "--secret", "HUB_TOKEN", "--dry-run", str(write("train.py", "pass")))
    said = done.stdout + done.stderr
    assert said.count("is not encrypted, and will carry HUB_TOKEN") == warnings
    assert json.dumps(f"{scheme}://127.0.0.1:8786") in said
    assert "swordfish" not in said


def test_planning_imports_no_dask(project):
    write("train.py", "import distributed")
    code = "import sys, jupyter_dtrain as d; d.submit('train.py', backend='dask', dry_run=True)"
    code += "; assert not {'dask', 'distributed'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_job_whose_bucket_does_not_exist_fails_and_can_be_deleted(project, monkeypatch):
    with s3_server() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        job = submit("pass", backend="dask", staging="s3://absent/runs")
        assert "--staging can't be written" in failure_of(job)
        job.delete()
    assert dtrain.list_jobs() == []


@pytest.fixture
def paths(tmp_path):
    return AttemptPaths(
        "abc", *(tmp_path / "job" / name for name in ("bundle", "launch.json", "o", "p", "c"))
    )


def test_an_adopted_job_brings_only_its_bundle_and_launch_file(paths, tmp_path):
    script = write(tmp_path / "script", "true")
    script.chmod(0o755)
    (tmp_path / "link").symlink_to("../job.json")
    with tarfile.open(tmp_path / "job.tar", "w") as archive:
        for name in ("launch.json", "bundle/files/run", "job.json", "bundle/../cancel", "data/0"):
            archive.add(script, name)
        archive.add(tmp_path / "link", "bundle/link")
    fetch_job(PathStore(tmp_path), paths)
    run = paths.bundle / "files" / "run"
    assert set(paths.launch.parent.rglob("*")) == {paths.launch, paths.bundle, run.parent, run}
    assert (run.read_text(), run.stat().st_mode & 0o100) == ("true", 0o100)


def test_a_job_whose_delete_would_empty_another_place_is_not_adopted(paths):
    with pytest.raises(dtrain.DTrainError, match="s3://bucket/models"):
        DaskBackend(DaskOptions(address=ADDRESS)).adopt(paths, {"staging": "s3://bucket/models"})


def worker(name, host, *models):
    return Worker(name, name, host, [(f"{host}-{n}", model) for n, model in enumerate(models)])


def chosen(needs, workers, taken=()):
    seats = place([{"type": kind, "gpus": count} for kind, count in needs], workers, set(taken))
    return seats and [(seat.worker.address, *seat.gpus) for seat in seats]


def test_nodes_spread_over_hosts_and_then_over_workers():
    workers = [worker("a", "one"), worker("b", "one"), worker("c", "two")]
    assert chosen([("gpu", 0)] * 2, workers) == [("a",), ("c",)]
    assert chosen([("gpu", 0)] * 3, workers) == [("a",), ("c",), ("b",)]
    assert chosen([("gpu", 0)] * 4, workers) is None


def test_two_workers_that_see_the_same_gpus_never_get_the_same_one():
    workers = [worker(name, "one", "Tesla T4", "Tesla T4") for name in "ab"]
    assert chosen([("T4", 1)] * 2, workers) == [("a", "one-0"), ("b", "one-1")]
    assert chosen([("T4", 1)] * 2, workers, taken=["one-0"]) is None


def test_a_node_that_takes_any_gpu_leaves_the_rare_one_to_the_node_that_needs_it():
    workers = [worker("a", "one", "NVIDIA A100-SXM4-80GB"), worker("b", "two", "NVIDIA L40S")]
    assert chosen([("gpu", 1), ("A100-80GB", 1)], workers) == [("b", "two-0"), ("a", "one-0")]
    assert [chosen([(kind, 1)], workers) for kind in ("A100", "A10", "L4")] == [None] * 3


def test_a_cluster_that_is_too_old_is_named():
    facts = {"distributed": "2025.3.0", "workers": {"tcp://w:1": "2023.12.1"}}
    assert version_problem(facts).startswith("The worker tcp://w:1 has Dask 2023.12.1, and a job needs")
    assert version_problem({"distributed": "2025.3.0", "workers": {}}) == ""
