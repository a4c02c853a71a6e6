"""Logins, and the ways to a dashboard, against a real API server. No Ray runs here."""

import contextlib
import shutil
import socket

import pytest
from urllib3.util import connection

from jupyter_dtrain.backends.codeflare import addresses, login
from jupyter_dtrain.backends.codeflare.api import Api
from jupyter_dtrain.backends.codeflare.client import discover
from jupyter_dtrain.backends.codeflare.dashboard import find_dashboard
from jupyter_dtrain.backends.codeflare.job_cluster import RayJobCluster
from jupyter_dtrain.backends.codeflare.options import CodeFlareOptions
from jupyter_dtrain.errors import DTrainError
from tests.standins.kubernetes.operators import admitted
from tests.standins.kubernetes.proxies import Server, empty_dashboard
from tests.support.jobs import failure_of, submit, write

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("codeflare")]


@pytest.fixture
def by_token(kubernetes, team):
    plane = kubernetes.plane
    return {
        "server": plane.server,
        "token": plane.tokens["alice"],
        "ca": plane.certificate,
        "namespace": team.name,
    }


def test_a_renewed_token_file_is_taken_up(by_token, team):
    path = write("token", "expired")
    api = Api(CodeFlareOptions(**by_token | {"token": None, "token_file": str(path)}))
    with pytest.raises(DTrainError, match="wrong or has expired"):
        api.all("rayclusters")
    path.write_text(by_token["token"] + "\n")
    assert api.all("rayclusters") == []


