"""--retries and --resume, with real jobs."""

import contextlib
import shutil
import signal

import psutil
import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.store import attempts
from tests.support.jobs import (
    Gate,
    command,
    failure_of,
    kill_follower,
    processes_of,
    status,
    submit,
    until,
    write,
)
from tests.support.notebooks import EXAMPLES, papermill

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def counted(tmp_path):
    """Returns code that sets `run` to how often this rank has started."""
    return (
        f"starts = open({str(tmp_path)!r} + f'/starts-{{dtrain.rank()}}', 'ab', 0); "
        "starts.write(b'.'); run = starts.tell()\n"
    )


def test_a_lost_node_and_a_killed_rank_each_start_a_new_attempt(store, project, counted):
    gate = Gate(project)
    job = submit(
        counted
        + f"""
print(f"run {{run}}", end="", flush=True)
open(f"file-{{run}}", "w").close()
for step in range(3 * run - 3, 3 * run + 1):
    dtrain.log(step=step, loss=run)
if dtrain.rank() == 1:
    while len(os.listdir({str(project)!r})) <= run: time.sleep(0.02)
    if run < 3: os.kill(os.getppid() if run == 1 else os.getpid(), 9)
if run < 3: time.sleep(600)
{gate.code}
""",
        nodes=2,
        retries=2,
        timeout="1h",
        pull="run",
    )
    folder, seen = store.folder(job.id), []

    def has_logged(run):
        seen.append(folder.snapshot())
        rows = [row for row in job.metrics() if row["attempt"] == run]
        return len(rows) == 8 and job.logs().count(f"run {run}") == 2

    for run in (1, 2, 3):
        until(lambda run=run: has_logged(run))
        write(f"go-{run}", "")
        if run == 2:
            kill_follower(job.id)
    gate.open()

    assert job.result("run") == 3
    assert not any(snapshot.failure or snapshot.state.finished for snapshot in seen)
    snapshot = folder.snapshot()
    lost, killed = (attempt.cause for attempt in snapshot.attempts)
    assert lost.startswith("node 1 was lost") and killed.startswith("rank 1 was killed by SIGKILL")
    assert job.logs(0) == (
        f"run 1\n── attempt 2 of 3: {lost} ──\nrun 2\n── attempt 3 of 3: {killed} ──\nrun 3"
    )
    assert [line.text[:12] for line in snapshot.tail] == [
        *("run 1", "run 1", "── attempt 2", "run 2", "run 2", "── attempt 3", "run 3", "run 3")
    ]
    [curve] = snapshot.curves
    assert curve.restarts == (3, 6)
    assert curve.points == tuple(enumerate([1, 1, 1, 2, 2, 2, 3, 3, 3, 3]))
    assert job.artifacts() == ["attempt-1/file-1", "attempt-2/file-2", "file-3"]
    first, second, third = (attempt.launch.timeout for attempt in attempts.begun(folder))
    assert first == 3600 > second > third
    assert seen[-1].timeout == 3600 and 0 < seen[-1].deadline - seen[-1].as_of < third + 3
    until(lambda: not processes_of(job))
    job.delete()
    assert store.ids() == []


@pytest.mark.parametrize(
    ("code", "flags"),
    [
        ("raise ConnectionError('Connection refused')", {}),
        ("sys.exit(3)", {}),
        ("os.kill(os.getpid(), 11)", {}),
        ("time.sleep(600)", {"timeout": "0.5s"}),
        ("pass", {"setup": "false"}),
    ],
    ids=["exception", "exit", "segfault", "timeout", "setup"],
)
def test_a_jobs_own_failure_is_not_retried(store, code, flags):
    job = submit(code, retries=1, **flags)
    assert "--retries" not in failure_of(job)
    assert len(attempts.begun(store.folder(job.id))) == 1


def test_the_error_tells_of_retries_that_were_lacking_or_used_up():
    preempted = "os.kill(os.getppid(), 15); time.sleep(600)"
    without, used_up = submit(preempted), submit(preempted, retries=1)
    assert "With --retries N" in failure_of(without)
    assert "stopped from outside" in failure_of(used_up)
    assert "the last of the 2 attempts" in used_up.error


