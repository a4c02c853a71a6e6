"""What a node runs first, on any cloud: it fetches the bundle from mounted staging, and starts the agent.

It becomes part of each backend's `start.py`, which runs before any of our code is there: standard library
only, Python 3.9 and up.
"""

from __future__ import annotations

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SECRET_VALUE, SECRET_REFERENCE = "DTRAIN_VALUE_OF_", "DTRAIN_REFERENCE_OF_"
FAULT = "dtrain: "  # starts a line in the platform's log that explains why no agent came up

# A platform's count machines, and would mislead a library that takes them for processes.
_MISLEADING = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TF_CONFIG")
_WAIT_FOR_CANCEL = 60


def run_node(
    job: Path,
    every: str,
    place: Callable[[list[dict[str, Any]]], tuple[int, str]],
    mounted: Callable[[str], str],
    environment: Callable[[], dict[str, str]],
    bundle: Path | None = None,
    more: Sequence[str] = (),
) -> int:
    """Returns the exit status. `job` is the job's folder in staging, and `bundle` one that the image has.

    `place` finds, among the launch file's nodes, this one's number and node 0's HOST:PORT. `mounted` turns
    the origin of some data into a path here. `every` is the seconds between two writes of events.
    `more` are further arguments for the agent.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # process 1 would otherwise ignore it
    with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
        scratch, shared = Path(folder), job.parent.parent
        try:
            launch = json.loads((job / "launch.json").read_bytes())
            node, leader = place(launch["nodes"]) if len(launch["nodes"]) > 1 else (0, "")
            _refuse_restart(job, launch, node)
            uses = json.loads((shared / "uses" / job.name).read_bytes())
            blobs = {name: shared / key for name, key in uses["blobs"].items()}
            bundle = bundle or _fetch_bundle(job, blobs, scratch / "bundle")
            for source in launch["data"].values():
                uploaded = uses["data"].get(source["origin"])
                source["origin"] = str(shared / uploaded) if uploaded else mounted(source["origin"])
                if not source["copied"]:
                    _make_mounted_folder(source["origin"])
            env = {**environment(), "DTRAIN_TOKEN": (job / "token").read_text()}
            (scratch / "launch.json").write_text(json.dumps(launch))
        except OSError as error:
            sys.exit(f"{FAULT}a node could not use staging: {error}")
        places = ["--launch", scratch / "launch.json", "--out", scratch / "out", "--folder", scratch / "node"]
        mirror = ["--mirror", job / "out", "--every", every, "--echo", *more]
        peers = ["--node", node, *(["--leader", leader] if leader else [])]
        status = _run_agent([sys.executable, bundle / "lib", "agent", *places, *mirror, *peers], env)
    if status and os.path.exists(job / "out" / "stop"):
        time.sleep(_WAIT_FOR_CANCEL)  # so that the platform's console says "cancelled", and not "failed"
    return status if status >= 0 else 128 - status


def variables(read_secret: Callable[[str], str] | None = None) -> dict[str, str]:
    """This process's, with the job's secrets under their own names."""
    env = {}
    for name, value in os.environ.items():
        if name.startswith(SECRET_VALUE):
            env[name[len(SECRET_VALUE) :]] = os.fsdecode(base64.b64decode(value))
        elif name.startswith(SECRET_REFERENCE) and read_secret:
            env[name[len(SECRET_REFERENCE) :]] = read_secret(value)
        elif name not in _MISLEADING:
            env.setdefault(name, value)
    return env


def make_shared_folder(path: str, tries: int = 45) -> None:
    """Another node may get there first, and the mount may then deny for a minute that the folder exists."""
    try:
        os.makedirs(path, exist_ok=True)
    except (FileExistsError, FileNotFoundError):
        if tries == 1:
            raise
        time.sleep(2)
        make_shared_folder(path, tries - 1)


def _make_mounted_folder(path: str) -> None:
    """A store has no empty folders, so one that is mounted to be written into may not be there yet."""
    try:
        if not os.path.exists(path):
            make_shared_folder(path)
    except OSError as error:
        sys.exit(
            f"{FAULT}there is nothing at {path}, and no folder can be made there: {error.strerror}. "
            "Check --mount, and that the account that the job runs as may write there."
        )


def _refuse_restart(job: Path, launch: dict[str, Any], node: int) -> None:
    """Not every platform can be told not to. The node would begin anew, without the latest checkpoint."""
    if launch.get("retries") and any((job / "out" / "streams").glob(f"{launch['attempt']}-{node}-*")):
        sys.exit(f"{FAULT}the platform restarted node {node}. That takes a new attempt: see --retries.")


def _fetch_bundle(job: Path, blobs: dict[str, Path], bundle: Path) -> Path:
    installed = Path(__file__).parent
    if (installed / "manifest.json").exists():  # as a package
        shutil.copytree(installed, bundle, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        safely: Any = {"filter": "data"} if sys.version_info >= (3, 12) else {}
        shutil.unpack_archive(job / "bundle.tar.gz", bundle, **safely)

    def fetch(name: str, blob: Path) -> None:
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(blob, bundle / name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, blobs, blobs.values()))
    return bundle


def _run_agent(command: list[Any], env: dict[str, str]) -> int:
    agent = subprocess.Popen([str(word) for word in command], env=env)
    asked_to_end = signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
    status = agent.wait()
    signal.signal(signal.SIGTERM, asked_to_end)
    return status
