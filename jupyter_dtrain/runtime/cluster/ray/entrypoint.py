"""Starts each of our Ray jobs. This file runs as a script, in the working folder that the follower sent.

Ray stops a job by signalling every descendant of its entrypoint. So the controller runs as an orphan, where
its child processes are spared, and this process only passes the signal on and the exit code back.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import threading
import traceback

_CRASHED = 70  # not 1, which means that the job failed but its output is safe


def main() -> int:
    raylet = _raylet_command()
    # Where a machine runs several clusters, Ray gives a job the address of any one of them.
    if address := re.search(r"--gcs-address=([^\s\0]+)", raylet):
        os.environ["RAY_ADDRESS"] = address[1]
    # The `python` on a node's PATH need not be the one that has Ray.
    named = re.search(r"--python_worker_command=(\S*python[\d.]*) ", raylet)
    python = named[1] if named and os.path.exists(named[1]) else sys.executable
    if python != sys.executable and not os.environ.get("DTRAIN_RAY_PYTHON"):
        os.execve(python, [python, *sys.argv], {**os.environ, "DTRAIN_RAY_PYTHON": python})
    os.environ["DTRAIN_RAY_PYTHON"] = python
    if sys.argv[1:] == ["cleanup"]:
        os.execv(python, [python, "cleanup.py"])

    (stop_reader, stop_writer), (code_reader, code_writer) = os.pipe(), os.pipe()
    signal.signal(signal.SIGTERM, lambda *_: os.write(stop_writer, b"s"))
    signal.signal(signal.SIGINT, lambda *_: os.write(stop_writer, b"s"))
    if child := os.fork():
        os.close(code_writer)
        os.waitpid(child, 0)
        return next(iter(os.read(code_reader, 1)), _CRASHED)
    if not os.fork():
        os.close(stop_writer)
        os.write(code_writer, bytes([_run_controller(stop_reader)]))
    os._exit(0)


def _run_controller(stop_reader: int) -> int:
    stop = threading.Event()

    def listen() -> None:
        while os.read(stop_reader, 1):
            stop.set()
        os._exit(1)  # Ray has killed the entrypoint. The watchdogs clean their machines.

    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    threading.Thread(target=listen, daemon=True).start()
    try:
        sys.path[0] = os.path.abspath("lib")
        from jupyter_dtrain.runtime.cluster.ray import controller

        return controller.main(stop)
    except BaseException:
        traceback.print_exc()
        return _CRASHED


def _raylet_command() -> str:
    """Returns the command line of the raylet that this process descends from, or "" without /proc."""
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process > 1:
            with open(f"/proc/{process}/cmdline", "rb") as file:
                if "--python_worker_command=" in (command := os.fsdecode(file.read())):
                    return command
            with open(f"/proc/{process}/stat", "rb") as file:
                process = int(file.read().rpartition(b")")[2].split()[1])
    return ""


if __name__ == "__main__":
    sys.exit(main())
