"""A function that is called in a process of its own."""

import signal
import textwrap
from pathlib import Path

import psutil
import pytest

from jupyter_dtrain.client import helper_process
from jupyter_dtrain.client.helper_process import HelperProcess
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.storage import StorageError
from tests.support.jobs import until

MODULE = """
import os, subprocess, time
from jupyter_dtrain.client.helper_process import serve
from jupyter_dtrain.errors import DTrainError, Refused
print("[noise] from an import", end="", flush=True)
def work(progress):
{}
def main():
    serve(work)
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    def call(body, **options):
        (tmp_path / "served.py").write_text(MODULE.format(textwrap.indent(body, "    ")))
        with HelperProcess("served") as helper:
            return helper.call(on_crash="Crashed: {}", **options)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.chdir(tmp_path)
    return call


def interrupt(*values):
    raise KeyboardInterrupt


def test_progress_and_the_result_arrive_whatever_else_is_printed(call):
    seen = []
    result = call("print('[\"x'); progress(1, 2); return {'a': 1}", progress=lambda *each: seen.append(each))
    assert (result, seen) == ({"a": 1}, [(1, 2)])


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("raise Refused('no')", Refused, "no"),
        ("raise DTrainError('down')", StorageError, "down"),
        ("raise KeyError('{}')", StorageError, "Crashed: KeyError: '{}'"),
        ("os.kill(os.getpid(), 9)", StorageError, "Crashed: it was killed"),
    ],
)
def test_errors_and_crashes_are_raised_in_the_caller(call, body, kind, message):
    with pytest.raises(kind) as raised:
        call(body, error_type=StorageError)
    assert str(raised.value) == message


def test_an_interrupted_helper_cleans_up_and_its_children_end(call):
    body = """
child = subprocess.Popen(["sleep", "600"])
try:
    progress()
    time.sleep(600)
finally:
    with open("cleaned", "w") as file:
        file.write(str(child.pid))
    child.wait()
"""
    with pytest.raises(KeyboardInterrupt):
        call(body, progress=interrupt)
    until(lambda: not psutil.pid_exists(int(Path("cleaned").read_text())))


def test_a_helper_that_hangs_after_an_interrupt_is_killed_and_reaped(tmp_path, monkeypatch):
    monkeypatch.setattr(helper_process, "_SECONDS_TO_CLEAN_UP", 0)
    python = tmp_path / "python"
    python.write_text("""#!/bin/sh\necho '["progress", [0, 1]]'; exec sleep 600\n""")
    python.chmod(0o700)
    with pytest.raises(KeyboardInterrupt), HelperProcess("any", str(python)) as helper:
        helper.call(on_crash="", progress=interrupt)
    assert helper._process.returncode == -signal.SIGKILL