def test_a_later_attempt_waits_for_its_secret_and_can_be_cancelled(store, project, monkeypatch):
    gate = Gate(project)
    monkeypatch.setenv("HUB_TOKEN", "hunter2hunter2")
    job = submit(f"print('up')\n{gate.code}\nos.kill(os.getpid(), 9)", retries=3, secret="HUB_TOKEN")
    until(job.logs)
    monkeypatch.delenv("HUB_TOKEN")
    kill_follower(job.id)
    gate.open()
    until(lambda: status(job)["activity"] == "needs HUB_TOKEN")
    assert (job.state, job.error) == ("running", None)
    job.cancel()
    assert (job.state, job.error, job.logs().count("up\n")) == ("cancelled", None, 1)


def test_a_follower_that_dies_on_the_way_to_an_attempt_launches_it_once(store, counted, tmp_path):
    job = submit(counted + "if run < 3: os.kill(os.getpid(), 9)", retries=2)
    folder = store.folder(job.id)
    for moment in ("outcome.json", "attempts/1", "attempts/1/nodes", "attempts/1/outcome.json", "attempts/2"):
        until(lambda moment=moment: job.state and (folder.path / moment).exists())
        for process in psutil.process_iter(["cmdline"]):
            if str(folder.path) in (process.info["cmdline"] or ()):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
    job.wait()
    assert (tmp_path / "starts-0").read_text() == "..."
    assert job.logs().count("── attempt") == 2


def test_a_job_resumes_from_an_earlier_one_and_hands_that_on_to_its_attempts(project, counted):
    gate = Gate(project)
    saver = submit(f"(dtrain.checkpoint_dir() / 'step').write_text('7')\n{gate.code}", name="saver")
    with pytest.raises(Refused, match="has not ended"):
        submit("pass", resume=saver)
    gate.open()
    saver.wait()

    script = write("show.py", "pass")
    shown = command("submit", script, "--resume", "saver", "--dry-run").stdout
    assert f"of job {saver.id}: 1 file, 1 B" in shown
    code = "print('found ' + (dtrain.checkpoint_dir() / 'step').read_text())\n"
    job = submit(counted + code + "if run == 1: os.kill(os.getpid(), 9)", resume=saver, retries=1)
    saver.delete()
    assert job.wait().logs().count("found 7") == 2
    assert "resumes from 1 file, 1 B" in job.logs()
    assert submit(code, resume=job, nodes=2).wait().logs().count("found 7") == 2

    with pytest.raises(Refused, match="left no complete checkpoint"):
        submit("pass", resume=submit("pass").wait())
    with pytest.raises(Refused, match="--resume nobody: No job has"):
        submit("pass", resume="nobody")


@pytest.mark.slow
def test_a_killed_dask_worker_starts_a_new_attempt(store, counted):
    code = """
from distributed import Client
[worker] = Client().run(os.getpid).values()
if run == 1: os.kill(worker, 9); time.sleep(600)
"""
    job = submit(counted + code, procs=1, retries=1, pull="run")
    assert job.result("run") == 2
    [attempt] = store.folder(job.id).snapshot().attempts
    assert "its Dask worker 0 was killed by SIGKILL" in attempt.cause
    until(lambda: not processes_of(job))


@pytest.mark.slow
@pytest.mark.example
def test_the_example_loses_a_node_and_ends_with_the_same_weights():
    shutil.copy(EXAMPLES / "09-lost-node.ipynb", "in.ipynb")
    code, outputs = papermill()
    assert code == 0, outputs
    assert "Same weights as an undisturbed run: True" in "".join(each.get("text", "") for each in outputs)
    job = dtrain.get_job("unlucky")
    assert "node 1 was lost" in job.logs()
    assert min(row["step"] for row in job.metrics() if row["attempt"] == 2) > 1
