"""The stand-in for Vertex AI, through the real SDKs."""

import gzip
import hashlib
import io
import json
import os
import tarfile
import time

import psutil
import pytest
import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import aiplatform_v1
from google.cloud import logging as cloud_logging

from tests.standins.vertex import Vertex
from tests.support.jobs import until
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

PARENT = f"projects/{Vertex.project}/locations/{Vertex.region}"
PREBUILT = "us-docker.pkg.dev/vertex-ai/training/ray-cpu.2-47.py311:latest"
REDUCER = "us-docker.pkg.dev/vertex-ai-restricted/training/reductionserver:latest"
SLEEP = "import time; time.sleep(100)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Vertex(tmp_path_factory.mktemp("vertex")) as vertex:
        yield vertex


@pytest.fixture
def vertex(server):
    yield server
    server.reset()


def options(vertex):
    return {"credentials": AnonymousCredentials(), "client_options": {"api_endpoint": vertex.endpoint}}


@pytest.fixture
def client(vertex):
    return aiplatform_v1.JobServiceClient(transport="rest", **options(vertex))


def pool(code="pass", *args, replicas=1, env=(), image="python:3.11", **machine):
    """Returns a worker pool that runs the code, with the mounted bucket in its variable `bucket`."""
    code = f"import json, os, pathlib, sys, time\nbucket = pathlib.Path(os.environ['BUCKET'])\n{code}"
    variables = {"BUCKET": f"/gcs/{Vertex.bucket}", **dict(env)}
    return {
        "machine_spec": {"machine_type": "n1-standard-4", **machine},
        "replica_count": replicas,
        "container_spec": {
            "image_uri": image,
            "command": ["python3", "-c", code],
            "args": args,
            "env": [{"name": name, "value": value} for name, value in variables.items()],
        },
    }


def create(client, *pools, labels=None, **spec):
    job = {"display_name": "test", "labels": labels, "job_spec": {"worker_pool_specs": pools, **spec}}
    return client.create_custom_job(parent=PARENT, custom_job=job).name


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def state(vertex):
    return vertex.jobs[-1]["state"].removeprefix("JOB_STATE_")


def outcome(vertex):
    until(lambda: "endTime" in vertex.jobs[-1])
    return state(vertex)


def test_replicas_get_vertexs_variables_and_others_stop_with_the_primary(vertex, client):
    report = (
        "(bucket / ('env' + os.environ['RANK'])).write_text(json.dumps([dict(os.environ), sys.argv[1:]]))"
    )
    primary = f"{report}\nwhile not (bucket / 'go').exists(): time.sleep(0.02)"
    worker = pool(f"{report}\n{SLEEP}", "$(A) $$(A) $(B) $$", env={"A": "r$(RANK)"})
    reducers = pool(replicas=2, image=REDUCER, machine_type="n1-highcpu-16")
    vertex.faults.hold_replicas = {"workerpool1-0"}
    create(client, pool(primary), worker, reducers, base_output_directory={"output_uri_prefix": "gs://out/a"})
    until(lambda: vertex.objects("env0"))
    assert state(vertex) == "PENDING"
    vertex.faults.hold_replicas.clear()
    until(lambda: vertex.objects("env1") and state(vertex) == "RUNNING")
    vertex.put("go", b"")
    assert outcome(vertex) == "SUCCEEDED"
    variables, arguments = json.loads(vertex.get("env1"))
    assert arguments == ["r1 $(A) $(B) $"]
    assert (variables["WORLD_SIZE"], variables["AIP_MODEL_DIR"]) == ("4", "gs://out/a/model/")
    assert json.loads(variables["CLUSTER_SPEC"])["task"] == {"type": "workerpool1", "index": 0}
    assert variables["PYTHONPATH"] == os.environ["PYTHONPATH"]
    assert "DTRAIN_HOME" not in variables


