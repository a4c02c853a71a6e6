"""What is known without an account or a network: the request for each shape, refusals and warnings."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jupyter_dtrain.backends.oci import OciBackend, OciOptions
from jupyter_dtrain.backends.oci.request import DEFAULT_CONDA
from jupyter_dtrain.spec import Pool
from jupyter_dtrain.views.cli import main
from tests.backends.batch.attempts import context_in
from tests.support.jobs import write
from tests.support.plans import assert_golden, request_in

pytestmark = pytest.mark.usefixtures("project")

PROJECT = "--project ocid1.datascienceproject.oc1.iad.example"
WHERE = f"--backend oci {PROJECT} --staging oci://runs@acme/team"
SHAPES = {
    "one-node": "",
    "fixed-shape": "--machine VM.Standard2.4 --disk 200G --subnet ocid1.subnet.oc1.iad.example",
    "dask": "--framework dask --nodes 3 --cpus 4 --memory 32G --sync-to oci://results@acme/forest",
    "gpus": "--framework torch --nodes 2 --accelerator A10:2 --conda oci://envs@acme/gpu/torch_p311_v1",
    "unlike-pools": "--framework ray --nodes 3 --pool worker:accelerator=V100 --image iad.ocir.io/acme/ray:2",
    "built-image": "--package image --image-repo iad.ocir.io/acme/train",
    "options": (
        "--nodes 2 --compartment ocid1.compartment.oc1..example --subnet ocid1.subnet.oc1.iad.example "
        "--log-group ocid1.loggroup.oc1.iad.example --log ocid1.log.oc1.iad.example --tag team=vision "
        "--timeout 2h --secret HUB_TOKEN --python /opt/py/bin/python --sync-every 5m "
        "--data a=oci://sets@acme/a --mount b=oci://sets@acme/b --mount c=oci://models@other"
    ),
}


@pytest.fixture
def dry_run(capsys, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    monkeypatch.delenv("PROJECT_OCID", raising=False)
    write("train.py", "pass")

    def run(flags, where=WHERE):
        main(["submit", "train.py", "--dry-run", *shlex.split(f"{where} {flags}")])
        return "".join(capsys.readouterr())

    return run


def golden(shape):
    return Path(__file__).with_name("requests") / f"{shape}.json"


@pytest.mark.parametrize("shape", SHAPES)
def test_the_request_for_each_shape(dry_run, shape):
    request = request_in(dry_run(SHAPES[shape]).replace(DEFAULT_CONDA, "<by the kernel's Python>"))
    assert_golden(golden(shape), request, request["job"]["freeformTags"]["dtrain-id"])


def test_the_sdks_models_know_every_field_and_value_of_each_request():
    """A model drops a key that it lacks, and renames a value of an enum that it lacks."""
    from oci.base_client import BaseClient
    from oci.data_science.models import data_science_type_mapping

    client = BaseClient.__new__(BaseClient)
    client.type_mappings = BaseClient.primitive_type_map | data_science_type_mapping
    client.complex_type_mappings = data_science_type_mapping

    def present(value):
        if isinstance(value, dict):
            return {key: present(each) for key, each in value.items() if each is not None}
        return list(map(present, value)) if isinstance(value, list) else value

    for shape in SHAPES:
        request = json.loads(golden(shape).read_text())
        for key, model in (("job", "CreateJobDetails"), ("jobRun", "CreateJobRunDetails")):
            parsed = client._BaseClient__deserialize(request[key], model)
            assert present(client.sanitize_for_serialization(parsed)) == request[key], shape


def test_a_dry_run_imports_no_sdk(dry_run):
    code = "import sys; from jupyter_dtrain.views.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    words = ["submit", "train.py", "--dry-run", *WHERE.split(), "--data", "a=oci://sets@acme/a"]
    loaded = subprocess.check_output([sys.executable, "-c", code, *words], text=True).splitlines()[-1].split()
    assert "jupyter_dtrain.backends.oci.request" in loaded
    assert {"oci", "fsspec", "requests"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("flags", "shape", "size"),
    [
        ("--cpus 8", "VM.Standard.E4.Flex", (8, 64)),
        ("--memory 300G", "VM.Standard.E4.Flex", (5, 300)),
        ("--memory 1G", "VM.Standard.E4.Flex", (1, 1)),
        ("--cpus 90", "VM.Standard.E5.Flex", (90, 720)),
        ("--machine vm.standard3.flex --cpus 1.5", "VM.Standard3.Flex", (2, 16)),
        ("--machine VM.Standard.E9.Flex --cpus 3", "VM.Standard.E9.Flex", (3, 24)),
        ("--accelerator gpu", "VM.GPU.A10.1", None),
        ("--accelerator gpu:4", "BM.GPU.A10.4", None),
        ("--accelerator V100:4", "VM.GPU3.4", None),
        ("--accelerator L40S:4", "BM.GPU.L40S-NC.4", None),
        ("--accelerator A100:8", "BM.GPU4.8", None),
    ],
)
def test_a_shape_is_chosen_and_sized(dry_run, flags, shape, size):
    machine = request_in(dry_run(flags))["job"]["jobInfrastructureConfigurationDetails"]
    sized = machine.get("jobShapeConfigDetails")
    assert (machine["shapeName"], sized and (sized["ocpus"], sized["memoryInGBs"])) == (shape, size)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--spot", "--spot"),
        ("--secret KEY=ocid1.vaultsecret.oc1.iad.example", "--secret"),
        ("--disk 10G", "from 50G to 10T"),
        ("--subnet ocid1.subnet.oc1", "malformed OCID"),
        ("--log-group ocid1.log.oc1.iad.example", "the OCID of a log"),
        ("--log ocid1.log.oc1.iad.example", "--log needs --log-group"),
        ("--region iad", "us-ashburn-1"),
        ("--accelerator A100:2", "no shape has A100:2. There are A100:8"),
        ("--machine VM.GPU3.1 --accelerator A10", "VM.GPU3.1 has V100:1"),
        ("--machine VM.Standard2.1 --cpus 4", "at most 1 OCPUs"),
        ("--machine VM.Standard9.4 --cpus 4", "not a flexible shape"),
        ("--cpus 1 --memory 100G", "for each OCPU"),
        ("--cpus 500", "is that large"),
        ("--timeout 31d", "30d at most"),
        ("--image python:3.11", "add --package image"),
        ("--package image --image-repo docker.io/me/train", "only from its own registry"),
        ("--image iad.ocir.io/acme/x:1 --conda pytorch", "conda environment or in an image"),
        ("--nodes 2 --pool worker:image=iad.ocir.io/acme/x:1", "Only some pools have an image"),
        ("--package sdist", "no use for one"),
        ("--data a=oci://sets/a", "needs the bucket's namespace"),
        (" ".join(f"--data d{n}=oci://b{n}@acme" for n in range(5)), "name 5 buckets"),
        ("--tag a.b=c", "no dot or space"),
        ("--tag dtrain-id=x", "found again"),
        ("--endpoint http://example.invalid", "Plain HTTP"),
    ],
)
def test_what_oci_would_refuse_is_refused_here(dry_run, flags, said):
    printed = dry_run(flags)
    assert said in printed
    assert "Request to" not in printed


def test_all_that_is_missing_is_named_at_once(dry_run):
    printed = dry_run("", where="--backend oci")
    assert "Add --project OCID" in printed
    assert "Add --staging oci://BUCKET@NAMESPACE" in printed
    assert "mount only Object Storage" in dry_run("--staging s3://runs", where=f"--backend oci {PROJECT}")


def test_a_notebook_session_has_its_own_project(dry_run, monkeypatch):
    monkeypatch.setenv("PROJECT_OCID", "ocid1.datascienceproject.oc1.iad.session")
    request = request_in(dry_run("", where="--backend oci --staging oci://runs@acme"))
    assert request["jobRun"]["projectId"] == "ocid1.datascienceproject.oc1.iad.session"


def test_an_unknown_shape_is_left_to_oci_with_a_hint(dry_run):
    printed = " ".join(dry_run("--machine VM.GPU.A10.3").split())
    assert re.search(r"VM.GPU.A10.3 is not in our table.*VM\.GPU\.A10\.[124]", printed)


def test_all_that_the_panel_offers_is_taken():
    from jupyter_dtrain.backends.oci import machines

    for offer in OciBackend(OciOptions()).catalogue("worker"):
        assert machines.fill_in(Pool(machine=offer.machine)).accelerator == offer.accelerator


def test_a_slow_search_does_not_use_up_the_wait_for_the_log(tmp_path, monkeypatch):
    from jupyter_dtrain.backends.batch import attempt
    from jupyter_dtrain.backends.oci import client

    def last_log_lines(run):
        clock[0] += 600
        return logs.pop(0)

    clock, logs = [1.0], [[], ["the last line"]]
    run = {"id": "run", "lifecycleState": "FAILED", "logDetails": {"logId": "a"}}
    monkeypatch.setattr(attempt, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(client, "Api", lambda *_: SimpleNamespace(last_log_lines=last_log_lines))
    oracle = client.OciClient(OciOptions(), None)
    monkeypatch.setattr(oracle, "get", lambda *_: client._describe(run))
    job = attempt.BatchAttempt(oracle, context_in(tmp_path, run="run"))
    assert job.status().error == ""
    assert job.status().error.endswith("the last line")


@pytest.mark.parametrize(
    ("details", "interrupted"), [("Out of host capacity", True), ("Capacity quota exceeded", False)]
)
def test_a_lack_of_machines_is_retried_and_a_lack_of_quota_is_not(
    tmp_path, monkeypatch, details, interrupted
):
    from jupyter_dtrain.backends.batch.attempt import BatchAttempt
    from jupyter_dtrain.backends.oci import client

    run = {"id": "run", "lifecycleState": "FAILED", "lifecycleDetails": details}
    monkeypatch.setattr(client, "Api", lambda *_: None)
    oracle = client.OciClient(OciOptions(), None)
    monkeypatch.setattr(oracle, "get", lambda *_: client._describe(run))
    assert BatchAttempt(oracle, context_in(tmp_path, run="run")).status().interrupted == interrupted


def test_status_describes_each_node_group(tmp_path):
    from jupyter_dtrain.backends.oci import client

    def group(name, replicas):
        machine = {"shapeName": "VM.GPU.A10.1", "blockStorageSizeInGBs": 100}
        fields = {"jobInfrastructureConfigurationDetails": machine, "jobConfigurationDetails": {}}
        return {"name": name, "replicas": replicas, **fields}

    nodes = {
        "jobNetworkConfiguration": {"subnetId": "ours"},
        "jobNodeGroupConfigurationDetailsList": [group("primary", 1), group("worker", 3)],
    }
    request = {"job": {"projectId": "vision", "jobNodeConfigurationDetails": nodes}, "_sync_to": "oci://a@b"}
    assert client._details(context_in(tmp_path, request), {"id": "run"}) == {
        "job run": "run",
        "project": "vision",
        "subnet": "ours",
        "group primary": "1 × VM.GPU.A10.1, 100 GB of disk",
        "group worker": "3 × VM.GPU.A10.1, 100 GB of disk",
        "files": "oci://a@b",
    }


def test_another_machines_job_cannot_choose_the_store(monkeypatch):
    from jupyter_dtrain.backends.batch import discovery
    from jupyter_dtrain.backends.oci import client

    def run(job_id, staging):
        tags = {"dtrain-id": job_id, "dtrain-staging": staging}
        return {"id": "run", "jobId": "job", "compartmentId": "ours", "freeformTags": tags}

    def staged_record(job, backend):
        opened.append(job.staging)
        return {"id": job.attempt_id, "request": {"_staging": "s3://theirs"}}

    opened, listed, runs = [], [], [run("a", "s3://theirs"), run("b", "oci://runs@acme")]
    monkeypatch.setattr(discovery, "_staged_record", staged_record)
    monkeypatch.setattr(discovery.Staging, "jobs_with_secrets", lambda root: listed.append(root) or set())
    monkeypatch.setattr(client, "Api", lambda *_: SimpleNamespace(listed=lambda *_, **order: runs))
    (found,) = OciBackend(OciOptions(compartment="ours")).discover(None)
    assert opened == listed == ["oci://runs@acme"]
    assert found["record"]["request"]["_staging"] == "oci://runs@acme"
