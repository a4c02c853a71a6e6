"""What the follower and the verbs do for any backend, shown on one that comes from another package."""

import json

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import Gate, command, failure_of, kill_follower, status, submit, until, write


def test_lost_contact_is_shown_as_such_and_is_no_failure(relay, yard, project):
    gate = Gate(project)
    job = submit(gate.code, **relay.flags)
    until(lambda: job.state == "running")
    (yard / "unreachable").touch()
    until(lambda: status(job)["activity"] == "lost contact: the yard does not answer")
    gate.open()
    assert job.state == "running"
    (yard / "unreachable").unlink()
    assert job.wait().state == "succeeded"


def test_a_refusal_by_the_backend_fails_the_job(relay, yard):
    (yard / "quota").touch()
    assert failure_of(submit("pass", **relay.flags)) == "the job could not be launched. The yard is full."


def test_a_follower_without_a_secret_says_which_it_needs(relay, yard, monkeypatch):
    (yard / "unreachable").touch()
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    write(".env", "EPOCHS=3")
    monkeypatch.setenv("EPOCHS", "3")
    code = "print(len(os.environ['HUB_TOKEN']), os.environ['EPOCHS'])"
    job = submit(code, secret="HUB_TOKEN", **relay.flags)
    kill_follower(job.id)
    monkeypatch.delenv("EPOCHS")
    monkeypatch.delenv("HUB_TOKEN")
    (yard / "unreachable").unlink()
    with pytest.raises(dtrain.DTrainError, match="needs HUB_TOKEN to go on"):
        job.wait()
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    assert dtrain.get_job(job.id).wait().logs(0) == "14 3\n"


def test_a_credential_reaches_the_backend_but_no_file_and_no_node(relay, yard, store):
    (yard / "locked").write_text("open-sesame")
    job = submit("print([v for v in os.environ.values() if 'sesame' in v])", key="open-sesame", **relay.flags)
    assert job.wait().logs(0) == "[]\n"
    assert [
        path for path in store.home.rglob("*") if path.is_file() and b"open-sesame" in path.read_bytes()
    ] == []
    assert "The yard is locked." in command("delete", job.id, check=False).stderr
    job.delete()


def test_a_credential_is_remembered_only_for_its_own_server(relay, yard, tmp_path):
    submit("pass", key="open-sesame", dry_run=True, **relay.flags)
    (tmp_path / "locked").write_text("open-sesame")
    job = submit("pass", backend="relay", yard=str(tmp_path))
    until(lambda: status(job)["activity"] == "lost contact: The yard is locked.")
    kill_follower(job.id)


def test_a_later_follower_asks_for_the_credential(relay, yard, project):
    (yard / "locked").write_text("open-sesame")
    gate = Gate(project)
    job = submit(gate.code, key="open-sesame", **relay.flags)
    until(lambda: job.state == "running")
    kill_follower(job.id)
    gate.open()
    assert "needs RELAY_KEY to go on" in command("wait", job.id, check=False).stderr
    command("wait", job.id, "--backend", "relay", "--yard", yard, "--key", "open-sesame")


def test_the_outcome_survives_a_follower_that_dies_while_releasing(relay, yard):
    (yard / "stuck").touch()
    job = submit("answer = 7", pull="answer", **relay.flags)
    until(lambda: status(job)["activity"] == "lost contact: the machines are not yet back")
    kill_follower(job.id)
    (yard / "stuck").unlink()
    assert job.result("answer") == 7


def test_a_cluster_from_up_to_down(relay, yard):
    write("dtrain.toml", f'[defaults]\nbackend = "relay"\nyard = "{yard}"')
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
        (["up", "big", "--spot"], "The relay backend can't honour --spot."),
        (["list", "--backend", "local"], "The local backend keeps no clusters. Add --backend "),
    ],
)
def test_what_cluster_refuses(relay, yard, words, complaint):
    write("dtrain.toml", f'[defaults]\nbackend = "relay"\nyard = "{yard}"')
    refused = command("cluster", *words, check=False)
    assert (refused.returncode, complaint in refused.stderr) == (2, True), refused.stderr


def test_flags_that_a_backend_cannot_honour_are_refused_together(relay):
    with pytest.raises(dtrain.DTrainError) as refusal:
        submit("pass", spot=True, python="python3", pool="reduction-server", **relay.flags)
    for flag in ("--spot", "--python", "--pool reduction-server"):
        assert f"The relay backend can't honour {flag}." in str(refusal.value)
    assert dtrain.list_jobs() == []


def test_local_accepts_them_and_says_what_it_ignored(relay):
    job = submit("pass", **{**relay.flags, "backend": "local"}, machine="n1", pool="reduction-server").wait()
    assert status(job)["notes"] == ["The local backend ignored --yard, --machine, --pool reduction-server."]


def test_defaults_for_another_backend_pass_in_silence(relay):
    write("dtrain.toml", '[defaults]\nyard = "/srv/yard"')
    assert status(submit("pass").wait())["notes"] == []


def test_its_options_are_in_help_and_its_checks_in_doctor(relay, yard):
    assert "Where the relay keeps its jobs." in command("submit", "--help").stdout
    assert f"✓ relay: yard     {yard}" in command("doctor", "--backend", "relay", "--yard", yard).stdout
    broken = command("doctor", "--backend", "relay", "--yard", "gone", check=False)
    assert broken.returncode == 1
    assert "mkdir gone" in broken.stdout


def test_a_remote_job_has_a_default_timeout(relay):
    assert "timeout    1d\n" in submit("pass", dry_run=True, **relay.flags)


def test_an_unknown_backend_gets_a_suggestion(relay):
    with pytest.raises(dtrain.DTrainError, match="Did you mean relay"):
        submit("pass", backend="relai")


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


def test_a_file_that_the_code_writes_elsewhere_on_a_node_is_kept(relay, tmp_path):
    write(tmp_path / "node/read.txt", "only read")
    code = "open(os.path.expanduser('~/model.pt'), 'w').write(open(os.path.expanduser('~/read.txt')).read())"
    job = submit(code, env={"HOME": str(tmp_path / "node")}, **relay.flags).wait()
    assert job.artifacts() == ["_home/model.pt"]
