"""Starts each Ray worker of a hosted job in that job's folder and environment, making them first if need be.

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

NAMESPACE, OFFER_VARIABLE = b"dtrain", "DTRAIN_RAY_OFFER"
READY = "ready.json"  # in a station's folder: how to start a worker, or why none can be
_SILENCE = 120  # seconds after which the steward is taken for dead


def connect(address: str) -> Any:
    from ray._raylet import GcsClient

    return GcsClient(address=address)


def start_worker(offer: str, name: str, source: str, command: list[str]) -> None:
    address = next(word.partition("=")[2] for word in command if word.startswith("--gcs-address="))
    ready = outfit(offer, name, source, address)
    if "error" in ready:
        sys.exit(f"jupyter-dtrain: {ready['error']}")
    own = _set_for_this_worker()
    env = {**os.environ, **{key: value for key, value in ready["env"].items() if key not in own}}
    env["PATH"] = os.pathsep.join([os.path.dirname(ready["python"]), os.environ.get("PATH", os.defpath)])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *ready["path"]]))
    if "working_dir_files" not in os.getcwd():  # which the task's own runtime_env has chosen
        os.chdir(ready["cwd"])
    os.execve(ready["python"], [ready["python"], *command], env)


def outfit(offer: str, name: str, source: str, address: str) -> dict[str, Any]:
    """Once for each machine. Its folder has the path that the driver's has, so absolute paths hold too."""
    folder = Path(os.environ.get("DTRAIN_SCRATCH") or tempfile.gettempdir(), name)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if folder.lstat().st_uid != os.getuid():
        return {"error": f"{folder} belongs to another user"}
    with open(folder / "outfitting", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / READY).exists():
            (folder / "draft.py").write_text(source, encoding="utf-8")
            (folder / "draft.py").replace(folder / "worker.py")
            # It holds the lock too, and outlives a worker that Ray gives up on.
            command = [sys.executable, str(folder / "worker.py"), offer, address, str(lock.fileno())]
            if not _start_keeper(command, folder, lock.fileno()):
                return {"error": f"the job's files could not be fetched\n{_last_words(folder)}"}
            fcntl.flock(lock, fcntl.LOCK_UN)
    return dict(json.loads((folder / READY).read_bytes()))


def _start_keeper(command: list[str], folder: Path, lock: int) -> bool:
    """Whether it has lived to announce anything."""
    gone, alive = os.pipe()
    with open(folder / "log", "wb") as log, open(gone, "rb") as pulse:
        with open(alive, "wb"):
            subprocess.run(command, stdout=log, stderr=log, pass_fds=[lock, alive], start_new_session=True)
        while not ((folder / READY).exists() or select.select([pulse], [], [], 0.05)[0]):
            pass
    return (folder / READY).exists()


def announce(folder: Path, ready: dict[str, Any]) -> None:
    (folder / "ready").write_text(json.dumps(ready))
    (folder / "ready").replace(folder / READY)


def _set_for_this_worker() -> set[str]:
    """The variables that a runtime_env has given it, beyond its raylet's. They outrank the job's."""
    try:
        raylets = set(Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0"))
    except OSError:
        return set()
    return {name for name, value in os.environ.items() if os.fsencode(f"{name}={value}") not in raylets}


def _last_words(folder: Path) -> str:
    log = folder / "log"
    return log.read_text(errors="replace")[-2000:].strip() if log.exists() else "The job is over."


def _keep(folder: Path, offer: str, address: str, lock: int) -> None:
    """Outfits this machine, and clears it when the job is over."""
    client = connect(address)

    def get(name: object) -> Any:
        return client.internal_kv_get(f"{offer}/{name}".encode(), NAMESPACE, 60)

    with open(folder / "job.tar", "wb") as file:
        file.writelines(itertools.takewhile(bool, map(get, itertools.count())))
    if variables := get("variables"):
        with tarfile.open(folder / "job.tar") as archive:
            archive.extraction_filter = lambda member, path: member  # it holds the code that is about to run
            archive.extractall(folder, [each for each in archive if "bundle/lib/" in each.name])
        code = "from jupyter_dtrain.runtime.cluster.ray.attached.node_setup import outfit_here; outfit_here()"
        command, env = [sys.executable, "-c", code, str(folder)], {**os.environ, **json.loads(variables)}
        with subprocess.Popen(
            command, cwd=folder / "bundle/lib", env=env, stdin=subprocess.PIPE
        ) as outfitter:
            beat, heard = None, time.monotonic()
            with contextlib.suppress(Exception):  # the cluster itself may be going down
                while (now := get("beat")) and time.monotonic() - heard < _SILENCE:
                    beat, heard = now, heard if now == beat else time.monotonic()
                    if (folder / READY).exists():
                        fcntl.flock(lock, fcntl.LOCK_UN)
                    elif outfitter.poll() is not None and not (folder / READY).exists():
                        announce(folder, {"error": f"the job could not be set up\n{_last_words(folder)}"})
                    time.sleep(0.5)
                client.internal_kv_del(offer.encode(), True, NAMESPACE, 60)
            outfitter.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__" and not os.fork():  # as an orphan, since a Ray worker kills its children as it ends
    _keep(Path(__file__).parent, sys.argv[1], sys.argv[2], int(sys.argv[3]))
