"""--backend local --image. Buildah is real; Docker and Podman are scripts that record what they are asked."""

import json
import os
import sys

import psutil
import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.errors import Refused
from tests.support.jobs import (
    command,
    failure_of,
    kill_follower,
    processes_of,
    status,
    submit,
    until,
    write,
)
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.usefixtures("project")

RECORDING_ENGINE = f"""
    #!{sys.executable}
    import json, os, sys
    with open(os.environ["ENGINE_LOG"], "a") as log:
        print(json.dumps(sys.argv[1:]), file=log)
    if sys.argv[1] == "inspect":
        print("sha256:abc")
    if sys.argv[1] == "run":
        os.execve(sys.executable, [sys.executable, sys.argv[-1]], {{}})
"""


def assert_nothing_is_left(job, buildah):
    until(lambda: not processes_of(job))
    assert buildah("containers", "--quiet") == ""


def finished_job(code, *words):
    """Submits from a shell, since variables set in the submitting process travel with a job."""
    job = dtrain.get_job(command("submit", write("train.py", code), "--detach", *words).stdout.strip())
    job.wait()
    return job


def running_job(image):
    job = submit("print('up'); time.sleep(600)", image=image)
    until(lambda: "up" in job.logs().split() or job.state == "failed")
    assert not job.error
    return job


@pytest.mark.slow
def test_nodes_run_in_the_image_with_data_and_secrets(python_base, buildah, monkeypatch, store):
    monkeypatch.setenv("HUB_TOKEN", "swordfish $(true)")
    monkeypatch.setenv("OF_THE_HOST", "1")
    write("my corpus/text", "words")
    code = """
        import os, sys, jupyter_dtrain as dtrain
        assert open("/base" + ".txt").read() == "base" and "OF_THE_HOST" not in os.environ
        assert len(os.environ["HUB_TOKEN"]) == 17
        open(f"{dtrain.rank()}.out", "w").write(open("data/text").read() + sys.argv[1])
    """
    flags = ["--image", python_base, "--nodes", "2", "--secret", "HUB_TOKEN", "--data", "data=my corpus"]
    job = finished_job(code, *flags, "--", " '$(x)")
    assert sorted(job.artifacts()) == ["0.out", "1.out"]
    written = store.folder(job.id).artifacts / "1.out"
    assert (written.read_text(), written.stat().st_uid) == ("words '$(x)", os.getuid())
    assert_nothing_is_left(job, buildah)  # first, so that no file goes while the store is read
    assert not any(b"swordfish" in path.read_bytes() for path in store.home.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_dockerfile_and_the_kernels_packages_are_built_once(python_base, tmp_path, monkeypatch):
    build_wheel(tmp_path / "project" / "wheels", "psutil", psutil.__version__)
    write("Dockerfile", f"FROM {python_base}\nCOPY wheels /wheels\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels")
    code, flags = (
        "import psutil; print('has', psutil.VERSION)",
        ["--dockerfile", "Dockerfile"],
    )
    logs = [finished_job(code, *flags).logs() for _ in range(2)]
    assert all(f"has {psutil.__version__}" in log for log in logs)
    assert [("COPY wheels" in log, "Building the job's" in log) for log in logs] == [
        (True, True),
        (False, False),
    ]


@pytest.mark.slow
def test_a_cancel_after_the_follower_was_killed_leaves_nothing(python_base, buildah):
    job = running_job(python_base)
    kill_follower(job.id)
    job.cancel()
    until(lambda: job.state == "cancelled")
    assert_nothing_is_left(job, buildah)


@pytest.mark.slow
def test_a_killed_container_runner_leaves_nothing(python_base, buildah):
    job = running_job(python_base)
    [runner] = [
        each
        for each in psutil.process_iter(["cmdline"])
        if all(word in " ".join(each.info["cmdline"] or ()) for word in (job.id, "local.container_runner"))
    ]
    runner.kill()
    assert "node 0 was lost" in failure_of(job)
    assert_nothing_is_left(job, buildah)


@pytest.mark.slow
def test_a_cancel_ends_a_build(python_base, buildah, monkeypatch):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "60")  # or the follower may kill the engine while it clears up
    write("Dockerfile", f"FROM {python_base}\nRUN echo in'side' && python3 -c 'import time; time.sleep(600)'")
    job = submit("pass", dockerfile="Dockerfile")
    until(lambda: "inside" in job.logs() or job.state == "failed")
    job.cancel()
    until(lambda: job.state == "cancelled")
    assert_nothing_is_left(job, buildah)


def test_an_image_that_is_missing_or_has_no_python_fails_the_job(base, buildah):
    assert f"could not pull {base}x" in failure_of(submit("pass", image=f"{base}x"))
    job = submit("pass", image=base)
    assert "An image needs python3" in failure_of(job)
    assert_nothing_is_left(job, buildah)


def test_without_an_engine_the_job_runs_outside_and_says_so(no_engine):
    job = submit("print('ran')", image="registry.invalid/a", nodes=2)
    job.wait()
    [warning] = status(job)["warnings"]
    assert "runs outside its container" in warning and "podman says `out of order`" in warning
    assert job.logs().count("] ran") == 2


@pytest.mark.parametrize(
    ("engine", "own"),
    [
        ("docker", {"--gpus=all", f"--user={os.getuid()}:{os.getgid()}"}),
        ("podman", {"--device=nvidia.com/gpu=all", "--user=0:0"}),
    ],
)
def test_what_docker_and_podman_are_asked(engine, own, install_program, monkeypatch, tmp_path, store):
    install_program(engine, RECORDING_ENGINE)
    install_program("nvidia-smi", "#!/bin/sh\necho 'GPU 0: Any'")
    for name, value in {
        "DTRAIN_ENGINE": engine,
        "ENGINE_LOG": tmp_path / "log",
        "HUB_TOKEN": "hidden",
    }.items():
        monkeypatch.setenv(name, str(value))
    job = submit("assert len(os.environ['HUB_TOKEN']) == 6", image="mine:dev", secret="HUB_TOKEN")
    job.wait()
    log = (tmp_path / "log").read_text()
    *_, run, removal = map(json.loads, log.splitlines())
    folder, name = store.folder(job.id).path, f"dtrain-{job.id}-0"
    assert {*own, "--network=host", f"--name={name}", f"--volume={folder}:{folder}", "abc"} <= set(run)
    assert removal == ["rm", "--force", name] and "hidden" not in log


def test_doctor_names_the_engine_or_what_is_wrong_with_each(buildah, request):
    assert "--image runs under buildah" in command("doctor").stdout
    request.getfixturevalue("no_engine")
    assert "--image is ignored: docker says `out of order`" in command("doctor").stdout


def test_mistakes_are_refused_before_launch():
    write("a:b/text", "")
    with pytest.raises(Refused, match=r"(?s)--image Python.*absent: there is no.*has a colon"):
        submit("pass", image="Python", dockerfile="absent", data="data=a:b")
