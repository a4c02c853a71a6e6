"""Tests what Ray and Dask jobs decide before any cluster is up."""

import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

import jupyter_dtrain as dtrain
from jupyter_dtrain.backends.base import NodePython
from jupyter_dtrain.capture import Options, Script, capture
from jupyter_dtrain.capture.files.requirements import Requirements
from jupyter_dtrain.runtime.frameworks.engines.node_resources import EngineNode, dask_resources, ray_resources
from jupyter_dtrain.runtime.frameworks.engines.ray_output import TaskOutput
from jupyter_dtrain.runtime.frameworks.engines.tls_identity import key_and_certificate
from jupyter_dtrain.runtime.frameworks.env import Peer
from jupyter_dtrain.submission.frameworks import framework_of
from jupyter_dtrain.submission.packages import add_engine
from tests.support.jobs import submit, write


@pytest.mark.parametrize(
    ("code", "framework"),
    [
        ("import ray, torch; torch.distributed.init_process_group()", "ray"),
        ("import ray, dask.array, tensorflow", "ray"),
        ("import dask.array, torch", "dask"),
        ("from dask_ml.cluster import KMeans", "dask"),
        ("import joblib; joblib.parallel_config(backend='dask')", "dask"),
        ("import joblib; joblib.parallel_config(backend='loky')", "none"),
        ("import dask.dataframe, torch; torch.distributed.init_process_group()", "torch"),
        (
            "from dask.distributed import Client; import torch; torch.distributed.init_process_group(Client)",
            "dask",
        ),
    ],
)
def test_inference(project, code, framework):
    captured = capture(Script(write("train.py", code)), Options(), {})
    assert framework_of(captured.packages, captured.references) == framework


@pytest.mark.parametrize(("framework", "package"), [("ray", "ray"), ("dask", "distributed")])
def test_nodes_get_the_engine_or_the_job_is_refused(project, tmp_path, framework, package):
    requirements = Requirements()
    add_engine(requirements, framework, NodePython())
    assert {framework, package} <= requirements.pins.keys()

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with pytest.raises(dtrain.DTrainError, match=f"needs the package {package}, .* add --pip {package}"):
        submit("pass", framework=framework, python=str(tmp_path / "bare/bin/python"))


def engine_node(folder, workers=None, cores=8, gpus="4,5"):
    env = {"DTRAIN_OUTPUT_DIR": "/output", "CUDA_VISIBLE_DEVICES": gpus}
    return EngineNode(
        1, "127.0.0.3", Peer("127.0.0.2", 9), cores, workers, folder, "the job's own", env, "a key"
    )


@pytest.mark.parametrize(
    ("shape", "workers"),
    [
        ({}, [(4, "4"), (4, "5")]),
        ({"workers": 1}, [(8, "4,5")]),
        ({"workers": 3}, [(3, "4"), (3, "5"), (2, "4")]),
        ({"gpus": "", "cores": 12}, [(3, None)] * 4),
        ({"gpus": "", "cores": 1, "workers": 2}, [(1, None)] * 2),
    ],
)
def test_dask_workers_share_the_nodes_cores_and_gpus(tmp_path, shape, workers):
    processes = dask_resources(engine_node(tmp_path, **shape)).processes
    assert [(each.process.threads, each.env.get("CUDA_VISIBLE_DEVICES")) for each in processes] == workers
    assert (tmp_path / "identity.pem").stat().st_mode & 0o077 == 0


def test_a_ray_node_offers_them_all_and_keeps_its_token_off_the_command_line(tmp_path):
    resources = ray_resources(engine_node(tmp_path))
    (node,) = (each.process for each in resources.processes)
    assert (node.cpus, node.gpus, node.is_head) == (8, 2, False)
    assert resources.env["RAY_AUTH_TOKEN"] not in " ".join(node.command("python"))


@pytest.mark.parametrize("secret", ["", "one", "another"])
def test_a_certificate_is_sound_and_depends_on_the_secret_alone(secret):
    text = key_and_certificate(secret)
    assert text == key_and_certificate(secret) != key_and_certificate(secret + "!")
    certificate = x509.load_pem_x509_certificate(text.encode())
    certificate.verify_directly_issued_by(certificate)
    assert certificate.public_key() == load_pem_private_key(text.encode(), None).public_key()
    assert certificate.not_valid_before_utc < datetime.now(UTC) < certificate.not_valid_after_utc


def test_the_lines_of_rays_workers_stay_whole(tmp_path, capfd):
    one, other = (tmp_path / f"worker-{name}-01-{os.getpid()}.out" for name in "ab")
    link = tmp_path / "session_latest"
    link.symlink_to(tmp_path)
    output = TaskOutput(link)
    one.write_text(":job_id:01\n:task_name:f\nthe first ")
    output.relay()
    other.write_text("between\nno end")
    output.relay()
    link.unlink()
    with one.open("a") as file:
        file.write("line\n")
    output.finish()
    assert capfd.readouterr().out == "between\nthe first line\nno end\n"


def test_log_prints_in_a_task_on_a_machine_with_no_agent(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DTRAIN_CHANNEL", str(tmp_path / "elsewhere"))
    dtrain.log(loss=0.5)
    assert capsys.readouterr().out == "loss=0.5\n"
