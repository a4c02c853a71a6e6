"""Small tools for tests that run real jobs."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.protocol.events import EventReader
from jupyter_dtrain.store.store import JobStore

COMMAND = [sys.executable, "-m", "jupyter_dtrain"]
DEFAULT_TIMEOUT = 120  # seconds


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text).lstrip("\n"))
    return Path(path)


def submit(code, *arguments, **flags):
    """Submits the code as a script, after a first line that imports `os`, `sys`, `time` and `dtrain`."""
    imports = "import os, sys, time, jupyter_dtrain as dtrain\n"
    return dtrain.submit(write("train.py", imports + textwrap.dedent(code).lstrip("\n")), *arguments, **flags)


def failure_of(job):
    with pytest.raises(dtrain.JobFailed):
        job.wait()
    assert job.state == "failed"
    return job.error


def command(*words, check=True, **options):
    done = subprocess.run(
        [*COMMAND, *words], capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def status(job):
    return json.loads(command("status", job.id, "--json").stdout)


def until(condition, timeout=None):
    """Waits until the condition returns something true, and returns that."""
    deadline = time.monotonic() + (timeout or DEFAULT_TIMEOUT)
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Gate:
    """Holds a job at `gate.code` until the test opens it, so that no test depends on timing."""

    def __init__(self, folder):
        self._path = folder.parent / f"gate-{os.urandom(4).hex()}"
        self.code = (
            f"while not __import__('os').path.exists({str(self._path)!r}): __import__('time').sleep(0.02)"
        )

    def open(self):
        self._path.touch()


def events(job, kind):
    return [
        event for event in EventReader(JobStore().folder(job.id).paths.out).read() if event["kind"] == kind
    ]


def agent_pid(job, node=0):
    return until(
        lambda: [each["pid"] for each in events(job, "node") if each["node"] == node and "pid" in each]
    )[0]


def follower_pid(job_id):
    heartbeat = JobStore().folder(job_id).heartbeat
    until(heartbeat.exists)
    return json.loads(heartbeat.read_text())["pid"]


def kill_follower(job_id):
    os.kill(follower_pid(job_id), signal.SIGKILL)
    until(lambda: not JobStore().folder(job_id).follower_lock().held())


def processes_of(job):
    """Returns the command lines of the processes that have the job's id in their environment or arguments."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if job.id in " ".join([*process.cmdline(), *process.environ().values()]):
                found.append(process.cmdline())
    return found


def require(program, install):
    return shutil.which(program) or pytest.skip(f"{program} is missing. Install it with: {install}")


def require_model(name):
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"{name} is not in the cache. Fetch it with: make model")