@pytest.mark.parametrize(
    ("pools", "spec", "words"),
    [
        ([pool(replicas=2)], {}, r"worker_pool_specs\[0\].replica_count"),
        ([{}, pool()], {}, "Required field"),
        ([pool(), pool(image=REDUCER)], {}, "third worker pool"),
        ([pool(accelerator_type="NVIDIA_L4", accelerator_count=1)], {}, "not supported for machine"),
        ([pool(machine_type="a2-highgpu-2g")], {}, "requires an accelerator"),
        ([pool(machine_type="ct5lp-hightpu-1t", tpu_topology="2x2")], {}, "topology"),
        ([pool(machine_type="n4-standard-4")], {}, "boot_disk_type"),
        (
            [pool(machine_type="a4-highgpu-8g", accelerator_type="NVIDIA_B200", accelerator_count=8)],
            {"network": "projects/1/global/networks/vpc"},
            "peering is not supported",
        ),
        ([pool(env={"A-B": "x"})], {}, "C identifier"),
        ([pool(env={"A": ""})], {}, r"env\[1\].value"),
        ([pool()], {"labels": {"Bad Key": "x"}}, "labels"),
        ([pool()], {"scheduling": {"strategy": "FLEX_START"}}, "requires L4"),
    ],
)
def test_a_bad_job_is_refused(vertex, client, pools, spec, words):
    with pytest.raises(exceptions.BadRequest, match=words):
        create(client, *pools, **spec)
    assert vertex.jobs == []


def test_a_failing_worker_fails_the_job_and_the_error_comes_late(vertex, client):
    vertex.faults.error_delay = 600
    name = create(client, pool(SLEEP), pool("sys.exit(7)"))
    assert outcome(vertex) == "FAILED"
    assert "error" not in vertex.jobs[0]
    vertex.faults.error_delay = 0
    assert (
        "workerpool1-0 exited with a non-zero status of 7" in client.get_custom_job(name=name).error.message
    )
    with pytest.raises(exceptions.BadRequest, match="cannot be canceled"):
        client.cancel_custom_job(name=name)
    client.delete_custom_job(name=name).result()
    assert vertex.jobs == []


def test_cancel_kills_what_ignores_sigterm_even_in_another_session(vertex, client):
    vertex.faults.stop_grace = 600
    code = "import signal, subprocess; signal.signal(15, signal.SIG_IGN)\n"
    code += "child = subprocess.Popen(['sleep', '100'], start_new_session=True)\n"
    name = create(client, pool(f"{code}(bucket / 'pid').write_text(str(child.pid))\n{SLEEP}"))
    until(lambda: vertex.objects("pid"))
    child = psutil.Process(int(vertex.get("pid")))
    with pytest.raises(exceptions.BadRequest, match="cannot be deleted"):
        client.delete_custom_job(name=name)
    client.cancel_custom_job(name=name)
    assert state(vertex) == "CANCELLING"
    vertex.faults.stop_grace = 0.5
    assert outcome(vertex) == "CANCELLED"
    until(lambda: is_dead(child), timeout=60)  # before it would end by itself


def test_timeout_restart_and_out_of_memory(vertex, client):
    create(client, pool(SLEEP), scheduling={"timeout": "1s"})
    assert outcome(vertex) == "CANCELLED"
    starts = pool(f"(bucket / f'start{{os.getpid()}}').touch()\n{SLEEP}")
    create(client, starts, starts, scheduling={"restart_job_on_worker_restart": True})
    until(lambda: len(vertex.objects("start")) == 2)
    vertex.restart("workerpool1-0")
    until(lambda: len(vertex.objects("start")) == 4)
    vertex.out_of_memory("workerpool0-0")
    assert "ran out of memory" in until(lambda: vertex.jobs[-1].get("error"))["message"]


@pytest.mark.parametrize(("strategy", "tries"), [("STANDARD", 4), ("SPOT", 7)])
def test_a_stockout_is_retried_although_retries_are_disabled(vertex, client, strategy, tries):
    vertex.faults.stockout = 10
    create(client, pool(), scheduling={"disable_retries": True, "strategy": strategy})
    assert (outcome(vertex), vertex.faults.stockout) == ("FAILED", 10 - tries)


