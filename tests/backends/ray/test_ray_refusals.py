"""What needs no cluster."""

import json
from types import SimpleNamespace

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.backends import AttemptPaths
from jupyter_dtrain.backends.ray import jobs
from jupyter_dtrain.backends.ray.dashboard import Dashboard, DashboardError
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.cluster.ray import capacity
from jupyter_dtrain.runtime.system.network import ReservedPort
from tests.harnesses.ray import Ingress
from tests.support.jobs import command, failure_of, submit, write


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"address": "ray://127.0.0.1:10001"}, "dashboard's address"),
        ({"address": "http://me:swordfish@127.0.0.1"}, "no password"),
        ({"address": "127.0.0.1", "ca": "absent.pem"}, "no such file"),
        ({"token_file": "train.py"}, "--address"),
        ({"accelerator": "TPU-V4:4"}, "only GPUs"),
        ({"address": "127.0.0.1:1", "staging": "ftp://bucket/runs"}, "not a known kind of store"),
        ({"nodes": 17}, "at most 16"),
    ],
)
def test_refused_before_anything_is_sent(project, flags, said):
    with pytest.raises(dtrain.DTrainError, match=said) as refusal:
        submit("pass", backend="ray", **flags)
    assert "swordfish" not in str(refusal.value)


def test_a_dry_run_shows_the_reservation_and_no_token(project):
    flags = "--backend ray --address localhost --token swordfish --nodes 2 --accelerator A100:2 --dry-run"
    said = command("submit", str(write("train.py", "pass")), *flags.split()).stdout
    assert "http://localhost:8265" in said and "A100" in said and "swordfish" not in said


def test_an_unreachable_address_fails_the_job(project):
    unused = ReservedPort()
    job = submit("pass", backend="ray", address=f"127.0.0.1:{unused.number}")
    assert "can't be reached: connection refused" in failure_of(job)
    job.delete()


@pytest.mark.parametrize(
    ("answer", "said", "permanent"),
    [
        ((200, {"Content-Type": "text/html"}, b"<form>"), "login page", True),
        ((200, {}, b"{}"), "is not Ray's Jobs API", True),
        ((404, {}, b""), "path prefix", True),
        ((413, {}, b""), "this large", True),
        ((503, {}, b""), "no answer from Ray's dashboard", False),
    ],
)
def test_what_a_proxy_says_is_explained(answer, said, permanent):
    with Ingress(0) as ingress:
        ingress.canned = answer
        with pytest.raises(DashboardError, match=said) as error:
            Dashboard(ingress.url).version()
    assert error.value.permanent == permanent


def test_an_old_ray_is_refused_before_anything_is_sent(project):
    with Ingress(0) as ingress:
        ingress.canned = (200, {}, b'{"ray_version": "2.44.1"}')
        assert "has Ray 2.44.1, which is too old" in failure_of(
            submit("pass", backend="ray", address=ingress.url)
        )
    assert {method for method, _ in ingress.seen} == {"GET"}


def test_a_retry_waits_for_a_head_that_is_restarting(tmp_path, monkeypatch):
    clock, unused = [0], ReservedPort()
    monkeypatch.setattr(jobs, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    paths = AttemptPaths("k3v9xq2m-2", *[tmp_path] * 5, attempt=1)
    attempt = jobs.RayAttempt(paths, {"_patience": 600}, Dashboard(f"http://127.0.0.1:{unused.number}"))
    for clock[0], raised in [(5000, DashboardError), (5599, DashboardError), (5601, Refused)]:
        with pytest.raises(raised):
            attempt.submit({}, print)


@pytest.mark.parametrize(
    ("present", "chosen"), [([], "A100"), (["A100"], "A100"), (["A100", "A100-80G"], "A100-80G")]
)
def test_a_gpu_with_a_size_goes_by_the_label_that_the_cluster_has(present, chosen):
    machines = [{f"accelerator_type:{name}": 1} for name in present]
    assert f"accelerator_type:{chosen}" in capacity.bundle_for({"accelerator_type": "A100-80GB"}, machines)


def test_a_redirect_to_another_server_is_not_followed():
    with Ingress(0) as ingress, Ingress(0) as other:
        ingress.canned = (307, {"Location": f"{other.url}/api/packages/gcs/code.zip"}, b"")
        with pytest.raises(DashboardError, match="Nothing was sent there"):
            Dashboard(ingress.url).upload("code.zip", b"code")
    assert other.seen == []


def test_room_is_judged_by_machine_and_not_by_the_total():
    machines = [{"CPU": 4}, {"CPU": 4, "GPU": 1, "accelerator_type:A10G": 1}]
    with_gpu = capacity.bundle_for({"CPU": 3, "GPU": 1, "accelerator_type": "A10"}, machines)
    assert capacity.fits([{"CPU": 4}, with_gpu], machines)
    assert not capacity.fits([{"CPU": 5}], machines)
    assert not capacity.fits([with_gpu, with_gpu], machines)


@pytest.mark.parametrize(
    ("state", "report", "grows"),
    [
        ({}, None, False),
        ({"autoscaler_state_version": 1}, None, True),
        (
            {"autoscaler_state_version": 1, "infeasible_gang_resource_requests": [{"details": "ab:"}]},
            None,
            False,
        ),
        ({}, {"active_nodes": {"node_1f": 1}}, False),
        ({}, {"active_nodes": {"head": 1}, "pending_nodes": [], "pending_launches": {"gpu": 1}}, True),
        ({}, {"active_nodes": {"head": 1}, "pending_nodes": [], "pending_launches": {}}, None),
    ],
)
def test_the_autoscaler_is_asked(state, report, grows):
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    client = SimpleNamespace(
        get_cluster_status=lambda timeout_s: GetClusterStatusReply(
            autoscaling_state=state
        ).SerializeToString(),
        internal_kv_get=lambda key, space: json.dumps({"autoscaler_report": report}),
    )
    assert capacity.may_grow(client, "ab") is grows
