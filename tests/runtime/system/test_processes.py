"""Tests that no process of a job outlives it, and that a process's death is reported with its cause."""

import os
import signal

import psutil
import pytest

from jupyter_dtrain.runtime.diagnostics.failures import FailureDescriber
from jupyter_dtrain.runtime.system.log_masking import Masker
from tests.support.jobs import Gate, agent_pid, failure_of, processes_of, status, submit, until

pytestmark = pytest.mark.usefixtures("project")

STUBBORN = """
import signal, subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
children = [
    subprocess.Popen(["sleep", "600"]),
    subprocess.Popen(["sleep", "600"], start_new_session=True),
    subprocess.Popen(["sleep", "600"], env={}),
]
orphan = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
print(" ".join(map(str, ["pids", os.getpid(), *(child.pid for child in children), orphan.strip()])))
"""


def started(job):
    until(lambda: job.logs().count("pids") == 2)
    lines = (line.partition("pids")[2] for line in job.logs().splitlines())
    return [psutil.Process(int(pid)) for line in lines for pid in line.split()]


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("ending", ["success", "cancel", "failure", "timeout", "agent 0", "agent 1"])
def test_no_process_is_left(ending, project):
    gate = Gate(project)
    rest = {"success": "", "failure": "1 / dtrain.rank(); time.sleep(600)"}.get(ending, "time.sleep(600)")
    job = submit(f"{STUBBORN}\n{gate.code}\n{rest}", nodes=2, timeout=15 if ending == "timeout" else None)
    processes = started(job)
    assert len(alive(processes)) == 10
    gate.open()
    if ending == "cancel":
        job.cancel()
    elif ending == "success":
        job.wait()
    elif ending.startswith("agent"):
        os.kill(agent_pid(job, int(ending[-1])), signal.SIGKILL)
        assert failure_of(job).startswith(f"node {ending[-1]} was lost: its agent was killed by SIGKILL")
    else:
        failure_of(job)
    until(lambda: not alive(processes) and not processes_of(job), timeout=20)


def test_the_files_of_a_killed_agent_are_kept():
    job = submit("open('checkpoint', 'w').close(); print('saved'); time.sleep(600)")
    until(job.logs)
    os.kill(agent_pid(job), signal.SIGKILL)
    failure_of(job)
    assert job.artifacts() == ["checkpoint"]


def test_a_silent_peer_is_noticed(monkeypatch):
    monkeypatch.setenv("DTRAIN_HEARTBEAT_LIMIT", "2s")
    job = submit("print('up'); time.sleep(600)", nodes=2)
    until(lambda: job.logs().count("up") == 2)
    os.kill(agent_pid(job, 1), signal.SIGSTOP)
    assert failure_of(job).startswith("node 1 was lost: its agent was silent for 2 s")
    until(lambda: not processes_of(job))


def test_a_cancelled_rank_has_time_to_save(monkeypatch):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "60")
    job = submit(
        """
        import signal
        def save(*_):
            (dtrain.checkpoint_dir() / "last").write_text("state")
            sys.exit(1)
        signal.signal(signal.SIGTERM, save)
        print("up")
        time.sleep(600)
        """
    )
    until(job.logs)
    job.cancel()
    assert (job.state, job.artifacts()) == ("cancelled", ["checkpoints/last"])


@pytest.mark.parametrize(
    ("code", "summary"),
    [
        (
            "import ctypes; ctypes.string_at(0)",
            "rank 0 was killed by SIGSEGV (Segmentation fault) in train.py, line 2",
        ),
        ("os.kill(os.getpid(), 9)", "rank 0 was killed by SIGKILL"),
        ("os._exit(3)", "rank 0 exited with code 3"),
        ("sys.exit('no data')", "rank 0 failed in train.py, line 2: SystemExit: no data"),
        ("bytearray(1 << 60)", "rank 0 failed in train.py, line 2: MemoryError"),
    ],
)
def test_deaths_are_named(code, summary):
    assert failure_of(submit(code)).startswith(summary)


def test_a_crash_on_exit_does_not_cost_a_finished_job_its_results():
    job = submit("import atexit; atexit.register(os.abort); answer = 42", pull="answer")
    assert job.result("answer") == 42
    assert status(job)["warnings"] == ["Rank 0 finished, and then crashed on exit (SIGABRT)."]


def test_a_crash_is_located_in_a_folder_whose_name_faulthandler_escapes(tmp_path):
    (tmp_path / "manifest.json").write_text('{"labels": {}, "cwd": "."}')
    dump = f'Current thread 0x1:\n  File "{tmp_path}/jos\\xe9/train.py", line 3 in f\n'
    death = FailureDescriber(tmp_path, tmp_path / "josé", Masker([])).death(0, -signal.SIGSEGV, dump, False)
    assert death["summary"].endswith(" in train.py, line 3")


def test_a_kill_that_the_system_counts_as_out_of_memory_is_named_so(store):
    bundle = store.folder(submit("sys.exit(0)").wait().id).paths.bundle
    death = FailureDescriber(bundle, bundle, Masker([])).death(3, -signal.SIGKILL, "", out_of_memory=True)
    assert death["summary"] == "rank 3 ran out of memory and was killed by the system (SIGKILL)"
    assert "smaller batch" in death["hint"]
