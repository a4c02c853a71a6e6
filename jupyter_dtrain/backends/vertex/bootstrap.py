"""Extends the bootstrap for Vertex. It runs on the nodes, with only Python 3.9's standard library."""

from __future__ import annotations

import argparse
import base64
import ctypes.util
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from ..batch.bootstrap import Bootstrap, NodeFault, make_shared_folder

MOUNT = "/gcs/"
SECRET_REFERENCE = "DTRAIN_REFERENCE_OF_"  # the prefix of variables that name a secret in Secret Manager

_OUTPUT_FOLDERS = ("AIP_MODEL_DIR", "AIP_CHECKPOINT_DIR", "AIP_TENSORBOARD_LOG_DIR")
_LIBTPU = "/lib/libtpu.so"  # TensorFlow looks nowhere else
_LIBTPU_SOURCE = "https://storage.googleapis.com/cloud-tpu-tpuvm-artifacts/libtpu/1.9.0/libtpu.so"
_PLUGIN = "google-reduction-server"
# TLS authenticates the source. Its signing key would come from the same host, and so prove no more.
_PLUGIN_SOURCE = "deb [trusted=yes] https://packages.cloud.google.com/apt google-fast-socket main\n"
_DRIVERS = "/usr/local/nvidia"
_TPU_PORT = 2222
_POOLS = {  # the documented names, and TensorFlow's, which Google's own SDK also accepts
    "primary": ("workerpool0", "chief", "master"),
    "worker": ("workerpool1", "worker"),
    "parameter-server": ("workerpool2", "ps"),
    "evaluator": ("workerpool3", "evaluator"),
}


class VertexBootstrap(Bootstrap):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--mount", required=True, help="where buckets are mounted")
        parser.add_argument("--tpu", action="store_true")
        parser.add_argument("--libtpu", action="store_true", help="fetch the one for TensorFlow 2.15")
        parser.add_argument("--pjrt", action="store_true", help="have TensorFlow load that as a plug-in")
        parser.add_argument("--reduction-server", action="store_true", help="install its plug-in for NCCL")
        parser.add_argument("--nccl-script", type=Path, help="sets NCCL's variables for RDMA")
        parser.add_argument("--secret-manager", default="https://secretmanager.googleapis.com")

    def locate(self, nodes: list[dict[str, Any]]) -> tuple[int, str]:
        return _locate_in_slice() if self.args.tpu else _locate_in_pools(nodes)

    def mounted(self, origin: str) -> str:
        return re.sub(f"^(gs://|{MOUNT})", lambda _: os.path.join(self.args.mount, ""), origin)

    def environment(self) -> dict[str, str]:
        _prepare_hardware(self.args)  # first, since it sets variables
        env = super().environment()
        for name in [name for name in env if name.startswith(SECRET_REFERENCE)]:
            env[name.removeprefix(SECRET_REFERENCE)] = _read_secret(self.args.secret_manager, env.pop(name))
        for name in env.keys() & _OUTPUT_FOLDERS:  # torch.save does not understand gs://
            env[name] = self.mounted(env[name])
            make_shared_folder(env[name])
        if os.path.isdir(_DRIVERS):  # an image that was not made for GPUs lacks the drivers' paths
            for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib64")):
                env[name] = os.pathsep.join(filter(None, [env.get(name), f"{_DRIVERS}/{folder}"]))
        return env


def _prepare_hardware(args: argparse.Namespace) -> None:
    if args.libtpu:
        _fetch_libtpu()
    if args.pjrt:
        os.environ.update(NEXT_PLUGGABLE_DEVICE_USE_C_API="true", TF_PLUGGABLE_DEVICE_LIBRARY_PATH=_LIBTPU)
    if args.reduction_server:
        _install_plugin()
    if args.nccl_script and args.nccl_script.exists():
        _source_nccl_script(args.nccl_script)


def _fetch_libtpu() -> None:
    try:
        with urllib.request.urlopen(_LIBTPU_SOURCE, timeout=60) as reply, open(_LIBTPU, "wb") as file:
            shutil.copyfileobj(reply, file)
    except OSError as error:
        raise NodeFault(
            f"TensorFlow's libtpu could not be fetched: {error}. "
            "Give an --image that has TensorFlow's build for TPUs, and its libtpu."
        ) from None


