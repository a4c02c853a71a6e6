from jupyter_dtrain.backends import Cluster
from jupyter_dtrain.client import backend_calls
from jupyter_dtrain.server.clusters import ClusterService
from jupyter_dtrain.store.known_clusters import KnownEndpoint
from tests.support.jobs import write


def test_an_answer_from_before_a_cluster_came_down_is_not_kept(store, monkeypatch):
    place, served, up = KnownEndpoint("other", "other:Backend", {}), ClusterService(store), ["trainers"]
    place.remember(store)

    def ask_while_it_comes_down(place, method, name, progress=None):
        if method == "cluster_down":
            return up.remove(name)
        found = [Cluster(name, "ready") for name in up]
        if found:
            served.bring_down(place.key, "trainers")
        return found

    monkeypatch.setattr(backend_calls, "for_endpoint", ask_while_it_comes_down)
    assert len(served.describe()["clusters"]) == 1
    assert served.describe()["clusters"] == []


def test_a_python_that_cannot_be_run_is_a_problem_of_its_endpoint_alone(store, tmp_path):
    python = write(tmp_path / "python", "")
    KnownEndpoint("other", "other:Backend", {}, str(python)).remember(store)
    [problem] = ClusterService(store).describe()["problems"]
    assert problem["message"] == f"The backend's Python, {python}, can't be run: Permission denied."


def test_alike_clusters_are_one_only_if_they_have_one_address(store, monkeypatch):
    for namespace in ("a", "b"):
        KnownEndpoint("other", "other:Backend", {"region": "north", "namespace": namespace}).remember(store)
    alike = [Cluster("twins", "ready"), Cluster("shared", "ready", link="https://shared.example")]
    monkeypatch.setattr(backend_calls, "for_endpoint", lambda place, method, name: alike)
    found = ClusterService(store).describe()["clusters"]
    assert sorted(each["name"] for each in found) == ["shared", "twins", "twins"]
    assert {each["where"] for each in found} == {"namespace=a", "namespace=b"}
