"""What may happen on Google Cloud, and the stand-in has no way to show."""

import json
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import google.auth as google_auth
import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError

from jupyter_dtrain.backends.batch import attempt
from jupyter_dtrain.backends.batch.bootstrap import make_shared_folder
from jupyter_dtrain.backends.batch.client import ApiError, Submission
from jupyter_dtrain.backends.batch.create_once import JobCreator
from jupyter_dtrain.backends.staging import Staging
from jupyter_dtrain.backends.vertex import VertexBackend, api, bootstrap, errors
from jupyter_dtrain.backends.vertex.client import VertexClient
from jupyter_dtrain.backends.vertex.options import VertexOptions
from jupyter_dtrain.errors import DTrainError, Refused
from jupyter_dtrain.runtime.protocol.events import segment_path
from tests.backends.batch.attempts import context_in


class Login(Credentials):
    def __init__(self, works):
        super().__init__()
        self.works = works

    def refresh(self, request):
        if not self.works:
            raise RefreshError("Reauthentication is needed.")
        self.token = "fresh"


@pytest.fixture
def signed_in(google, monkeypatch):
    """A client of the stand-in that takes its credentials from this list, as it would from gcloud's file."""
    logins = []

    def default(*_, **__):
        if not logins:
            raise DefaultCredentialsError("Your default credentials were not found. See the manual.")
        return Login(logins[-1]), google.project

    monkeypatch.setattr(google_auth, "default", default)
    monkeypatch.setattr(api, "is_loopback", lambda endpoint: False)
    return api.Api(None, google.region, google.endpoint, None), logins


def client_with(stand_in_api):
    client = VertexClient(VertexOptions(project="mine"), None)
    client.api = stand_in_api
    return client


def test_logging_in_again_reaches_a_follower_that_is_running(signed_in):
    client, logins = signed_in
    for works in (False, True):
        with pytest.raises(DTrainError, match="gcloud auth application-default login"):
            client.find_jobs()
        logins.append(works)
    assert client.find_jobs() == []


@pytest.mark.parametrize("code", [None, 408, 499, 504])
def test_a_create_that_is_slow_to_fail_is_still_looked_for(signed_in, tmp_path, monkeypatch, code):
    client, logins = signed_in
    logins.append(True)
    now = time.time

    def create_job(job):
        monkeypatch.setattr(time, "time", lambda: now() + 600)
        raise ApiError("cut off", code)

    monkeypatch.setattr(client, "create_job", create_job)
    job = JobCreator(
        client_with(client), context_in(tmp_path, {"customJob": {"jobSpec": {"workerPoolSpecs": []}}})
    )
    with pytest.raises(ApiError):
        job.create(Submission({}))
    with pytest.raises(DTrainError, match="Looking for the job"):
        job.find()


