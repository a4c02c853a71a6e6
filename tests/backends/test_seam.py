"""Tests what the follower and the verbs do for any backend, on one that comes from another package."""

import json

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import Gate, command, failure_of, kill_follower, status, submit, until, write


def test_lost_contact_is_shown_as_such_and_is_no_failure(faulty, remote, project):
    gate = Gate(project)
    job = submit(gate.code, **faulty.flags)
    until(lambda: job.state == "running")
    (remote / "unreachable").touch()
    until(lambda: status(job)["activity"] == "lost contact: the remote does not answer")
    gate.open()
    assert job.state == "running"
    (remote / "unreachable").unlink()
    assert job.wait().state == "succeeded"


def test_a_refusal_by_the_backend_fails_the_job(faulty, remote):
    (remote / "quota").touch()
    assert failure_of(submit("pass", **faulty.flags)) == "the job could not be launched. The remote is full."


def test_a_follower_without_a_secret_says_which_it_needs(faulty, remote, monkeypatch):
    (remote / "unreachable").touch()
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    write(".env", "EPOCHS=3")
    monkeypatch.setenv("EPOCHS", "3")
    code = "print(len(os.environ['HUB_TOKEN']), os.environ['EPOCHS'])"
    job = submit(code, secret="HUB_TOKEN", **faulty.flags)
    kill_follower(job.id)
    monkeypatch.delenv("EPOCHS")
    monkeypatch.delenv("HUB_TOKEN")
    (remote / "unreachable").unlink()
    with pytest.raises(dtrain.DTrainError, match="needs HUB_TOKEN to go on"):
        job.wait()
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    assert dtrain.get_job(job.id).wait().logs(0) == "14 3\n"


def test_a_credential_reaches_the_backend_but_no_file_and_no_node(faulty, remote, store):
    (remote / "locked").write_text("open-sesame")
    job = submit(
        "print([v for v in os.environ.values() if 'sesame' in v])", key="open-sesame", **faulty.flags
    )
    assert job.wait().logs(0) == "[]\n"
    assert [
        path for path in store.home.rglob("*") if path.is_file() and b"open-sesame" in path.read_bytes()
    ] == []
    assert "The remote is locked." in command("delete", job.id, check=False).stderr
    job.delete()


def test_a_credential_is_remembered_only_for_its_own_server(faulty, remote, tmp_path):
    submit("pass", key="open-sesame", dry_run=True, **faulty.flags)
    (tmp_path / "locked").write_text("open-sesame")
    job = submit("pass", backend="faulty", remote=str(tmp_path))
    until(lambda: status(job)["activity"] == "lost contact: The remote is locked.")
    kill_follower(job.id)


def test_a_later_follower_asks_for_the_credential(faulty, remote, project):
    (remote / "locked").write_text("open-sesame")
    gate = Gate(project)
    job = submit(gate.code, key="open-sesame", **faulty.flags)
    until(lambda: job.state == "running")
    kill_follower(job.id)
    gate.open()
    assert "needs FAULTY_KEY to go on" in command("wait", job.id, check=False).stderr
    command("wait", job.id, "--backend", "faulty", "--remote", remote, "--key", "open-sesame")


def test_the_outcome_survives_a_follower_that_dies_while_releasing(faulty, remote):
    (remote / "stuck").touch()
    job = submit("answer = 7", pull="answer", **faulty.flags)
    until(lambda: status(job)["activity"] == "lost contact: the machines are not yet back")
    kill_follower(job.id)
    (remote / "stuck").unlink()
    assert job.result("answer") == 7


