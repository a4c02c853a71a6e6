"""What the follower and the verbs do for any backend, shown on one that comes from another package."""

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
    job = submit("print(len(os.environ['HUB_TOKEN']))", secret="HUB_TOKEN", **relay.flags)
    kill_follower(job.id)
    monkeypatch.delenv("HUB_TOKEN")
    (yard / "unreachable").unlink()
    with pytest.raises(dtrain.DTrainError, match="needs HUB_TOKEN to go on"):
        job.wait()
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    assert dtrain.get_job(job.id).wait().logs(0) == "14\n"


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
    assert "timeout    1d 0h" in submit("pass", dry_run=True, **relay.flags)


def test_an_unknown_backend_gets_a_suggestion(relay):
    with pytest.raises(dtrain.DTrainError, match="Did you mean relay"):
        submit("pass", backend="relai")