def test_a_slow_turn_does_not_use_up_the_wait_for_a_failures_reason(tmp_path, monkeypatch):
    clock, failed = [1.0], {"name": "locations/here/customJobs/1", "state": "JOB_STATE_FAILED"}
    monkeypatch.setattr(attempt, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    client = SimpleNamespace(
        project="mine", region="here", get_job=lambda _: failed, last_log_lines=lambda _: []
    )
    job = attempt.BatchAttempt(client_with(client), context_in(tmp_path, name=failed["name"]))
    monkeypatch.setattr(Staging, "fetch_events", lambda *_: clock.append(clock.pop() + 600))
    assert [job.status().finished for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("message", "interrupted"),
    [
        ("Resources are insufficient in region: here", True),
        ("STOCKOUT", True),
        ("Resources are insufficient: aiplatform.googleapis.com/custom_model_training_cpus", False),
        ("The image was not found", False),
    ],
)
def test_a_lack_of_machines_is_retried_whatever_our_advice_says(tmp_path, monkeypatch, message, interrupted):
    failed = {
        "name": "locations/here/customJobs/1",
        "state": "JOB_STATE_FAILED",
        "error": {"message": message},
    }
    client = client_with(SimpleNamespace(project="mine", get_job=lambda _: failed))
    monkeypatch.setattr(client, "explain_failure", lambda *_: "reworded")
    status = attempt.BatchAttempt(client, context_in(tmp_path, name=failed["name"])).status()
    assert (status.error, status.interrupted) == ("reworded", interrupted)


def test_a_piece_of_the_log_that_shows_early_is_fetched_once_it_is_whole(vertex, tmp_path):
    staging, line = Staging(vertex.flags["staging"], "job"), b'{"kind": "log"}\n'
    fetched = segment_path(tmp_path / "events/0-0-0", 0)
    (staging.out / "streams/0-0-0").write(b"\n")
    for written in (b"", line[:5], line):
        (staging.out / f"events/0-0-0/{fetched.name}").write(written)
        staging.fetch_events(tmp_path)
    assert fetched.read_bytes() == line


def test_an_sdk_that_is_too_old_refuses_the_job(signed_in):
    with pytest.raises(Refused, match="pip install --upgrade google-cloud-aiplatform"):
        signed_in[0].create_job({"jobSpec": {"scheduling": {"strategy": "OF_THE_FUTURE"}}})


def test_a_jobs_key_file_is_found_from_any_folder(project, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "")
    request = {"parent": "projects/mine/locations/us-central1", "_credentials": "/submitted/from/key.json"}
    VertexBackend(VertexOptions(credentials="key.json")).connect(request)
    assert os.environ["GOOGLE_APPLICATION_CREDENTIALS"] == "/submitted/from/key.json"


def test_the_other_verbs_name_a_missing_sdk(monkeypatch):
    monkeypatch.setattr(VertexBackend, "sdk", replace(VertexBackend.sdk, modules=("google.cloud.absent",)))
    with pytest.raises(Refused, match=r"jupyter-dtrain\[vertex\]"):
        VertexBackend(VertexOptions()).discover(None)


def test_a_bucket_that_could_not_be_looked_at_is_explained_when_vertex_refuses_it(
    signed_in, google, tmp_path
):
    client, logins = signed_in
    logins.append(True)
    google.add_bucket("far-away", "europe-west4")
    pool = {"machineSpec": {"machineType": "n1-standard-4"}, "replicaCount": 1}
    pools = [pool | {"containerSpec": {"imageUri": "python:3.11"}}]
    spec = {"workerPoolSpecs": pools, "baseOutputDirectory": {"outputUriPrefix": "gs://far-away/out"}}
    with pytest.raises(Refused, match=r"buckets create gs://.* --location us-central1"):
        context = context_in(tmp_path, {"customJob": {"displayName": "a", "jobSpec": spec}})
        client_with(client).create(context, Submission({}))


def test_a_project_without_billing_is_not_told_to_get_a_role():
    advice = errors.refusal(403, "This API method requires billing to be enabled.", "mine", "us-central1")
    assert advice.endswith("billing/linkedaccount?project=mine")


@pytest.mark.parametrize(
    "pools", [[f"workerpool{place}" for place in range(4)], ["chief", "worker", "ps", "evaluator"]]
)
def test_a_node_finds_its_index_under_either_naming(monkeypatch, pools):
    nodes = [{"role": role} for role in ("primary", "worker", "worker", "parameter-server", "evaluator")]
    for node, (pool, index) in enumerate([(0, 0), (1, 0), (1, 1), (2, 0), (3, 0)]):
        spec = {"cluster": {pools[0]: ["first:2222"]}, "task": {"type": pools[pool], "index": index}}
        monkeypatch.setenv("CLUSTER_SPEC", json.dumps(spec))
        assert bootstrap._locate_in_pools(nodes) == (node, "first:2222")


def test_a_node_outwaits_a_mount_that_remembers_a_folder_as_missing(tmp_path, monkeypatch):
    answers = [False, False, True]
    with monkeypatch.context() as mount:
        mount.setattr(time, "sleep", lambda seconds: None)
        mount.setattr(os.path, "isdir", lambda path: answers.pop(0))
        make_shared_folder(str(tmp_path))
    assert answers == []