def test_a_withdrawn_image_cannot_be_pulled(vertex, client):
    create(client, pool(image="us-docker.pkg.dev/vertex-ai/training/pytorch-gpu.2-4.py310:latest"))
    assert outcome(vertex) == "FAILED"


def test_only_a_named_account_reaches_secret_manager(vertex, client):
    vertex.secrets[name := f"projects/{vertex.project}/secrets/key/versions/1"] = "kept"
    code = "from jupyter_dtrain.backends.vertex import bootstrap; bootstrap._read_secret(*sys.argv[1:])"
    reader = pool(code, vertex.endpoint, name)
    create(client, reader)
    assert outcome(vertex) == "FAILED"
    create(client, reader, service_account="a@b.iam.gserviceaccount.com")
    assert outcome(vertex) == "SUCCEEDED"


def test_a_job_whose_reply_was_lost_is_found_by_its_label(vertex, client):
    vertex.faults.stay_queued = True
    for _ in range(11):
        create(client, pool(), labels={"id": "other"})
    vertex.faults.lose_create_replies, vertex.faults.list_lag = 1, 100
    with pytest.raises(requests.ConnectionError):
        create(client, pool(), labels={"id": "lost"})

    def listed(text):
        return len(list(client.list_custom_jobs({"parent": PARENT, "filter": text})))

    assert listed("labels.id=lost") == 0
    vertex.faults.list_lag = 0
    assert (listed("labels.id=lost"), listed('labels.id:* AND state="JOB_STATE_QUEUED"')) == (1, 12)


@pytest.mark.parametrize(
    ("fault", "value", "error", "words"),
    [
        ("quota", True, exceptions.TooManyRequests, "custom_model_training_cpus"),
        ("permission_denied", True, exceptions.Forbidden, "customJobs.create"),
        ("api_disabled", True, exceptions.Forbidden, "is disabled"),
        ("outage", 503, exceptions.ServiceUnavailable, "unavailable"),
        ("fail_next", [429], exceptions.TooManyRequests, "per minute"),
    ],
)
def test_faults_reach_the_client_as_googles_errors(vertex, client, fault, value, error, words):
    setattr(vertex.faults, fault, value)
    with pytest.raises(error, match=words):
        create(client, pool())


def test_logs_are_paged_repeated_and_rationed(vertex, client):
    name = create(client, pool("for n in range(120): print(n)\nprint('bar', file=sys.stderr)"))
    outcome(vertex)
    time.sleep(vertex.faults.log_delay)
    logs = cloud_logging.Client(project=vertex.project, _use_grpc=False, **options(vertex))
    wanted = f'resource.labels.job_id=("1" OR "{name.split("/")[-1]}") resource.labels.task_name!="service"'
    entries = list(logs.list_entries(filter_=wanted))
    texts = {
        each.insert_id: each.payload if isinstance(each.payload, str) else each.payload["message"]
        for each in entries
        if each.severity == "INFO"
    }
    assert list(texts.values()) == [str(n) for n in range(120)]
    assert len(entries) > 121
    with pytest.raises(exceptions.TooManyRequests):
        for _ in range(60):
            list(logs.list_entries(filter_=wanted))
    assert len(vertex.log_calls) == 61


def test_the_mount_shows_only_closed_files_and_follows_deletions(vertex, client):
    from gcsfs.core import GCSFileSystem

    files = GCSFileSystem(project=vertex.project, token="anon", endpoint_url=vertex.storage_endpoint)
    files.pipe(f"{vertex.bucket}/mount/wait", b"x\r")
    assert vertex.get("mount/wait") == b"x\r"
    code = """
with open(bucket / "mount/slow", "w") as slow:
    print("first", file=slow, flush=True)
    (bucket / "mount/open").touch()
    while (bucket / "mount/wait").exists(): time.sleep(0.02)
    print("second", file=slow)
(bucket / "mount/open").unlink()
"""
    create(client, pool(code))
    until(lambda: vertex.objects("mount/open"))
    assert not vertex.objects("mount/slow")
    files.rm_file(f"{vertex.bucket}/mount/wait")
    assert outcome(vertex) == "SUCCEEDED"
    assert vertex.objects("mount/") == ["mount/slow"]
    assert files.cat(f"{vertex.bucket}/mount/slow") == b"first\nsecond\n"


