"""The REST API, on a real server under a base URL."""

import itertools
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import jupyter_dtrain as dtrain
from jupyter_dtrain.card import MIME_TYPE
from jupyter_dtrain.server.routes import ROUTES
from jupyter_dtrain.snapshot import State
from jupyter_dtrain.store.known_clusters import KnownEndpoint
from tests.support.jobs import Gate, kill_follower, submit, until, write
from tests.support.kernel import Kernel
from tests.support.server import Client, add_finished_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("server")]


def names(page):
    return [job["name"] for job in page["jobs"]]


@pytest.mark.parametrize("pattern", ROUTES)
def test_every_route_needs_authentication(api, pattern):
    folder = add_finished_job(api.store, 1)
    patterns = {pattern.replace("(jobs|sweeps)", kind) for kind in ("jobs", "sweeps")}
    paths, stranger = [re.sub(r"\(.*?\)", folder.id, each) for each in patterns], Client(api.url, "wrong")
    stranger.cookies["_xsrf"] = stranger.headers["X-XSRFToken"] = "00"  # or that check would answer first
    methods = {"get", "head", "post", "put", "patch", "delete"} & vars(ROUTES[pattern]).keys()
    assert methods
    for path, method in itertools.product(paths, methods):
        assert stranger.ask(path, method.upper()).status_code == 403
    assert folder.exists


def test_the_list_is_paged_searched_and_filtered(api):
    assert api.json("jobs")["jobs"] == []
    for number in range(60):
        add_finished_job(api.store, number, f"run-{number}")
    odd = add_finished_job(api.store, 7.5, "<b>100%</b> Ünï", State.FAILED, "vertex")
    page = api.json("jobs")
    assert names(page) == [f"run-{number}" for number in range(59, 9, -1)]
    assert (page["total"], page["backends"]) == (61, ["local", "vertex"])
    assert page["counts"] == {"succeeded": 60, "failed": 1}
    assert page["jobs"][0]["metrics"] == {"loss": 0.5}
    assert names(api.json("jobs", offset=59, limit=5)) == ["run-1", "run-0"]
    for filters in (
        {"search": "üNÏ 100%"},
        {"search": odd.id},
        {"state": "failed,running"},
        {"backend": "vertex"},
    ):
        assert names(api.json("jobs", **filters)) == [odd.record.name]
    assert api.json("jobs", search="run", state="failed")["total"] == 0


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("jobs", {"limit": 501}),
        ("jobs", {"offset": -1}),
        ("jobs", {"state": "100%s"}),
        ("jobs", {"search": "x" * 501}),
        ("jobs/abcdefgh/logs", {"rank": "one"}),
        ("jobs/abcdefgh/logs", {"before": "../../0.0.0"}),
    ],
)
def test_a_bad_parameter_is_named(api, path, parameters):
    reply = api.ask(path, **parameters)
    assert reply.status_code == 400
    assert reply.json()["message"].startswith(f"{next(iter(parameters))}: ")


