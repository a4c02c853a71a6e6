import json
import os
import pty
import signal
import subprocess

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.views.cli import main
from jupyter_dtrain.views.parsing.grammar import VERBS
from tests.support.jobs import COMMAND, Gate, command, processes_of, submit, until, write

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(words) != 0
        return capsys.readouterr().err

    return run


def test_submit_waits_and_prints_the_log():
    write("train.py", "import sys; sys.stdout.write(f'{sys.argv[1:]}\\n')")  # one write, so never torn
    done = command("submit", "train.py", "--procs", "2", "--", "--lr", "0.1")
    assert sorted(done.stdout.splitlines()) == [f"[rank {rank}] ['--lr', '0.1']" for rank in (0, 1)]
    assert "succeeded" in done.stderr.lower()


def test_submit_a_module():
    write("trainer/__init__.py", "")
    write("trainer/task.py", "from . import model\nprint(__name__, model.WIDTH)")
    write("trainer/model.py", "WIDTH = 8")
    assert command("submit", "-m", "trainer.task").stdout == "[rank 0] __main__ 8\n"


def test_a_failed_job_fails_the_command_with_one_traceback():
    done = command("submit", write("train.py", "1 / 0"), "--procs", "2", check=False)
    assert done.returncode == 1
    assert (done.stdout + done.stderr).count("Traceback") == 1
    assert "jupyter_dtrain" not in done.stderr


def test_a_detached_job_from_start_to_delete(project):
    gate = Gate(project)
    write(
        "train.py",
        rf"""
        import os, sys
        print("loss=0.5")
        {gate.code}
        sys.stdout.write("end " + os.environ["RANK"] + "\n")
        open("w.bin", "w")
        """,
    )
    job_id = command("submit", "train.py", "--procs", "2", "--detach", "--name", "mine").stdout.strip()
    following = subprocess.Popen(
        [*COMMAND, "logs", "mine", "--rank", "1", "-f"], stdout=subprocess.PIPE, text=True
    )
    assert following.stdout.readline() == "loss=0.5\n"
    until(lambda: dtrain.get_job(job_id).state == "running")
    assert "has not ended" in command("delete", job_id, check=False).stderr
    assert "still running" in command("wait", "--timeout", "0.1s", check=False).stderr
    gate.open()
    assert following.communicate()[0] == "end 1\n"

    [listed] = json.loads(command("list", "--json").stdout)
    assert (listed["id"], listed["name"], listed["state"]) == (job_id, "mine", "succeeded")
    assert listed["metrics"] == {"loss": 0.5}
    assert command("list").stdout.splitlines()[1].split()[:4] == [job_id, "mine", "succeeded", "local"]
    assert "end 1" in command("status", job_id[:3]).stdout
    assert "[rank 0] end 0" in command("attach").stdout
    command("download", "--to", "got")
    assert os.listdir("got") == ["w.bin"]
    command("delete", "last")
    assert command("list", "--json").stdout == "[]\n"


def test_cancel():
    job = submit("time.sleep(600)")
    assert command("cancel", job.id).stdout == f"Job {job.id} is cancelled.\n"
    assert "had already ended" in command("cancel", job.id).stdout


def test_cancel_asks_every_job_before_it_waits_for_any(monkeypatch):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "10m")
    stubborn = submit(
        "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up'); time.sleep(600)"
    )
    other = submit("time.sleep(600)")
    until(lambda: stubborn.logs() and stubborn.state == "running")
    with subprocess.Popen([*COMMAND, "cancel", stubborn.id, other.id]) as cancelling:
        until(lambda: other.state == "cancelled")
        assert stubborn.state == "running"
        cancelling.kill()


