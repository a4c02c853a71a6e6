"""What is planned and refused in the kernel, with neither the SDK nor a server."""

import json
import subprocess
import sys

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import command, submit, write

pytestmark = pytest.mark.usefixtures("project")


def dry_run(*typed):
    printed = command(*typed, "--backend=codeflare", "--dry-run").stdout
    return printed, json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]


def test_pools_become_a_head_and_groups_of_workers():
    workers = "--pool=worker:replicas=3,accelerator=gpu:4,machine=g5.12xlarge,memory=1.5G"
    _, request = dry_run("cluster", "up", "trainers", "--node-selector=zone=east", workers)
    configuration, (head, worker) = request["cluster"]["configuration"], request["cluster"]["groups"]
    assert [configuration[f"head_{key}_limits"] for key in ("cpu", "memory")] == ["2", "8Gi"]
    assert configuration["additional_worker_groups"] == [
        {
            "group_name": "worker",
            "replicas": 3,
            "image": None,
            **dict.fromkeys(("cpu_requests", "cpu_limits"), "4"),
            **dict.fromkeys(("memory_requests", "memory_limits"), "1536Mi"),
            "gpu_type": "nvidia.com/gpu",
            "gpu_count": 4,
        }
    ]
    assert head["pod"] == {"nodeSelector": {"zone": "east"}}
    assert worker["pod"]["nodeSelector"]["node.kubernetes.io/instance-type"] == "g5.12xlarge"
    assert "affinity" not in worker["pod"]


def test_memory_grows_with_the_ranks():
    _, request = dry_run("cluster", "up", "trainers", "--nodes=2", "--accelerator=gpu:8")
    configuration = request["cluster"]["configuration"]
    [worker] = configuration["additional_worker_groups"]
    assert (worker["memory_requests"], worker["memory_limits"]) == ("24Gi", "48Gi")
    assert (configuration["head_memory_requests"], configuration["head_memory_limits"]) == ("26Gi", "50Gi")


def test_a_dry_run_shows_no_secret():
    login = ["--server=https://localhost:1", "--token=swordfish-0123"]
    printed, request = dry_run(
        "cluster", "up", "a", *login, "--env=HUB_TOKEN=swordfish-4567", "--secret=K=s3/key"
    )
    assert "swordfish" not in printed
    assert request["cluster"]["secrets"] == {
        "HUB_TOKEN": {"name": "a-dtrain", "key": "HUB_TOKEN"},
        "K": {"name": "s3", "key": "key"},
    }


def test_the_submit_says_how_long_a_jobs_own_cluster_stays():
    script = str(write("train.py", "pass"))
    printed, request = dry_run("submit", script, "--grace=20m", "--timeout=2h")
    assert "20 min after the job's end" in " ".join(printed.split())
    assert request["lifetime"]["deadline"] > 2 * 3600 + 20 * 60
    printed, _ = dry_run("submit", script, "--staging=s3://bucket/runs")
    assert "once the output is saved to s3://bucket/runs" in " ".join(printed.split())


@pytest.mark.parametrize("name", ["1st", "Big", "a.b", "a-", "a" * 54])
def test_a_name_that_kuberay_would_refuse(name):
    done = command("cluster", "up", name, "--backend=codeflare", check=False)
    assert done.returncode and "KubeRay takes a name of up to 53" in done.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"spot": True}, "can't honour --spot"),
        ({"disk": "9G", "cluster": "a"}, "--disk can't be honoured on the running cluster a"),
        ({"accelerator": "tpu-v3:8"}, "the known models are T4"),
        ({"dashboard": "http://localhost:8265"}, "Add --cluster NAME"),
        ({"server": "http://example.invalid"}, "expected an https:// address"),
        ({"staging": "ftp://bucket/runs"}, "not a known kind of store"),
        ({"secret": "KEY=Not_A_Name"}, "KEY=…: expected SECRET or SECRET/KEY"),
    ],
)
def test_refusals(flags, expected):
    with pytest.raises(dtrain.DTrainError, match=expected):
        submit("pass", backend="codeflare", **flags)


def test_planning_imports_no_client():
    write("train.py", "pass")
    code = "import sys, jupyter_dtrain as d; d.submit('train.py', backend='codeflare', dry_run=True)"
    code += "; assert not {'codeflare_sdk', 'kubernetes', 'ray'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
