"""What a node runs first, on any cloud: it fetches the bundle from mounted staging, and starts the agent.

It becomes part of each backend's `start.py`, which runs before any of our code is there: standard library
only, Python 3.9 and up.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .encryption import decrypt

SECRETS_KEY, SECRET_REFERENCE = "DTRAIN_KEY", "DTRAIN_REFERENCE_OF_"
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
    setup: Sequence[str] = (),
) -> int:
    """Returns the exit status. `job` is the job's folder in staging, and `bundle` one that the image has.

    `place` finds, among the launch file's nodes, this one's number and node 0's HOST:PORT. `mounted` turns
    the origin of some data into a path here. `every` is the seconds between two writes of events.
    `more` are further arguments for the agent, and `setup` commands to run before those of --setup.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # process 1 would otherwise ignore it
    with tempfile.TemporaryDirectory(prefix="dtrain-") as folder, removing_secrets_on_fault(job):
        scratch, shared = Path(folder), job.parent.parent
        try:
            launch = json.loads((job / "launch.json").read_bytes())
            node, leader = place(launch["nodes"]) if len(launch["nodes"]) > 1 else (0, "")
            if (earlier := _earlier_status(job, node)) != 0 and _needs_new_attempt(job, launch, node):
                sys.exit(
                    f"{FAULT}the platform restarted node {node}. That takes a new attempt: see --retries."
                )
            if earlier is not None or (secrets := _read_secrets(job)) is None:
                return 1 if earlier is None else earlier
            uses = json.loads((shared / "uses" / job.name).read_bytes())
            blobs = {name: shared / key for name, key in uses["blobs"].items()}
            bundle = bundle or _fetch_bundle(job, blobs, scratch / "bundle")
            for path, source in launch["data"].items():
                uploaded = uses["data"].get(source["origin"])
                source["origin"] = str(shared / uploaded) if uploaded else mounted(source["origin"])
                _check_source(path, source)
            env = {**environment(), **secrets}
            launch["setup"] = [*setup, *launch["setup"]]
            (scratch / "launch.json").write_text(json.dumps(launch))
        except OSError as error:
            sys.exit(f"{FAULT}a node could not use staging: {error}")
        places = ["--launch", scratch / "launch.json", "--out", scratch / "out", "--folder", scratch / "node"]
        mirror = ["--mirror", job / "out", "--every", every, "--echo", *more]
        peers = ["--node", node, *(["--leader", leader] if leader else [])]
        status = _run_agent([sys.executable, bundle / "lib", "agent", *places, *mirror, *peers], env)
        cancelled = os.path.exists(job / "out" / "stop")
        if cancelled or _earlier_status(job, node) is not None or _needs_new_attempt(job, launch, node):
            _remove_secrets(job)  # else the platform may start this node again
    if status and cancelled:
        time.sleep(_WAIT_FOR_CANCEL)  # so that the platform's console says "cancelled", and not "failed"
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def removing_secrets_on_fault(job: Path) -> Iterator[None]:
    """Removes the job's secrets from staging if the block fails, since that ends the job."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, SystemExit) or isinstance(error.code, str):  # so not at a SIGTERM
            _remove_secrets(job)
        raise


def variables(read_secret: Callable[[str], str] | None = None) -> dict[str, str]:
    """Returns this process's, with the secrets that the platform's own store has."""
    env = {}
    for name, value in os.environ.items():
        if name.startswith(SECRET_REFERENCE) and read_secret:
            env[name[len(SECRET_REFERENCE) :]] = read_secret(value)
        elif name not in (*_MISLEADING, SECRETS_KEY):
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


def _secrets_file(job: Path) -> Path:
    return job.parent.parent / "secrets" / job.name


def _read_secrets(job: Path) -> dict[str, str] | None:
    """Returns None if they are gone. That is no `FAULT`, which would hide the one that ended the job."""
    try:
        values = decrypt(_secrets_file(job).read_bytes(), os.environ.get(SECRETS_KEY, ""))
    except FileNotFoundError:
        print("The job has ended already, and its secrets are gone from staging.", file=sys.stderr)
        return None
    except ValueError:
        sys.exit(f"{FAULT}the job's {SECRETS_KEY} does not fit its secrets in staging. Submit it again.")
    return {name: os.fsdecode(value.encode(errors="surrogateescape")) for name, value in values.items()}


def _remove_secrets(job: Path) -> None:
    with contextlib.suppress(OSError):  # another node has, or the follower will
        _secrets_file(job).unlink()


def _check_source(path: str, source: dict[str, Any]) -> None:
    """Ends the node if it has no data there. The submit may not have been allowed to look."""
    origin = source["origin"]
    if source["copied"]:
        if os.path.isdir(origin) and not any(files for _, _, files in os.walk(origin)):
            sys.exit(f"{FAULT}there is nothing at {origin} for {path}. Check --data.")
    elif not os.path.exists(origin):
        advice = "Check --mount, and that the account that the job runs as may use it."
        if not source.get("is_output"):
            sys.exit(f"{FAULT}there is nothing at {origin} for {path}. {advice}")
        try:
            make_shared_folder(origin)
        except OSError as error:
            sys.exit(f"{FAULT}no folder can be made at {origin} for {path}: {error.strerror}. {advice}")


def _earlier_status(job: Path, node: int) -> int | None:
    """Returns how the node's agent has ended for good, if it has."""
    with contextlib.suppress(OSError, ValueError):
        return int((job / "out" / "ended" / str(node)).read_bytes())
    return None


def _needs_new_attempt(job: Path, launch: dict[str, Any], node: int) -> bool:
    """Tells whether the node has run, and may not again. Not every platform can be told not to restart it.

    Only a lone node without --retries may begin anew: others have lost their peers, or a later checkpoint.
    """
    may_begin_anew = len(launch["nodes"]) == 1 and not launch.get("retries")
    return not may_begin_anew and any((job / "out" / "streams").glob(f"{launch['attempt']}-{node}-*"))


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