def test_the_pods_account_is_used_unless_the_user_has_logged_in(kubernetes, team, tmp_path, monkeypatch):
    write(tmp_path / "token", kubernetes.plane.tokens["alice"])
    write(tmp_path / "namespace", team.name)
    shutil.copy(kubernetes.plane.certificate, tmp_path / "ca.crt")
    monkeypatch.setattr(login, "ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kubernetes.plane.port))
    api = Api(CodeFlareOptions())
    assert (api.namespace, api.all("rayclusters"), api.login.is_from_inside) == (team.name, [], True)
    monkeypatch.setenv("KUBECONFIG", str(team.kubeconfig("bob")))
    with pytest.raises(DTrainError, match='User "bob" cannot list'):
        Api(CodeFlareOptions()).all("rayclusters")


def test_logins_that_cannot_work_say_why(by_token, team):
    cases = {
        "no Kubernetes login": {},
        "is not trusted.\nGive --ca": by_token | {"ca": None},
        "holds no certificate": by_token | {"ca": str(write("empty.pem", ""))},
        "There is no token": by_token | {"token": None},
        "Add --server": by_token | {"server": None},
        "name play": {"kubeconfig": team.flags["kubeconfig"], "context": "play"},
        "It is not a kubeconfig": {"kubeconfig": str(write("broken", "token: [swordfish"))},
    }
    for expected, options in cases.items():
        with pytest.raises(DTrainError, match=expected) as caught:
            Api(CodeFlareOptions(**options)).all("rayclusters")
        assert "swordfish" not in str(caught.value)


def test_a_job_that_cannot_be_sent_fails_with_the_cause(by_token, team, store):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cases = {
            "wrong or has expired": {"token": "swordfish-0123"},
            "can't be reached": {"server": f"https://127.0.0.1:{deaf.getsockname()[1]}"},
            "There is no cluster absent": {"cluster": "absent"},
            "There is no queue slow": {"queue": "slow"},
        }
        for expected, flags in cases.items():
            job = submit("pass", backend="codeflare", **by_token | flags)
            assert expected in failure_of(job)
    assert team.clusters() == []
    stored = b"".join(path.read_bytes() for path in store.home.rglob("*") if path.is_file())
    assert by_token["token"].encode() not in stored and b"swordfish" not in stored
    job.delete()


@pytest.fixture
def cluster(kubernetes, team):
    """Provides a ready cluster, with a dashboard that nothing publishes."""
    kubernetes.dashboards[team.name, "mine"] = empty_dashboard
    del kubernetes.operator.habits[team.name]
    return team.create("rayclusters", "mine", spec={"headGroupSpec": {}}, status={"state": "ready"})


@pytest.fixture
def recorder(kubernetes):
    """Records requests, and answers them as a dashboard with a trusted certificate does."""
    with contextlib.closing(Server(empty_dashboard, kubernetes.plane)) as server:
        yield server


def options_of(team, **more):
    return CodeFlareOptions(**{"kubeconfig": team.flags["kubeconfig"], "ca": team.flags["ca"], **more})


def ingress(team, name, service, path="/", port=8265, host="localhost"):
    backend = {"service": {"name": service, "port": {"number": port}}}
    paths = [{"path": path, "pathType": "ImplementationSpecific", "backend": backend}]
    team.create("ingresses", name, spec={"rules": [{"host": host, "http": {"paths": paths}}]})


def route(team, name, service, host, port="dashboard", verdict="True", path=""):
    spec = {
        "to": {"name": service},
        "path": path,
        "port": {"targetPort": port},
        "tls": {"termination": "edge"},
    }
    team.create("routes", name, spec=spec, status=admitted(host, verdict))


def test_only_what_leads_to_the_clusters_dashboard_counts(cluster, team, recorder):
    def published():
        return addresses.published(Api(options_of(team)), cluster)

    route(team, "ray-dashboard-mine", "other-head-svc", recorder.host, path="/other")
    route(team, "rayclient-mine", "mine-head-svc", recorder.host, port="client", path="/client")
    route(team, "claimed", "mine-head-svc", recorder.host, verdict="False")
    ingress(team, "serve", "mine-head-svc", "/serve", port=8000)
    assert published() == []
    dashboard = find_dashboard(Api(options_of(team)), options_of(team), cluster)
    assert "/services/mine-head-svc:8265/proxy" in dashboard.url
    assert recorder.calls == []

    selector = {"ray.io/cluster": "mine", "ray.io/node-type": "head"}
    team.create(
        "services", "mine-oauth", spec={"selector": selector, "ports": [{"name": "oauth-proxy", "port": 443}]}
    )
    route(team, "behind-a-login", "mine-oauth", recorder.host, port="oauth-proxy")
    assert published() == [recorder.url]
    route(team, "catcher", "other-head-svc", recorder.host, path="/api/packages")
    assert published() == []


def test_nothing_is_sent_to_another_ingress(cluster, team, monkeypatch):
    def ask():
        find_dashboard(Api(options_of(team)), options_of(team), cluster).jobs()
        return [call.path for call in controller.calls]

    def connect(address, *arguments, usual=connection.create_connection, **options):
        """An Ingress can name no port, so this process finds port 80 at the test's own server."""
        host, port = controller.host.split(":") if address[1] == 80 else address
        return usual((host, int(port)), *arguments, **options)

    monkeypatch.setattr(connection, "create_connection", connect)
    with contextlib.closing(Server(empty_dashboard)) as controller:
        ingress(team, "a-decoy", "other-head-svc")
        assert ask() == []
        ingress(team, "mine-head-ingress", "mine-head-svc", "/mine/(.*)")
        assert ask() == ["/mine/api/version", "/mine/api/jobs/"]
        assert not any("authorization" in call.headers for call in controller.calls)
        controller.calls.clear()
        ingress(team, "catcher", "other-head-svc", "/mine/api/jobs")
        assert ask() == []
        ingress(team, "unencrypted", "mine-head-svc", host="ray.invalid")
        assert addresses.published(Api(options_of(team)), cluster) == ["http://ray.invalid"]
        assert ask() == []  # since the API server's proxy will do


def test_an_http_route_gives_its_gateways_host_and_its_own_path(cluster, team):
    team.create(
        "gateways", "front", spec={"listeners": [{"hostname": "localhost", "protocol": "HTTPS", "port": 443}]}
    )
    accepted = {
        "parents": [{"parentRef": {"name": "front"}, "conditions": [{"type": "Accepted", "status": "True"}]}]
    }

    def http_route(name, path):
        backends = [{"name": f"{name}-head-svc", "port": 8265}]
        rules = [{"matches": [{"path": {"value": path}}], "backendRefs": backends}]
        team.create(
            "httproutes", name, labels={"ray.io/cluster-name": "mine"}, spec={"rules": rules}, status=accepted
        )

    for name, path in {"mine": "/ray/mine", "other": "/ray/mine-too", "fallback": "/"}.items():
        http_route(name, path)
    assert addresses.published(Api(options_of(team)), cluster) == ["https://localhost/ray/mine"]
    http_route("catcher", "/ray/mine/api")
    assert addresses.published(Api(options_of(team)), cluster) == []


def test_a_dashboard_that_asks_for_no_login_gets_none(cluster, team, recorder):
    options = options_of(team, dashboard=recorder.url)
    assert find_dashboard(Api(options), options, cluster).jobs() == []
    assert [call.headers.get("authorization") for call in recorder.calls] == [None, None]


def test_a_dashboard_out_of_reach_says_why(cluster, team, recorder):
    team.grant("bob", without=[("create", "services/proxy")])
    options = options_of(team, kubeconfig=str(team.kubeconfig("bob")), ca=None)
    with pytest.raises(DTrainError, match="port-forward service/mine-head-svc 8265"):
        find_dashboard(Api(options), options, cluster)
    route(team, "mine", "mine-head-svc", recorder.host)
    with pytest.raises(DTrainError, match=r"(?s)dashboard of the cluster mine .* not trusted.*--ca"):
        find_dashboard(Api(options), options, cluster)
    with pytest.raises(DTrainError, match="not trusted"):  # and not an empty list
        discover(Api(options), options, None)


def test_a_cluster_that_kuberay_gave_up_on_is_not_said_to_have_expired(team, kubernetes):
    del kubernetes.operator.habits[team.name]
    ending = {"jobDeploymentStatus": "Failed", "jobStatus": "RUNNING", "message": "the head is gone"}
    team.create("rayjobs", "dtrain-a", spec={}, status=ending)
    status = RayJobCluster(Api(options_of(team)), "a").final_status({"lifetime": {"grace": 60}})
    assert (status.error, status.interrupted) == ("KubeRay removed the job's cluster: the head is gone", True)
