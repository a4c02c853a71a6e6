"""Jobs on real Ray nodes, beyond the contract: on a running cluster, and on their own."""

import contextlib
import json
import os
import re
import shutil

import pytest

from tests.harnesses.codeflare import words
from tests.standins.kubernetes import Tenancy
from tests.standins.kubernetes.operators import SLOW_IMAGE, admitted
from tests.standins.kubernetes.proxies import Server, empty_dashboard
from tests.standins.s3 import s3_server
from tests.support.jobs import Gate, command, failure_of, kill_follower, status, submit, until, write
from tests.support.notebooks import EXAMPLES, papermill

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("codeflare")]


@pytest.fixture
def s3(monkeypatch):
    with s3_server() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield variables


@pytest.fixture
def elsewhere(tmp_path):
    """Returns a function that runs the command as if on another machine."""

    def run(flags, *typed):
        return command(
            *typed, *words(flags), env={**os.environ, "DTRAIN_HOME": str(tmp_path / "other")}
        ).stdout

    return run


def test_a_running_cluster_is_not_altered_and_no_decoy_is_called(
    on_codeflare, shared_team, kubernetes, kernel
):
    team = shared_team
    team.create("secrets", "hub", stringData={"token": "swordfish-0123"})
    before = team.get("rayclusters", "shared")
    with contextlib.closing(Server(empty_dashboard, kubernetes.plane)) as decoy:
        spec = {
            "to": {"name": "other-head-svc"},
            "port": {"targetPort": "dashboard"},
            "tls": {"termination": "edge"},
        }
        team.create(
            "routes",
            "a-decoy",
            labels={"ray.io/cluster-name": "shared"},
            spec=spec,
            status=admitted(decoy.host),
        )
        kernel.run(
            "import logging, os, sys; before = dict(os.environ), logging.root.level, logging.root.handlers[:]"
        )
        cell = "print(os.environ['T'], os.environ['T'][::-1])"
        line = " ".join(words(on_codeflare.flags))
        kernel.run(f"%%dtrain submit {line} --secret T=hub/token --wait --as job\n{cell}")
        kernel.run("assert job.logs(0) == '*** 3210-hsifdrows\\n', job.logs()")
        kernel.run("assert before == (dict(os.environ), logging.root.level, logging.root.handlers)")
        kernel.run("assert not {'codeflare_sdk', 'kubernetes', 'ray'} & sys.modules.keys()")
    assert decoy.calls == []
    assert team.get("rayclusters", "shared") == before


def test_others_jobs_are_listed_read_cancelled_and_deleted(shared_team, kubernetes, project, elsewhere):
    dashboard = kubernetes.operator.dashboard(shared_team.name, "shared")
    dashboard.submit({"submission_id": "theirs", "entrypoint": "echo from a colleague; sleep 600"})
    job = submit("print('from a laptop')", **shared_team.flags, cluster="shared").wait()
    until(lambda: "from a colleague" in dashboard.job_log("theirs").splitlines())
    listed = {each["name"]: each for each in json.loads(elsewhere(shared_team.flags, "list", "--json"))}
    assert listed["theirs"]["state"] == "running" and job.id in str(listed)
    assert "from a laptop" in elsewhere(shared_team.flags, "logs", job.id)
    assert "from a colleague" in elsewhere(shared_team.flags, "logs", "theirs")
    elsewhere(shared_team.flags, "cancel", "theirs")
    assert dashboard.job("theirs")["status"] == "STOPPED"
    elsewhere(shared_team.flags, "delete", "theirs")
    assert dashboard.job("theirs") is None


@pytest.mark.parametrize("from_afar", [False, True])
def test_a_job_in_a_queue_says_so_and_can_be_cancelled(team, kubernetes, elsewhere, from_afar):
    team.create("localqueues", "usual", annotations={"kueue.x-k8s.io/default-queue": "true"})
    team.habits.full_queues.add("usual")
    kubernetes.gateways.lose_reply_to = "/rayjobs$"
    job = submit("pass", **team.flags)
    until(lambda: "not admitted by the queue usual: couldn't" in status(job)["activity"])
    assert (team.clusters(), kubernetes.gateways.lose_reply_to) == ([f"dtrain-{job.id}"], None)
    if from_afar:
        elsewhere(team.flags, "cancel", job.id)
        assert "removed while it was starting" in failure_of(job)
    else:
        job.cancel()
        assert job.state == "cancelled"
    assert team.clusters() == []


def test_an_old_kuberay_that_drops_the_deadline_for_starting_is_told_of(team, kubernetes, monkeypatch):
    monkeypatch.setattr(kubernetes.gateways, "unknown_fields", ["preRunningDeadlineSeconds"])
    job = submit("pass", **team.flags, image=SLOW_IMAGE)
    until(lambda: "Pulling" in status(job)["activity"])
    job.cancel()
    assert "can't enforce --start-timeout" in str(status(job)["warnings"])


