"""The verb `cluster`, against a real API server. No Ray runs here."""

import json
import subprocess

import pytest

from tests.harnesses.codeflare import words
from tests.standins.kubernetes.operators import MISSING_IMAGE, QUEUE, SLOW_IMAGE
from tests.support.jobs import COMMAND, command, until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("codeflare")]


@pytest.fixture
def cluster(team):
    def run(*typed, check=True, **flags):
        return command("cluster", *typed, *words(team.flags | flags), check=check)

    return run


@pytest.fixture
def refusal(cluster):
    def run(*typed, **flags):
        done = cluster(*typed, check=False, **flags)
        assert done.returncode and not done.stdout and "Traceback" not in done.stderr
        return done.stderr

    return run


def test_a_clusters_life(cluster, refusal, team, kubernetes, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    team.create("localqueues", "research")
    team.habits.full_queues.add("research")
    up = [
        *("up", "trainers", "--queue=research", "--image=localhost/ray:1", "--cpus=500m:2", "--disk=20G"),
        *("--pool=worker:replicas=2,accelerator=A100:2,memory=16G:24G", "--env=A=$(B)", "--secret=HUB_TOKEN"),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "cluster", *up, *words(team.flags)], **pipes) as process:
        while "not admitted by the queue research: couldn't assign" not in (
            line := process.stderr.readline()
        ):
            assert line.startswith("Cluster trainers: "), line + process.stderr.read()
        team.habits.full_queues.clear()
        printed, _ = process.communicate()
    link = f"{kubernetes.gateways.router.url}/ray/{team.name}/trainers"
    assert printed.startswith("Cluster trainers is ready.\n") and link in printed
    assert "cpu 500m:2, ephemeral-storage 20Gi, memory 16Gi:24Gi, nvidia.com/gpu 2): running" in printed

    made = team.get("rayclusters", "trainers")
    (workers,) = made["spec"]["workerGroupSpecs"]
    assert made["metadata"]["labels"][QUEUE] == "research"
    assert (workers["replicas"], workers["rayStartParams"]["num-gpus"]) == (2, "2")
    assert "NVIDIA-A100-SXM4-40GB" in str(workers["template"]["spec"]["affinity"])
    assert {"name": "A", "value": "$$(B)"} in workers["template"]["spec"]["containers"][0]["env"]
    assert "swordfish" not in str(made) and team.names("secrets") == ["trainers-dtrain"]

    assert "is ready" in cluster(*up).stdout
    assert "with other settings" in refusal(*up, "--memory=2G")
    monkeypatch.setenv("HUB_TOKEN", "another-0123")
    assert "with other settings" in refusal(*up)
    assert team.get("rayclusters", "trainers") == made
    (listed,) = json.loads(cluster("list", "--json").stdout)
    assert (listed["state"], listed["shape"], listed["link"]) == ("ready", "head + 2 workers × 2 GPUs", link)

    cluster("down", "trainers")
    assert team.clusters() == []
    until(lambda: not team.names("secrets"))
    assert "There is no cluster trainers" in refusal("down", "trainers")


def test_a_cluster_that_does_not_start_says_why_and_is_removed(refusal, team, kubernetes, monkeypatch):
    def await_the_pull(call):
        """So the time to start runs only once the stand-in has had its turn."""
        if call.method == "POST" and call.path.endswith("/rayclusters"):
            until(lambda: "ImagePullBackOff" in str(team.all("pods")))

    monkeypatch.setattr(kubernetes.gateways, "before_reply", await_the_pull)
    said = refusal("up", "trainers", image=MISSING_IMAGE, start_timeout=1)
    assert f"did not start within 1 s: the image {MISSING_IMAGE} can't be pulled: manifest unknown" in said
    assert team.clusters() == []


def test_a_lost_reply_makes_one_cluster(cluster, team, kubernetes):
    kubernetes.gateways.lose_reply_to = "/rayclusters$"
    assert "is ready" in cluster("up", "trainers").stdout
    assert (team.clusters(), kubernetes.gateways.lose_reply_to) == (["trainers"], None)


def theirs(team, name, image="localhost/ray:1", gpus=0):
    container = {"name": "ray", "image": image, "resources": {"limits": {"nvidia.com/gpu": gpus}}}
    spec = {"headGroupSpec": {"template": {"spec": {"containers": [container]}}}, "workerGroupSpecs": []}
    team.create("rayclusters", name, spec=spec)
    until(lambda: (team.get("pods", f"{name}-head-0") or {}).get("status", {}).get("phase"))


def test_others_clusters_are_explained_and_left_alone(cluster, refusal, team):
    theirs(team, "greedy", gpus=8)
    theirs(team, "slow", image=SLOW_IMAGE)
    theirs(team, "tardy")  # by now the stand-in is through with the other two
    found = {each["name"]: each for each in json.loads(cluster("list", "--json").stdout)}
    assert (
        found["greedy"]["activity"]
        == "unschedulable: 0/3 nodes are available: 3 Insufficient nvidia.com/gpu."
    )
    assert found["slow"]["activity"] == f'Pulling image "{SLOW_IMAGE}"'
    assert (found["slow"]["state"], found["slow"]["ours"]) == ("starting", False)
    before = team.get("rayclusters", "slow")
    assert "not made by jupyter-dtrain" in refusal("up", "slow")
    assert f"kubectl -n {team.name} delete raycluster slow" in refusal("down", "slow")
    assert team.get("rayclusters", "slow") == before


def test_mistakes_are_named_and_leave_nothing(refusal, team):
    team.create("localqueues", "research")
    team.grant("bob", without=[("delete", "rayclusters")])
    assert "There is no queue reserch" in refusal("up", "a", queue="reserch")
    assert "There is no Secret s3" in refusal("up", "a", secret="KEY=s3")
    assert "forbids you to delete rayclusters" in refusal("up", "a", kubeconfig=team.kubeconfig("bob"))
    assert "namespace nowhere exists" in refusal("up", "a", namespace="nowhere")
    assert "no namespace nowhere" in refusal(
        "up", "a", namespace="nowhere", kubeconfig=team.kubeconfig("admin")
    )
    assert team.clusters() == []


def test_a_queue_that_cannot_be_checked_is_kept_and_kueues_answer_told(refusal, team):
    team.grant("bob", without=[("list", "localqueues")])
    said = refusal("up", "trainers", queue="reserch", kubeconfig=team.kubeconfig("bob"), image=SLOW_IMAGE)
    assert "LocalQueue reserch doesn't exist" in said
    assert team.clusters() == []


def test_doctor(team):
    theirs(team, "trainers")
    until(lambda: team.get("rayclusters", "trainers").get("status"))
    assert "trainers, with Ray 2.58.0" in command("doctor", *words(team.flags), "--cluster=trainers").stdout
    team.grant("bob", without=[("create", "rayjobs")])
    done = command("doctor", *words(team.flags | {"kubeconfig": team.kubeconfig("bob")}), check=False)
    assert done.returncode and "you may not create rayjobs" in done.stdout
