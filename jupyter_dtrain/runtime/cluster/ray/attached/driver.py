"""Makes a job's one rank a driver of an existing Ray cluster, whose workers get the rank's environment."""

from __future__ import annotations

import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from ....frameworks.engines.ray_driver import adopt_cluster
from ....protocol.launch import Launch
from ....system.import_hooks import when_imported
from . import worker_bootstrap
from .node_setup import set_up_other_nodes, worker_settings
from .worker_bootstrap import PREFIX_VARIABLE

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # any `ray.init()` merges this into its runtime_env
_QUIET, _LONGEST_DRAIN = 1.0, 30  # seconds

# Ray runs this in place of a worker's Python. Keep it short, since every task's description includes it.
_BOOT = """\
import os, sys, tempfile
_, prefix, name, *command = sys.argv
sys.path.pop(0)
try:
    source = open(os.path.join(os.environ.get("DTRAIN_SCRATCH") or tempfile.gettempdir(), name, "worker.py"))
    assert os.fstat(source.fileno()).st_uid == os.getuid()
    source = source.read()
except OSError:
    source = ""
if not source:
    from ray._raylet import GcsClient
    address = next(word[14:] for word in command if word.startswith("--gcs-address="))
    source = GcsClient(address=address).internal_kv_get(f"{prefix}/worker.py".encode(), b"dtrain")
    source = source.decode() if source else os.execv(sys.executable, [sys.executable, *command])
exec(source, module := {"__name__": "worker"})
module["start_worker"](prefix, name, source, command)
"""


def initialise(bundle: Path) -> None:
    folder, prefix, python = bundle.parent, os.environ.pop(PREFIX_VARIABLE), os.environ["DTRAIN_RAY_PYTHON"]
    launch = Launch.read(folder / "launch.json")
    (folder / "worker.py").write_bytes(Path(worker_bootstrap.__file__).read_bytes())
    worker_bootstrap.write_ready(folder, worker_settings(folder, launch, sys.executable, os.environ))
    # Ray waits only a minute for a worker to start, so slow setup is done in advance on the current nodes.
    if launch.setup or launch.data or sys.executable != python:
        set_up_other_nodes(python, bundle, prefix)

    nodes_python = f'"$(command -v {shlex.quote(python)} || command -v python)"'
    executable = f"{nodes_python} -c {shlex.join([_BOOT, prefix, folder.name])}"
    config = {**json.loads(os.environ[_JOB_CONFIG]), "runtime_env": {"py_executable": executable}}
    os.environ.update({_JOB_CONFIG: json.dumps(config), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"})
    adopt_cluster()
    when_imported("ray", lambda ray: _drain_before_disconnecting(ray._private.worker))


def _drain_before_disconnecting(worker: Any) -> None:
    """Makes Ray wait for what tasks print, which arrives a little after their results."""
    disconnect, last_output = worker.disconnect, [0.0]

    def drain(*args: Any, **kwargs: Any) -> Any:
        last_output[0] = started = time.monotonic()
        while worker.global_worker.connected and time.monotonic() < min(
            last_output[0] + _QUIET, started + _LONGEST_DRAIN
        ):
            time.sleep(0.05)
        return disconnect(*args, **kwargs)

    def on_output(lines: object) -> None:
        last_output[0] = time.monotonic()

    worker.global_worker_stdstream_dispatcher.add_handler("dtrain", on_output)
    worker.disconnect = drain