def test_a_token_that_expires_in_the_queue_does_not_cost_the_job_its_place(team, kubernetes, monkeypatch):
    team.create("localqueues", "usual")
    team.habits.full_queues.add("usual")
    job = submit("pass", **team.flags, queue="usual")
    until(lambda: "not admitted" in status(job)["activity"])
    place = team.get("rayjobs", f"dtrain-{job.id}")["metadata"]["uid"]
    with monkeypatch.context() as patch:
        patch.setattr(kubernetes.gateways, "tokens_have_expired", True)
        until(lambda: re.match("lost contact: .* has expired", status(job)["activity"]))
    until(lambda: "not admitted" in status(job)["activity"] or job.error)
    assert not job.error and team.get("rayjobs", f"dtrain-{job.id}")["metadata"]["uid"] == place
    job.cancel()
    assert team.clusters() == []


@pytest.fixture
def on_its_own(team):
    """All of one shape, so that Ray is started once. With no Route, they go through the API server."""
    team.habits.runs_ray, team.habits.publishes = True, False
    team.create("secrets", "hub", stringData={"HUB_TOKEN": "swordfish-0123"})
    return lambda code, **flags: submit(code, nodes=2, secret="HUB_TOKEN=hub", **team.flags, **flags)


def test_a_jobs_own_cluster_goes_once_the_output_is_fetched(on_its_own, team, elsewhere, project):
    gate = Gate(project)
    job = on_its_own(
        f"token = os.environ['HUB_TOKEN']; print(token, token[::-1])\n{gate.code}\nx = 7", pull="x"
    )
    until(lambda: job.logs(1) == "*** 3210-hsifdrows\n" or job.error, timeout=240)
    assert "secretKeyRef" in str(team.all("rayjobs")) and "swordfish" not in str(team.all("rayjobs"))
    (listed,) = json.loads(elsewhere(team.flags, "list", "--json"))
    assert (listed["id"], listed["state"]) == (job.id, "running")
    gate.open()
    assert job.result("x") == 7
    assert team.names("rayjobs") == []
    until(lambda: not team.clusters())


def test_a_bad_requirement_is_named_and_leaves_no_cluster(on_its_own, team):
    assert "no-such-package" in failure_of(on_its_own("pass", pip="no-such-package"))
    until(lambda: not team.clusters())


def test_a_preempted_job_queues_again_and_leaves_no_cluster_though_its_followers_die(on_its_own, team):
    team.create("localqueues", "usual")
    job = on_its_own("print('up'); time.sleep(600)", queue="usual", retries=1)
    until(lambda: job.logs().count("up") == 2 or job.error, timeout=240)
    kill_follower(job.id)
    team.habits.full_queues.add("usual")
    until(lambda: team.get("rayjobs", f"dtrain-{job.id}")["spec"].get("suspend"))
    team.delete("rayclusters", *team.names("rayclusters"))  # as KubeRay does for a suspended RayJob
    until(lambda: "not admitted" in status(job)["activity"] or job.error)
    assert team.clusters() == [f"dtrain-{job.id}-2"] and "Kueue took the job's cluster away" in job.logs()
    kill_follower(job.id)
    job.cancel()
    assert (job.state, team.clusters()) == ("cancelled", [])


def abandon(start, team, project):
    """Runs a job whose user's machine goes away, and waits until its cluster has gone too."""
    gate = Gate(project)
    job = start(f"print('up')\n{gate.code}\nprint('done'); x = 7")
    until(lambda: job.logs().count("up") == 2 or job.error, timeout=240)
    kill_follower(job.id)
    gate.open()
    until(lambda: not team.names("rayclusters"))
    return job


def test_staged_output_outlives_an_abandoned_cluster(on_its_own, team, project, s3, elsewhere):
    job = abandon(lambda code: on_its_own(code, staging="s3://bucket/runs", pull="x"), team, project)
    assert elsewhere(team.flags, "logs", job.id).count("done") == 2
    assert (job.result("x"), job.logs(1)) == (7, "up\ndone\n")
    assert team.clusters() == []


def test_output_that_nobody_fetched_expires_and_says_so(on_its_own, team, project):
    job = abandon(lambda code: on_its_own(code, grace=1), team, project)
    assert "the job succeeded, but its output expired" in failure_of(job)
    assert team.clusters() == []


@pytest.mark.timeout(600)
@pytest.mark.example
def test_the_fraud_detection_example(kubernetes, project, s3):
    team = Tenancy(kubernetes, runs_ray=True)
    team.create("secrets", "my-storage", stringData=s3)
    write(
        "dtrain.toml",
        "[defaults]\n"
        + "".join(f"{key} = {json.dumps(team.flags[key])}\n" for key in ("kubeconfig", "ca", "poll")),
    )
    shutil.copy(EXAMPLES / "05-fraud-detection.ipynb", "in.ipynb")
    shutil.copytree(EXAMPLES / "05-fraud-detection", "05-fraud-detection")
    code, outputs = papermill("-p", "size", "small", "-p", "bucket", "bucket")
    assert code == 0, outputs[-1]
    printed = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"held-out payments: ([\d.]+)%", printed)[1]) >= 93
    assert "Cluster fraud is down." in printed and team.clusters() == []