def test_a_cluster_from_up_to_down(faulty, remote):
    write("dtrain.toml", f'[defaults]\nbackend = "faulty"\nremote = "{remote}"')
    assert '"shape": "3 nodes"' in command("cluster", "up", "big", "--nodes", "3", "--dry-run").stdout
    assert command("cluster", "list").stdout == "There are no clusters.\n"
    up = command("cluster", "up", "big", "--nodes", "3")
    assert up.stderr == "Cluster big: queued\nCluster big: pulling the image\n"
    assert (
        up.stdout
        == command("cluster", "status", "big").stdout
        == "Cluster big is ready.\n  shape      3 nodes\n"
    )
    assert command("cluster", "up", "small", "--detach").stderr == ""
    assert command("cluster", "down", "big").stdout == "Cluster big is down.\n"
    assert [each["name"] for each in json.loads(command("cluster", "list", "--json").stdout)] == ["small"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "Say what to do."),
        (["upp"], "Did you mean up?"),
        (["up"], "Name the cluster, as in `dtrain cluster up trainers`."),
        (["list", "big"], "cluster list has no use for `big`."),
        (["status", "big", "--nodes", "2"], "--nodes is only for `cluster up`."),
        (["down", "big"], "There is no cluster big."),
        (["up", "big", "--spot"], "The faulty backend can't honour --spot."),
        (["list", "--backend", "local"], "The local backend keeps no clusters. Add --backend "),
    ],
)
def test_what_cluster_refuses(faulty, remote, words, complaint):
    write("dtrain.toml", f'[defaults]\nbackend = "faulty"\nremote = "{remote}"')
    refused = command("cluster", *words, check=False)
    assert (refused.returncode, complaint in refused.stderr) == (2, True), refused.stderr


def test_flags_that_a_backend_does_not_support_are_refused_together(faulty):
    with pytest.raises(dtrain.DTrainError) as refusal:
        submit("pass", spot=True, python="python3", pool="reduction-server", **faulty.flags)
    for flag in ("--spot", "--python", "--pool reduction-server"):
        assert f"The faulty backend can't honour {flag}." in str(refusal.value)
    assert dtrain.list_jobs() == []


def test_local_accepts_them_and_says_what_it_ignored(faulty):
    job = submit("pass", **{**faulty.flags, "backend": "local"}, machine="n1", pool="reduction-server").wait()
    assert status(job)["notes"] == ["The local backend ignored --remote, --machine, --pool reduction-server."]


def test_defaults_for_another_backend_pass_in_silence(faulty):
    write("dtrain.toml", '[defaults]\nremote = "/srv/remote"')
    assert status(submit("pass").wait())["notes"] == []


def test_its_options_are_in_help_and_its_checks_in_doctor(faulty, remote):
    assert "Where the faulty backend keeps its jobs." in command("submit", "--help").stdout
    assert (
        f"✓ faulty: remote  {remote}" in command("doctor", "--backend", "faulty", "--remote", remote).stdout
    )
    broken = command("doctor", "--backend", "faulty", "--remote", "gone", check=False)
    assert broken.returncode == 1
    assert "mkdir gone" in broken.stdout


def test_a_remote_job_has_a_default_timeout(faulty):
    assert "timeout    1d\n" in submit("pass", dry_run=True, **faulty.flags)


def test_an_unknown_backend_gets_a_suggestion(faulty):
    with pytest.raises(dtrain.DTrainError, match="Did you mean faulty"):
        submit("pass", backend="faulti")


def test_a_flag_that_two_backends_have_is_read_as_the_chosen_one_reads_it(project):
    for backend, address in (("ray", "http://head:8265"), ("dask", "tcp://head:8786")):
        write("dtrain.toml", f'[profiles.team]\nbackend = "{backend}"')
        assert "Dry run" in submit("pass", profile="team", address=address, dry_run=True)
        assert "local backend ignored --address" in submit("pass", address=address, dry_run=True)
    with pytest.raises(dtrain.DTrainError, match="that is a dashboard"):
        submit("pass", backend="dask", address="http://head:8265")


def test_an_mpi_job_is_told_that_its_nodes_may_lack_a_launcher(vertex):
    def plan(**flags):
        return submit("pass", framework="mpi", dry_run=True, **vertex.flags, **flags)

    assert "The nodes need mpiexec" in plan()
    assert "mpiexec" not in plan(image="example.invalid/with-mpi:1")


def test_a_file_that_the_code_writes_elsewhere_on_a_node_is_kept(faulty, tmp_path):
    write(tmp_path / "node/read.txt", "only read")
    code = "open(os.path.expanduser('~/model.pt'), 'w').write(open(os.path.expanduser('~/read.txt')).read())"
    job = submit(code, env={"HOME": str(tmp_path / "node")}, **faulty.flags).wait()
    assert job.artifacts() == ["_home/model.pt"]
