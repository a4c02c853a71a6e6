"""Today's code takes over the jobs that the release of format version 1 started, on each backend."""

import json
import re

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import command, kill_follower, processes_of, until, write

pytestmark = pytest.mark.slow

TRAINING = """
    import os, time, jupyter_dtrain as dtrain

    class Score:
        value = 0

    def wait_for_the_upgrade():
        {gate}

    saved = dtrain.checkpoint_dir() / "epoch"
    print("found", saved.exists() and saved.read_text())
    if not saved.exists():
        saved.write_text("7")
        wait_for_the_upgrade()
        os.kill(os.getppid(), 15)
        time.sleep(600)
    score = Score()
    score.value = int(saved.read_text())
    open("model.txt", "w").write("weights")
"""


@pytest.mark.parametrize(
    "backend",
    [
        "local",
        "vertex",
        *(
            pytest.param(f"on_{name}", marks=pytest.mark.xdist_group(name))
            for name in ("oci", "azure", "ray", "dask")
        ),
    ],
    indirect=True,
)
def test_running_jobs_are_followed_retried_cancelled_and_deleted(backend, release, project, request):
    gate, flags = backend.gate(project), backend.flags
    if flags.get("backend") == "oci":
        flags["conda"] = "generalml_p311_cpu_x86_64_v3"  # Oracle has withdrawn the release's default
        request.getfixturevalue("oracle").faults.boot_volume = 1 << 30  # where the release worked
    script = write("train.py", TRAINING.format(gate=gate.code))
    retried = release.submit(script, "--detach", retries=1, pull="score", **flags)
    endless = release.submit(
        write("endless.py", "import time; print('up'); time.sleep(600)"), "--detach", **flags
    )
    until(lambda: "found" in release.command("logs", retried).stdout)
    until(lambda: "up" in release.command("logs", endless).stdout)
    kill_follower(retried)
    kill_follower(endless)

    job, other = dtrain.get_job(retried), dtrain.get_job(endless)
    assert "wait_for_the_upgrade" in command("stacks", job.id).stdout
    other.cancel()
    assert (other.state, other.logs(0)) == ("cancelled", "up\n")
    gate.open()
    assert job.wait().result("score").value == 7
    assert re.findall("found .*", job.logs(0)) == ["found False", "found 7"]
    assert "model.txt" in job.artifacts()
    for each in (job, other):
        until(lambda each=each: not processes_of(each))
        each.delete()
        assert backend.leftovers(each.id) == []


def test_another_machine_reads_staged_output(vertex, release, project, monkeypatch, tmp_path):
    code = "print('trained'); total = 5; open('model.txt', 'w').write('weights')"
    old = release.submit(write("train.py", code), "--wait", pull="total", **vertex.flags)
    monkeypatch.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
    where = [f"--{key}={vertex.flags[key]}" for key in vertex.where]
    assert old in [each["id"] for each in json.loads(command("list", "--json", *where).stdout)]
    command("status", old, *where)
    job = dtrain.get_job(old).wait()
    assert (job.logs(0), job.result("total")) == ("trained\n", 5)
    assert (job.download(project / "got") / "model.txt").read_text() == "weights"
    job.delete()
    assert vertex.leftovers(old) == []