def _install_plugin() -> None:
    """Installs the plug-in that makes NCCL use the reducers, which would otherwise be billed and idle."""
    if shutil.which("dpkg-query"):
        status = subprocess.run(["dpkg-query", "-W", "-f=${Status}", _PLUGIN], capture_output=True).stdout
        if status.endswith(b" installed"):
            return
    elif ctypes.util.find_library("nccl-net"):
        return
    with tempfile.TemporaryDirectory() as folder:
        (sources := Path(folder, "google.list")).write_text(_PLUGIN_SOURCE)
        settings = [f"Dir::Etc::SourceList={sources}", "APT::Get::List-Cleanup=0", "Acquire::Retries=3"]
        apt = ["apt-get", "-q", "-y", *(word for each in settings for word in ("-o", each))]
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        try:
            subprocess.run([*apt, "update"], env=env)  # another of the image's sources may be broken
            # The last "-" removes Fast Socket, since NCCL loads only one plug-in.
            install = [*apt, "install", _PLUGIN, "google-fast-socket-"]
            failure: object = subprocess.run(install, env=env).returncode
        except OSError as error:
            failure = error.strerror
    if failure:
        raise NodeFault(
            f"{_PLUGIN} could not be installed (apt-get: {failure}). That takes root and a way to "
            "Google's apt repository. Give an --image that has the package, or leave out the reducers."
        )


def _source_nccl_script(script: Path) -> None:
    """Copies the script's variables into this process's environment. --env still overrides them."""
    command = [shutil.which("bash") or "sh", "-c", '. "$0" >&2; env -0', str(script)]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        raise NodeFault(f"{script} failed with code {done.returncode}. Vertex's console has what it printed.")
    for line in filter(None, done.stdout.split(b"\0")):
        name, _, value = line.partition(b"=")
        os.environb[name] = value
    libraries = [os.environ.get("LD_LIBRARY_PATH"), str(script.parent.parent / "lib64")]  # NCCL's plug-ins
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))


def _locate_in_pools(nodes: list[dict[str, Any]]) -> tuple[int, str]:
    """Returns this node's index, counted across pools, and node 0's address. Reducers are not counted."""
    spec = json.loads(os.environ.get("CLUSTER_SPEC") or "{}")
    first = [spec["task"]["type"] in _POOLS[node["role"]] for node in nodes].index(True)
    primary = next(name for name in _POOLS["primary"] if name in spec["cluster"])
    return first + spec["task"]["index"], spec["cluster"][primary][0]


def _locate_in_slice() -> tuple[int, str]:
    number = os.environ.get("TPU_WORKER_ID") or _metadata("instance/attributes/agent-worker-number")
    names = os.environ.get("TPU_WORKER_HOSTNAMES") or _metadata(
        "instance/attributes/worker-network-endpoints"
    )
    return int(number), f"{names.split(',')[0].rpartition(':')[2]}:{_TPU_PORT}"


def _read_secret(service: str, version: str) -> str:
    version = version.replace("projects/-/", f"projects/{os.environ.get('CLOUD_ML_PROJECT_ID')}/")
    try:
        token = json.loads(_metadata("instance/service-accounts/default/token"))["access_token"]
        reply = _get(f"{service}/v1/{version}:access", {"Authorization": f"Bearer {token}"})
    except OSError as error:
        raise NodeFault(
            f"the secret {version} could not be read: {error}. Check its name, and that the job's "
            "--service-account has roles/secretmanager.secretAccessor."
        ) from None
    return os.fsdecode(base64.b64decode(json.loads(reply)["payload"]["data"]))


def _metadata(path: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    return _get(f"http://{host}/computeMetadata/v1/{path}", {"Metadata-Flavor": "Google"})


def _get(url: str, headers: dict[str, str], tries: int = 5) -> str:
    direct = [urllib.request.ProxyHandler({})] if url.startswith("http:") else []
    request = urllib.request.Request(url, None, headers)
    try:
        with urllib.request.build_opener(*direct).open(request, timeout=30) as reply:
            return str(reply.read().decode())
    except OSError as error:
        if tries == 1 or (isinstance(error, urllib.error.HTTPError) and error.code < 429):
            raise
    time.sleep(2)
    return _get(url, headers, tries - 1)
