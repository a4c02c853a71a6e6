"""Starts each Ray worker of an attached job in the job's folder and environment, creating them if needed.

Other nodes run this file as text, so it may import only the standard library of Python 3.9, and Ray.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import select
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

NAMESPACE = b"dtrain"
PREFIX_VARIABLE = "DTRAIN_RAY_PREFIX"  # holds the prefix of the job's keys in the GCS
READY = "ready.json"  # in the job's folder on a node: how to start a worker, or why none can be
_SILENCE = 120  # seconds without a heartbeat, after which the controller counts as dead


def connect(address: str) -> Any:
    from ray._raylet import GcsClient

    return GcsClient(address=address)


def start_worker(prefix: str, name: str, source: str, command: list[str]) -> None:
    address = next(word.partition("=")[2] for word in command if word.startswith("--gcs-address="))
    ready = ensure_set_up(prefix, name, source, address)
    if "error" in ready:
        sys.exit(f"jupyter-dtrain: {ready['error']}")
    own = _set_for_this_worker()
    env = {**os.environ, **{key: value for key, value in ready["env"].items() if key not in own}}
    env["PATH"] = os.pathsep.join([os.path.dirname(ready["python"]), os.environ.get("PATH", os.defpath)])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *ready["path"]]))
    if "working_dir_files" not in os.getcwd():  # unless the task's runtime_env chose a folder
        os.chdir(ready["cwd"])
    os.execve(ready["python"], [ready["python"], *command], env)


def ensure_set_up(prefix: str, name: str, source: str, address: str) -> dict[str, Any]:
    """Sets the job up on this machine unless that is done, and returns the contents of `READY`.

    The job's folder has the same path as on the driver's machine, so that absolute paths work too.
    """
    folder = Path(os.environ.get("DTRAIN_SCRATCH") or tempfile.gettempdir(), name)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if folder.lstat().st_uid != os.getuid():
        return {"error": f"{folder} belongs to another user"}
    with open(folder / "setup.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / READY).exists():
            (folder / "draft.py").write_text(source, encoding="utf-8")
            (folder / "draft.py").replace(folder / "worker.py")
            # The watchdog holds the lock too, and outlives a worker that Ray gives up on.
            command = [sys.executable, str(folder / "worker.py"), prefix, address, str(lock.fileno())]
            if not _start_watchdog(command, folder, lock.fileno()):
                return {"error": f"the job's files could not be fetched\n{_log_tail(folder)}"}
            fcntl.flock(lock, fcntl.LOCK_UN)
    return dict(json.loads((folder / READY).read_bytes()))


def _start_watchdog(command: list[str], folder: Path, lock: int) -> bool:
    """Starts the watchdog. Returns True once it has written `READY`, or False if it dies first."""
    gone, alive = os.pipe()
    with open(folder / "log", "wb") as log, open(gone, "rb") as pipe:
        with open(alive, "wb"):
            subprocess.run(command, stdout=log, stderr=log, pass_fds=[lock, alive], start_new_session=True)
        while not ((folder / READY).exists() or select.select([pipe], [], [], 0.05)[0]):
            pass
    return (folder / READY).exists()


def write_ready(folder: Path, ready: dict[str, Any]) -> None:
    (folder / "ready").write_text(json.dumps(ready))
    (folder / "ready").replace(folder / READY)


def _set_for_this_worker() -> set[str]:
    """Returns the variables that a runtime_env set for this worker. They override the job's."""
    try:
        raylets = set(Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0"))
    except OSError:
        return set()
    return {name for name, value in os.environ.items() if os.fsencode(f"{name}={value}") not in raylets}


def _log_tail(folder: Path) -> str:
    log = folder / "log"
    return log.read_text(errors="replace")[-2000:].strip() if log.exists() else "The job is over."


def _watchdog(folder: Path, prefix: str, address: str, lock: int) -> None:
    """Sets this machine up for the job, and removes its folder once the controller's heartbeat stops."""
    client = connect(address)

    def get(name: object) -> Any:
        return client.internal_kv_get(f"{prefix}/{name}".encode(), NAMESPACE, 60)

    with open(folder / "job.tar", "wb") as file:
        file.writelines(itertools.takewhile(bool, map(get, itertools.count())))
    if variables := get("variables"):
        with tarfile.open(folder / "job.tar") as archive:
            archive.extraction_filter = lambda member, path: member  # trusted: we run its code anyway
            archive.extractall(folder, [each for each in archive if "bundle/lib/" in each.name])
        code = "from jupyter_dtrain.runtime.cluster.ray.attached.node_setup import set_up_node; set_up_node()"
        command, env = [sys.executable, "-c", code, str(folder)], {**os.environ, **json.loads(variables)}
        with subprocess.Popen(command, cwd=folder / "bundle/lib", env=env, stdin=subprocess.PIPE) as setup:
            beat, changed_at = None, time.monotonic()
            with contextlib.suppress(Exception):  # the cluster itself may be going down
                while (now := get("beat")) and time.monotonic() - changed_at < _SILENCE:
                    beat, changed_at = now, changed_at if now == beat else time.monotonic()
                    if (folder / READY).exists():
                        fcntl.flock(lock, fcntl.LOCK_UN)
                    elif setup.poll() is not None and not (folder / READY).exists():
                        write_ready(folder, {"error": f"the job could not be set up\n{_log_tail(folder)}"})
                    time.sleep(0.5)
                client.internal_kv_del(prefix.encode(), True, NAMESPACE, 60)
            setup.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__" and not os.fork():  # detach, since an exiting Ray worker kills its children
    _watchdog(Path(__file__).parent, sys.argv[1], sys.argv[2], int(sys.argv[3]))