def test_a_package_is_installed_and_run(vertex, client, tmp_path):
    wheel = build_wheel(tmp_path, "trainer", "1", code="import sys; open(sys.argv[1], 'w').close(); exit()")
    vertex.put(wheel.name, wheel.read_bytes())
    package = {
        "executor_image_uri": PREBUILT,
        "package_uris": [f"gs://{vertex.bucket}/{wheel.name}"],
        "python_module": "trainer.task",
        "args": [f"/gcs/{vertex.bucket}/trained"],
    }
    machine = {"machine_type": "n1-standard-4"}
    create(client, {"machine_spec": machine, "replica_count": 1, "python_package_spec": package})
    assert outcome(vertex) == "SUCCEEDED"
    assert vertex.objects("trained")


def test_an_image_runs_its_entrypoint_and_only_by_digest(vertex, client):
    def publish(kind, content):
        # A bucket named v2 serves the same paths as a registry does.
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        requests.put(f"{vertex.storage_endpoint}/v2/job/{kind}/{digest}", data).raise_for_status()
        return {"digest": digest, "size": len(data)}

    requests.post(f"{vertex.storage_endpoint}/storage/v1/b", json={"name": "v2"}).raise_for_status()
    layer, script = io.BytesIO(), b'cp "$SELF" "$1"'
    with tarfile.open(fileobj=layer, mode="w:gz") as archive:
        member = tarfile.TarInfo("opt/dtrain/run")
        member.size = len(script)
        archive.addfile(member, io.BytesIO(script))
    run = {"Entrypoint": ["sh", "/opt/dtrain/run"], "Env": ["SELF=/opt/dtrain/run"]}
    diff_id = f"sha256:{hashlib.sha256(gzip.decompress(layer.getvalue())).hexdigest()}"
    config = {"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": [diff_id]}, "config": run}
    manifest = {"config": publish("blobs", config), "layers": [publish("blobs", layer.getvalue())]}
    image = f"{vertex.storage_endpoint.removeprefix('http://')}/job"
    for reference, expected in [
        (":1", "FAILED"),
        (f"@{publish('manifests', manifest)['digest']}", "SUCCEEDED"),
    ]:
        container = {"image_uri": image + reference, "args": [f"/gcs/{vertex.bucket}/copy"]}
        create(client, pool() | {"container_spec": container})
        assert outcome(vertex) == expected
    assert vertex.get("copy") == script


def test_a_secret_needs_the_metadata_servers_token(vertex):
    name = f"projects/{vertex.project}/secrets/key/versions"
    vertex.secrets[f"{name}/1"] = "abc"
    url = f"{vertex.endpoint}/v1/{name}/latest:access"
    assert requests.get(url).status_code == 401
    token_url = f"{vertex.endpoint}/computeMetadata/v1/instance/service-accounts/default/token"
    token = requests.get(token_url, headers={"Metadata-Flavor": "Google"}).json()["access_token"]
    assert requests.get(url, headers={"Authorization": f"Bearer {token}"}).json()["payload"]["data"] == "YWJj"


def test_models_have_versions(vertex):
    models = aiplatform_v1.ModelServiceClient(transport="rest", **options(vertex))
    vertex.put("model/weights", b"1")
    model = {
        "display_name": "net",
        "labels": {"job": "a"},
        "artifact_uri": f"gs://{vertex.bucket}/model",
        "container_spec": {"image_uri": "serving:1"},
    }
    name = models.upload_model(parent=PARENT, model=model).result().model
    second = models.upload_model({"parent": PARENT, "model": model, "parent_model": name}).result()
    assert (second.model_version_id, models.get_model(name=f"{name}@2").version_id) == ("2", "2")
    assert [each.name for each in models.list_models({"parent": PARENT, "filter": "labels.job=a"})] == [name]
    models.delete_model_version(name=f"{name}@2").result()
    models.delete_model(name=name).result()
    assert vertex.models == []
