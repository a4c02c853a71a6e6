"""What a Vertex replica runs: it finds its place in the job, fetches the bundle and starts the agent.

It is sent as one file, and runs before any of our code is there: standard library only, Python 3.9 and up.
"""

from __future__ import annotations

import argparse
import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SECRET_VALUE, SECRET_REFERENCE = "DTRAIN_VALUE_OF_", "DTRAIN_REFERENCE_OF_"
FAULT = "dtrain: "  # starts a line in the platform's log that explains why no agent came up

_OUTPUT_FOLDERS = ("AIP_MODEL_DIR", "AIP_CHECKPOINT_DIR", "AIP_TENSORBOARD_LOG_DIR")
# Vertex's count machines, and would mislead a library that takes them for processes.
_MISLEADING = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TF_CONFIG")
MOUNT = "/gcs/"
_DRIVERS = "/usr/local/nvidia"
_TPU_PORT = 2222
_WAIT_FOR_CANCEL = 60
_POOLS = {  # as documented, and by TensorFlow's names, which Google's own SDK also allows for
    "primary": ("workerpool0", "chief", "master"),
    "worker": ("workerpool1", "worker"),
    "parameter-server": ("workerpool2", "ps"),
    "evaluator": ("workerpool3", "evaluator"),
}


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--job", type=Path, required=True, help="the job's folder in the mounted bucket")
    parser.add_argument("--mount", required=True, help="where buckets are mounted")
    parser.add_argument("--every", required=True, help="seconds between two writes of events")
    parser.add_argument("--bundle", type=Path, help="where the image has the bundle")
    parser.add_argument("--tpu", action="store_true")
    parser.add_argument("--secret-manager", default="https://secretmanager.googleapis.com")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # process 1 would otherwise ignore it

    with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
        scratch = Path(folder)
        try:
            launch = json.loads((given.job / "launch.json").read_bytes())
            node, leader = _place_in_slice(len(launch["nodes"])) if given.tpu else _place(launch["nodes"])
            shared = given.job.parent.parent
            uses = json.loads((shared / "uses" / given.job.name).read_bytes())
            blobs = {name: shared / key for name, key in uses["blobs"].items()}
            bundle = given.bundle or _fetch_bundle(given.job, blobs, scratch / "bundle")
            for source in launch["data"].values():
                uploaded = uses["data"].get(source["origin"])
                source["origin"] = (
                    str(shared / uploaded) if uploaded else _mounted(source["origin"], given.mount)
                )
            env = _environment(given)
            (scratch / "launch.json").write_text(json.dumps(launch))
        except OSError as error:
            sys.exit(f"{FAULT}a node could not use staging: {error}")
        places = ["--launch", scratch / "launch.json", "--out", scratch / "out", "--folder", scratch / "node"]
        mirror = ["--mirror", given.job / "out", "--every", given.every, "--echo"]
        peers = ["--node", node, *(["--leader", leader] if len(launch["nodes"]) > 1 else [])]
        status = _run([sys.executable, bundle / "lib", "agent", *places, *mirror, *peers], env)
    if status and os.path.exists(given.job / "out" / "stop"):
        time.sleep(_WAIT_FOR_CANCEL)  # so that Vertex's console says "cancelled", and not "failed"
    return status if status >= 0 else 128 - status


def _place(nodes: list[dict[str, Any]]) -> tuple[int, str]:
    """Nodes are numbered through the pools in order. Reducers are in the third, but are not nodes of ours."""
    spec = json.loads(os.environ.get("CLUSTER_SPEC") or "{}")
    if len(nodes) == 1:
        return 0, ""
    first = [spec["task"]["type"] in _POOLS[node["role"]] for node in nodes].index(True)
    primary = next(name for name in _POOLS["primary"] if name in spec["cluster"])
    return first + spec["task"]["index"], spec["cluster"][primary][0]


def _place_in_slice(hosts: int) -> tuple[int, str]:
    if hosts == 1:
        return 0, ""
    number = os.environ.get("TPU_WORKER_ID") or _metadata("instance/attributes/agent-worker-number")
    names = os.environ.get("TPU_WORKER_HOSTNAMES") or _metadata(
        "instance/attributes/worker-network-endpoints"
    )
    return int(number), f"{names.split(',')[0].rpartition(':')[2]}:{_TPU_PORT}"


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


def _mounted(place: str, mount: str) -> str:
    return re.sub(f"^(gs://|{MOUNT})", lambda _: os.path.join(mount, ""), place)


def _environment(given: argparse.Namespace) -> dict[str, str]:
    env = {"DTRAIN_TOKEN": (given.job / "token").read_text()}
    for name, value in os.environ.items():
        if name.startswith(SECRET_VALUE):
            env[name[len(SECRET_VALUE) :]] = os.fsdecode(base64.b64decode(value))
        elif name.startswith(SECRET_REFERENCE):
            env[name[len(SECRET_REFERENCE) :]] = _read_secret(given.secret_manager, value)
        elif name in _OUTPUT_FOLDERS:  # torch.save does not understand gs://
            env[name] = _mounted(value, given.mount)
            _make_shared_folder(env[name])
        elif name not in _MISLEADING:
            env.setdefault(name, value)
    if os.path.isdir(_DRIVERS):  # an image that was not made for GPUs does not look there
        for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib64")):
            env[name] = os.pathsep.join(filter(None, [env.get(name), f"{_DRIVERS}/{folder}"]))
    return env


def _make_shared_folder(path: str, tries: int = 45) -> None:
    """Another node may get there first, and the mount may then deny for a minute that the folder exists."""
    try:
        os.makedirs(path, exist_ok=True)
    except (FileExistsError, FileNotFoundError):
        if tries == 1:
            raise
        time.sleep(2)
        _make_shared_folder(path, tries - 1)


def _read_secret(service: str, version: str) -> str:
    version = version.replace("projects/-/", f"projects/{os.environ.get('CLOUD_ML_PROJECT_ID')}/")
    try:
        token = json.loads(_metadata("instance/service-accounts/default/token"))["access_token"]
        reply = _get(f"{service}/v1/{version}:access", {"Authorization": f"Bearer {token}"})
    except OSError as error:
        sys.exit(
            f"{FAULT}the secret {version} could not be read: {error}. Check its name, and that the job's "
            "--service-account has roles/secretmanager.secretAccessor."
        )
    return os.fsdecode(base64.b64decode(json.loads(reply)["payload"]["data"]))


def _metadata(path: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    return _get(f"http://{host}/computeMetadata/v1/{path}", {"Metadata-Flavor": "Google"})


def _get(url: str, headers: dict[str, str], tries: int = 5) -> str:
    direct = [urllib.request.ProxyHandler({})] if url.startswith("http:") else []
    try:
        with urllib.request.build_opener(*direct).open(
            urllib.request.Request(url, None, headers), timeout=30
        ) as reply:
            return str(reply.read().decode())
    except OSError as error:
        if tries == 1 or (isinstance(error, urllib.error.HTTPError) and error.code < 429):
            raise
    time.sleep(2)
    return _get(url, headers, tries - 1)


def _run(command: list[Any], env: dict[str, str]) -> int:
    agent = subprocess.Popen([str(word) for word in command], env=env)
    asked_to_end = signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
    status = agent.wait()
    signal.signal(signal.SIGTERM, asked_to_end)
    return status


if __name__ == "__main__":
    sys.exit(main())