def test_a_job_from_a_notebook_is_followed_cancelled_and_deleted(api, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", str(write(api.root / "work" / "a.ipynb", "{}")))
    kernel = Kernel(api.root)
    try:
        kernel.run(r"def shout(): print(f'rank {dtrain.rank()}\n', end='')")  # one write, so one piece
        cell = "shout(); dtrain.log(loss=1); dtrain.log(loss=float('nan')); import time; time.sleep(600)"
        kernel.run(f"%%dtrain submit --procs 2 --detach\n{cell}", cell_id="cell-7")
    finally:
        kernel.close()
    path = f"jobs/{dtrain.get_job().id}"
    until(lambda: api.json(path)["log_lines"] == 2)
    kill_follower(dtrain.get_job().id)

    job = api.json(path)
    assert (job["state"], job["notebook"], job["cell_id"]) == ("running", "work/a.ipynb", "cell-7")
    assert job["nodes"] == [{"node": 0, "role": "primary", "procs": 2}]
    pieces = until(lambda: api.json(f"{path}/logs", rank=1)["pieces"])  # a page has only so much time
    assert pieces == [{"source": "rank 1", "text": "rank 1\n"}]
    loss = {"name": "loss", "steps": [0, 1], "values": [1, None], "restarts": []}
    until(lambda: api.json(f"{path}/curves") == {"curves": [loss], "complete": True})
    first, second = api.json(f"{path}/code")["files"]
    assert (first["text"].strip(), "def shout" in second["text"]) == (cell, True)
    until(lambda: api.json(f"{path}/card")[MIME_TYPE]["snapshot"]["state"] == "running")

    refused = api.ask(path, "DELETE")
    assert (refused.status_code, "has not ended" in refused.json()["message"]) == (409, True)
    assert api.ask(f"{path}/cancel", "POST").status_code == 204
    until(lambda: api.json("jobs")["counts"] == {"cancelled": 1})
    assert api.ask(path, "DELETE").status_code == 204
    assert (api.ask(path).status_code, api.json("jobs")["total"]) == (404, 0)


def test_files_are_downloads_and_never_from_outside_the_job(api, tmp_path):
    secret = write(tmp_path / "outside" / "secret", "swordfish")
    job = submit(
        """
        os.mkdir("out")
        open("out/<b> é%.html", "w").write("<script>alert(1)</script>" * 100_000)
        os.symlink("out/<b> é%.html", "latest")
        raise ValueError("bad batch")
        """
    )
    until(lambda: job.state == "failed")
    path, folder = f"jobs/{job.id}", api.store.folder(job.id)
    (folder.artifacts / "leak").symlink_to(secret)
    (folder.artifacts / "door").symlink_to(secret.parent)
    (folder.paths.bundle / "files" / "leak.py").symlink_to(secret)
    os.mkfifo(folder.artifacts / "pipe")

    assert api.json(path)["failure"]["summary"].endswith("ValueError: bad batch")
    assert [each["label"] for each in api.json(f"{path}/code")["files"]] == ["train.py"]
    listed = [{"path": name, "size": 2_500_000} for name in ("latest", "out/<b> é%.html")]
    assert api.json(f"{path}/artifacts") == {"artifacts": listed, "total": 2}
    reply = api.ask(f"{path}/artifacts/out/%3Cb%3E%20%C3%A9%25.html")
    assert reply.text == "<script>alert(1)</script>" * 100_000
    assert reply.headers["Content-Type"] == "application/octet-stream"
    assert reply.headers["Content-Disposition"] == "attachment; filename*=utf-8''%3Cb%3E%20%C3%A9%25.html"
    assert "sandbox" in reply.headers["Content-Security-Policy"]
    for name in ("leak", "door/secret", "..%2Fjob.json", f"%2F{secret}", "out", "pipe", "a%00b"):
        assert api.ask(f"{path}/artifacts/{name}").status_code == 404, name
    for name in ("%2E%2E", "..%2Fjobs", f"..%2Fjobs%2F{job.id}"):
        assert api.ask(f"jobs/{name}/code").status_code == 404, name

    events, other = folder.paths.out / "events", add_finished_job(api.store, 1)
    (other.paths.out / "events" / "0-1-0").mkdir(parents=True)
    (other.paths.out / "events" / "0-0-0").symlink_to(events / "0-0-0")
    assert api.json(f"jobs/{other.id}/logs")["pieces"] == []
    (other.paths.out / "events/0-1-0/000000.jsonl").symlink_to(events / "0-0-0/000000.jsonl")
    assert api.ask(f"jobs/{other.id}/logs").status_code == 409
    shutil.rmtree(other.paths.out)
    other.paths.out.symlink_to(folder.paths.out)
    assert api.ask(f"jobs/{other.id}/logs").status_code == 409


def test_an_artifact_whose_name_is_not_utf_8(api):
    folder = add_finished_job(api.store, 1)
    write(folder.artifacts / "caf\udce9.txt", "weights")
    assert api.json(f"jobs/{folder.id}/artifacts")["artifacts"] == [{"path": "caf\udce9.txt", "size": 7}]
    assert api.ask(f"jobs/{folder.id}/artifacts/caf%e9.txt").text == "weights"


def test_a_damaged_job_says_so_and_recovers(api):
    folder, _ = (add_finished_job(api.store, number, f"run-{number}") for number in (2, 1))
    assert api.json("jobs")["counts"] == {"succeeded": 2}
    state = folder.path / "state.json"
    whole = state.read_text()
    state.write_text("[1,")
    [damaged, _] = api.json("jobs")["jobs"]
    assert (damaged["name"], damaged["state"], "is damaged" in damaged["error"]) == ("run-2", "damaged", True)
    reply = api.ask(f"jobs/{folder.id}")
    assert (reply.status_code, reply.json()["message"]) == (409, damaged["error"])
    state.write_text(whole)
    assert api.json("jobs")["counts"] == {"succeeded": 2}
    (folder.path / "job.json").unlink()
    assert api.ask(f"jobs/{folder.id}", "DELETE").status_code == 204
    assert names(api.json("jobs")) == ["run-1"]


@pytest.fixture
def file_clusters(api, tmp_path, monkeypatch):
    """Installs a backend that keeps clusters as files, for the kernel's Python only."""
    gate = Gate(tmp_path / "any")
    write(
        tmp_path / "file_clusters.py",
        f"""
        import os
        from jupyter_dtrain.backends import Cluster
        from jupyter_dtrain.backends.local import LocalBackend
        from jupyter_dtrain.errors import Refused

        class FileClusters(LocalBackend):
            remote = True

            def clusters(self, name):
                return [Cluster(each, "ready", nodes=("head",)) for each in os.listdir({f"{tmp_path}/up"!r})]

            def cluster_down(self, name, say):
                open({f"{tmp_path}/asked"!r}, "w").close()
                {gate.code}
                if name == "theirs":
                    raise Refused("It is not yours.")
                os.remove({f"{tmp_path}/up/"!r} + name)
        """,
    )
    python = write(
        tmp_path / "python", f'#!/bin/sh\nPYTHONPATH={tmp_path}:$PYTHONPATH exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    write(tmp_path / "up" / "trainers", "")
    monkeypatch.syspath_prepend(tmp_path)
    return python, gate


def test_clusters_are_asked_in_their_own_python_while_the_server_goes_on(api, file_clusters, tmp_path):
    python, gate = file_clusters
    place = KnownEndpoint("file_clusters", "file_clusters:FileClusters", {}, str(python))
    for each in (place, KnownEndpoint("gone", "gone:Backend", {})):
        each.remember(api.store)
    found = api.json("clusters")
    assert [(each["place"], each["name"], each["state"]) for each in found["clusters"]] == [
        (place.key, "trainers", "ready")
    ]
    assert ["can't be loaded" in each["message"] for each in found["problems"]] == [True]

    with ThreadPoolExecutor() as pool, Client(api.url, "") as other:
        other.headers = api.headers
        down = pool.submit(other.ask, f"clusters/{place.key}/trainers", "DELETE")
        until((tmp_path / "asked").exists)
        assert api.json("jobs")["total"] == 0
        gate.open()
        assert down.result().status_code == 204
    assert api.json("clusters")["clusters"] == []
    assert api.ask(f"clusters/{place.key}/theirs", "DELETE").json() == {"message": "It is not yours."}
    assert api.ask("clusters/nowhere/trainers", "DELETE").status_code == 404


def test_a_silent_cluster_holds_up_no_deletion(api, tmp_path):
    asked, gate = tmp_path / "asked", tmp_path / "gate"
    wait = f"touch {asked}; until [ -e {gate} ]; do sleep 0.1; done"
    python = write(tmp_path / "python", f"#!/bin/sh\n{wait}\n")
    python.chmod(0o755)
    KnownEndpoint("silent", "silent:Backend", {}, str(python)).remember(api.store)
    try:
        for _ in range(10):  # as views that ask, and move on
            with pytest.raises(requests.Timeout):
                api.get(f"{api.url}clusters", timeout=0.05)
        until(asked.exists)
        assert api.ask(f"jobs/{add_finished_job(api.store, 1).id}", "DELETE").status_code == 204
    finally:
        gate.touch()
    assert len(api.json("clusters")["problems"]) == 1
