"""What is known without an account or a network: the request for each shape, refusals and warnings."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.backends.vertex import VertexBackend, tpus
from jupyter_dtrain.backends.vertex.options import VertexOptions
from jupyter_dtrain.spec import Pool
from jupyter_dtrain.spec.accelerator import Accelerator
from jupyter_dtrain.submission import frameworks
from jupyter_dtrain.views.cli import main
from tests.standins.vertex.validation import check_job
from tests.support.jobs import write
from tests.support.plans import assert_golden, request_in

pytestmark = pytest.mark.usefixtures("project")

WHERE = "--backend vertex --project my-project --staging gs://my-bucket"
PREBUILT = "us-docker.pkg.dev/vertex-ai/training"
SHAPES = {
    "one-machine": "",
    "one-machine-with-gpus": "--framework tensorflow --accelerator A100:2 --disk 200G",
    "workers": "--framework torch --nodes 3 --accelerator T4:2 --spot",
    "cpu-primary": (
        "--framework torch --nodes 3 --accelerator L4 --image my/gpu "
        "--pool primary:accelerator=none,image=my/cpu"
    ),
    "parameter-servers": "--framework tensorflow --nodes 3 --pool ps:replicas=2,memory=50G --pool evaluator",
    "evaluator-alone": "--framework tensorflow --pool evaluator",
    "reduction-server": (
        "--framework torch --nodes 2 --accelerator V100:2 "
        "--pool reduction-server:replicas=4,machine=n1-highcpu-16"
    ),
    "tpu-v3": "--framework tensorflow --accelerator tpu-v3:8 --region europe-west4",
    "tpu-slice": "--framework jax --accelerator tpu-v5e --pool primary:topology=4x4",
    "sdist": "--framework torch --accelerator T4 --package sdist",
    "sdist-prebuilt": f"--package sdist --image {PREBUILT}/ray-cpu.2-47.py311:latest",
    "image": "--package image --image-repo us-docker.pkg.dev/my-project/jobs/train",
    "options": (
        "--accelerator H100:8 --flex-start --max-wait 2h --timeout 1d --label team=vision "
        "--tensorboard 123 --service-account trainer@my-project.iam.gserviceaccount.com "
        "--network projects/42/global/networks/vpc "
        "--encryption-key projects/p/locations/us-central1/keyRings/r/cryptoKeys/k "
        "--secret HUB_TOKEN --secret KEY=api-key:3"
    ),
}


@pytest.fixture
def dry_run(capsys, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    write("train.py", "pass")

    def run(flags, where=WHERE):
        main(["submit", "train.py", "--dry-run", *shlex.split(f"{where} {flags}")])
        return "".join(capsys.readouterr())

    return run


def pools_in(printed):
    return request_in(printed)["customJob"]["jobSpec"]["workerPoolSpecs"]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_request_for_each_shape(dry_run, shape):
    request = request_in(dry_run(SHAPES[shape]))
    job_id = request["customJob"]["labels"]["dtrain-id"]
    assert_golden(Path(__file__).with_name("requests") / f"{shape}.json", request, job_id)


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax", "none"])
def test_no_default_is_a_prebuilt_image(dry_run, framework):
    reduced = "--nodes 2 --accelerator T4 --pool reduction-server"
    for flags in ("--package sdist", "--accelerator tpu-v5e:8", reduced):
        image = pools_in(dry_run(f"--framework {framework} {flags}"))[0]["containerSpec"]["imageUri"]
        assert image.startswith("python:3.")


@pytest.mark.parametrize("machine", ["n4-standard-8", "g4-standard-48", "a4-highgpu-8g", "a2-highgpu-1g"])
@pytest.mark.parametrize("disk", ["", "--disk 500G"])
def test_each_machine_gets_a_disk_that_it_boots_from(dry_run, machine, disk):
    check_job(request_in(dry_run(f"--machine {machine} {disk}"))["customJob"], exists=None)


@pytest.mark.parametrize(
    ("flags", "xla"),
    [("", ["2.9"]), ("--pip 'torch<2.9'", ["2.8"]), ("--pip torch_xla==2.7.0", []), ("--image my/own", [])],
)
def test_torch_on_a_tpu_gets_a_torch_xla_and_the_torch_that_it_needs(dry_run, flags, xla):
    write("train.py", "import torch")
    printed = dry_run(f"--accelerator tpu-v5e:4 {flags}")
    assert re.findall(r"package +torch-xla\[tpu]==(\S+)\.\*", printed) == xla
    if xla:
        assert re.findall(r"package +torch==(\S+)", printed) == [f"{xla[0]}.*"]
    assert ("the build for TPUs, where the kernel has" in printed) == (not flags)


def test_tensorflow_on_a_tpu_gets_googles_build_and_its_libtpu(dry_run):
    write("train.py", "import tensorflow")
    printed = dry_run("--accelerator tpu-v5e:8")
    program = pools_in(printed)[0]["containerSpec"]
    assert (program["imageUri"], {"--libtpu", "--pjrt"} <= {*program["args"]}) == ("python:3.10", True)
    assert "tensorflow-2.15.0-cp310" in printed and not re.search(
        r"package +(tensorflow|keras)\S*==", printed
    )
    assert "--libtpu" not in dry_run("--accelerator tpu-v5e:8 --image my/own")


def test_torch_on_a_tpu_is_pointed_to_it_and_may_start_a_process_for_each_chip(monkeypatch):
    pool = tpus.fill_in(Pool("primary", accelerator=Accelerator("TPU-V5E", 16)))
    [*_, node] = VertexBackend(VertexOptions()).layout([pool], "torch").nodes
    for name, value in {**node.env, "DTRAIN_FRAMEWORK": "torch"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(device=lambda: "xla:0"))
    assert dtrain.device() == "xla:0"
    assert frameworks.spawns_ranks({"torch_xla.launch"})


def test_a_dry_run_imports_no_sdk(dry_run):
    code = "import sys; from jupyter_dtrain.views.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    words = ["submit", "train.py", "--dry-run", *WHERE.split()]
    loaded = subprocess.check_output([sys.executable, "-c", code, *words], text=True).splitlines()[-1].split()
    assert "jupyter_dtrain.backends.vertex.request" in loaded
    assert {"google.auth", "google.cloud.aiplatform_v1", "gcsfs", "fsspec", "requests"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("flags", "machine", "shape"),
    [
        ("--accelerator A100:2", "a2-highgpu-2g", "1 node × 2 procs"),
        ("--accelerator a100-80gb", "a2-ultragpu-1g", "1 node × 1 proc"),
        ("--accelerator gpu:2", "g2-standard-24", "1 node × 2 procs"),
        ("--accelerator T4:4", "n1-standard-16", "1 node × 4 procs"),
        ("--accelerator L4 --memory 60G", "g2-standard-16", "1 node × 1 proc"),
        ("--cpus 20", "n1-standard-32", "1 node × 1 proc"),
        ("--machine a2-highgpu-4g", "a2-highgpu-4g", "1 node × 4 procs"),
        ("--accelerator tpu-v6e:8", "ct6e-standard-8t", "1 node × 1 proc"),
        ("--accelerator tpu-v5e:16", "ct5lp-hightpu-4t", "4 nodes × 1 proc"),
        ("--accelerator tpu-v2:32", "cloud-tpu", "4 nodes × 1 proc"),
        (
            "--nodes 2 --accelerator T4:2 --pool reduction-server:replicas=4",
            "n1-standard-8",
            "2 nodes × 2 procs",
        ),
    ],
)
def test_the_machine_and_the_ranks_follow_from_the_flags(dry_run, flags, machine, shape):
    printed = dry_run(flags)
    assert pools_in(printed)[0]["machineSpec"]["machineType"] == machine
    assert f"shape      {shape}\n" in printed


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--accelerator A100:3", "Nearest: a2-highgpu-4g with A100:4, or a2-highgpu-2g with A100:2."),
        (
            "--machine n1-standard-32 --accelerator V100:1",
            "It takes T4:2 or 4; P4:2 or 4; V100:4 or 8. Nearest: n1-standard-8",
        ),
        (
            "--machine e2-standard-8 --accelerator T4",
            "takes no accelerator. Nearest: n1-standard-4 with T4:1",
        ),
        ("--machine a2-highgpu-1g --accelerator none", "can't have no GPU"),
        ("--machine n1-standard-2", "Vertex does not offer n1-standard-2"),
        ("--accelerator K80", "Vertex offers no K80. Use T4."),
        ("--accelerator L4 --memory 1T", "The largest is g2-standard-32"),
        ("--accelerator tpu-v5e:12", "2x4 (8)"),
        ("--accelerator tpu-v3:16", "8 cores or a multiple of 32"),
        ("--accelerator tpu-v5e:4 --nodes 2", "A TPU slice is one node"),
        ("--accelerator tpu-v5e:16 --spot", "--spot does not work for a TPU slice"),
        ("--pool reduction-server:accelerator=T4", "reducers take no accelerator"),
        ("--pool ps --pool reduction-server", "share one place"),
        ("--accelerator T4 --flex-start", "--flex-start needs one of these GPUs"),
        ("--accelerator L4 --flex-start --pool reduction-server", "the same machine in every pool"),
        ("--framework tensorflow --accelerator tpu-v6e:8", "does not support TensorFlow on TPU-V6E"),
        ("--framework tensorflow --accelerator tpu-v3:32", "needs Google's own entry point"),
        ("--framework tensorflow --accelerator tpu-v3:8 --pip tensorflow", "needs its own build"),
        ("--framework torch --accelerator tpu-v5e:4 --pip torch==2.12.0", "torch_xla of its own version"),
        ("--accelerator H200:8 --network projects/1/global/networks/a", "can't peer with H200"),
        ("--machine a3-megagpu-8g --network projects/1/global/networks/a", "can't peer with H100-MEGA"),
        ("--secret KEY=api-key", "needs --service-account"),
        ("--package image", "Add --image-repo"),
        ("--staging s3://bucket", "Give gs://BUCKET"),
        ("--region us-central1-a", "a region, and not a zone"),
        ("--label Team=x", "lowercase"),
        ("--tensorboard 1", "needs --service-account"),
        ("--endpoint http://vertex.test", "Plain HTTP is only for an emulator"),
        ("--secret HUB_TOKEN=swordfish-0123", "holds the value of the secret HUB_TOKEN"),
        ("--secret KEY=a/b --service-account a@b", "a secret's name in Secret Manager"),
    ],
)
def test_what_vertex_would_refuse_is_refused_at_once(dry_run, flags, said):
    printed = dry_run(flags)
    assert said in printed
    assert "Request" not in printed


def test_refusals_come_together(dry_run):
    assert "4 things need fixing" in dry_run("--accelerator A100:3 --disk 10G --nodse 2", "--backend vertex")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--machine z9-future-8", "not in our table"),
        ("--framework torch --nodes 2 --pool reduction-server", "Reduction Server can't help here"),
        (
            "--framework torch --nodes 8 --accelerator A100:8 --pool reduction-server:replicas=4",
            "Give it replicas=25.",
        ),
        (
            "--framework torch --nodes 5 --machine n1-highmem-96 --accelerator V100:8 "
            "--pool reduction-server",
            "Give it replicas=16.",
        ),
        ("--accelerator H100:2", "only with --spot or --flex-start"),
        ("--framework torch --accelerator tpu-7x:4 --image python:3.11", "needs Python 3.12 or newer"),
        ("--accelerator GB200:4", "only from a reservation"),
        (f"--image {PREBUILT}/pytorch-gpu.2-4.py310:latest", "past its published end of availability"),
    ],
)
def test_warnings(dry_run, flags, said):
    printed = dry_run(flags)
    assert said in printed
    assert pools_in(printed)
    assert "swordfish" not in printed


def test_syntax_is_judged_by_the_python_of_the_image(dry_run):
    write("train.py", "try: pass\nexcept* OSError: pass")
    assert "the nodes' Python 3.10 can't read this" in dry_run("--image python:3.10")
    assert pools_in(dry_run(""))


def test_project_and_region_default_as_googles_tools_do(dry_run, monkeypatch):
    def parent():
        return request_in(dry_run("", "--backend vertex --staging gs://my-bucket"))["parent"]

    assert parent() == "projects/<the credentials' project>/locations/us-central1"
    gcloud = Path(os.environ["CLOUDSDK_CONFIG"])
    write(gcloud / "active_config", "work\n")
    write(gcloud / "configurations/config_work", "[core]\nproject = from-gcloud\n[ai]\nregion = asia-east1")
    assert parent() == "projects/from-gcloud/locations/asia-east1"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(write("key.json", '{"project_id": "from-key"}')))
    assert parent() == "projects/from-key/locations/asia-east1"
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "from-variable")
    monkeypatch.setenv("CLOUD_ML_REGION", "europe-west4")
    assert parent() == "projects/from-variable/locations/europe-west4"