def test_delete_older_than_spares_recent_and_running_jobs():
    ended, running = submit("pass").wait(), submit("time.sleep(600)")
    command("delete", "--older-than", "30d")
    assert "minutes or months" in command("delete", "--older-than", "0M", check=False).stderr
    assert dtrain.list_jobs() == [running, ended]
    command("delete", "--older-than", "0s")
    assert dtrain.list_jobs() == [running]

    submit("pass").wait()
    said = command("delete", "train").stdout
    assert f"Left 1 older job named train. To delete it too: dtrain delete {running.id}" in said


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_headless_wait_that_is_ended_cancels_its_job(ending):
    write("train.py", "import time; print('up'); time.sleep(600)")
    waiting = subprocess.Popen(
        [*COMMAND, "submit", "train.py"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    waiting.stdout.readline()
    waiting.send_signal(ending)
    waiting.communicate()
    job = dtrain.get_job()
    until(lambda: job.state == "cancelled" and not processes_of(job))


def test_in_a_terminal_an_interrupt_leaves_the_job_running():
    write("train.py", "import time; print('under way'); time.sleep(600)")
    ours, theirs = pty.openpty()
    waiting = subprocess.Popen([*COMMAND, "submit", "train.py"], stdin=theirs, stdout=theirs, stderr=theirs)
    screen = b""
    while b"under way" not in screen:
        screen += os.read(ours, 1 << 16)
    waiting.send_signal(signal.SIGINT)
    while b"goes on" not in screen:
        screen += os.read(ours, 1 << 16)
    assert waiting.wait() == 130
    assert dtrain.get_job().state == "running"
    os.close(ours)
    os.close(theirs)


def test_a_dry_run_launches_and_writes_nothing(store):
    script = write("train.py", "import torch")
    printed = command("submit", script, "--nodes", "2", "--timeout", "24h", "--dry-run").stdout
    assert "timeout    1d\n" in printed
    assert "framework  torch (inferred)" in printed
    assert "2 nodes × 1 proc" in printed
    assert '"commands"' in printed
    assert not store.home.exists()


def test_all_bad_flags_are_reported_together(refusal):
    said = refusal("submit", "trian.py", "--nodse", "2", "--procs", "two", "--timeout", "soon")
    assert "4 things need fixing" in said
    assert "--nodse is not a flag of submit. Did you mean --nodes?" in said
    assert "--procs two: expected a whole number" in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["sumbit"], "Did you mean submit?"),
        (["submit"], "There is nothing to run"),
        (["submit", "a.py", "--", "x"], "a.py: no such file"),
        (["submit", "a.py", "b"], "arguments go after --"),
        (["submit", "-m", "a", "--wait", "--detach"], "opposites"),
        (["cancel"], "Say which job to cancel"),
        (["delete"], "Say which job to delete"),
        (["delete", "--older-than", "old"], "expected a duration"),
        (["delete", "--older-than", "30"], "with its unit, such as 30d"),
        (["submit", "a.py", "—procs", "2"], "Did you mean --procs?"),
        (["submit", "a.py", "--lr", "0.1"], "own arguments go after --"),
        (["status"], "No job has been submitted from this folder"),
        (["status", "../x"], "No job has the id or name"),
        (["list", "extra"], "no use for `extra`"),
        (["pull"], "%dtrain pull"),
    ],
)
def test_mistakes(refusal, words, said):
    assert said in refusal(*words)


@pytest.mark.parametrize("verb", VERBS)
def test_help_names_every_flag(verb, capsys):
    assert main([verb, "--help"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"Usage: dtrain {verb}")
    assert all(f"--{name}" in printed for name in VERBS[verb].flags)


def test_doctor():
    assert "✓ job store" in command("doctor").stdout
    write("dtrain.toml", "[defaults]\nnodse = 2")
    broken = command("doctor", check=False)
    assert broken.returncode == 1
    assert "Did you mean nodes?" in broken.stdout


@pytest.mark.parametrize("words", [["submit", "a.py"], ["submit", "-m", "a"], ["doctor"]])
def test_a_deleted_working_folder(project, capsys, words):
    project.rmdir()
    assert main(words) != 0
    assert "The working folder has been deleted" in "".join(capsys.readouterr())


def test_output_to_a_full_disk():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "list"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode != 0
    assert done.stderr.startswith("dtrain: [Errno 28] No space left on device")
