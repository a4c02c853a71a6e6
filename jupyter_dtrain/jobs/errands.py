"""Backend calls outside a job's life, such as `delete` and `doctor`, made in a short-lived process.

SDKs are slow to import and change process-wide state, so they stay out of the kernel.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import backends
from ..backends import Check
from ..errors import DTrainError
from .folder import JobFolder

_BOOT = "import sys; sys.path.append(sys.argv[1]); from jupyter_dtrain.jobs.errands import main; main()"


def delete(folder: JobFolder) -> None:
    record = folder.record
    _run("delete", record.backend_class, record.options, str(folder.path))


def diagnose(backend_class: str, options: Mapping[str, Any]) -> list[Check]:
    return [Check(**check) for check in _run("diagnose", backend_class, options)]


def _run(errand: str, backend_class: str, options: Mapping[str, Any], path: str = "") -> Any:
    if not backends.load(backend_class).uses_sdk:
        return _perform(errand, backend_class, options, path)
    order = [errand, backend_class, dict(options), path]
    command = [sys.executable, "-P", "-c", _BOOT, str(Path(__file__).parents[2])]
    done = subprocess.run(command, input=json.dumps(order), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise DTrainError(f"The backend could not {errand}: {''.join(done.stderr.strip().splitlines()[-1:])}")
    return json.loads(done.stdout)


def _perform(errand: str, backend_class: str, options: Mapping[str, Any], path: str) -> Any:
    backend = backends.create(backend_class, options)
    if errand == "diagnose":
        return [vars(check) for check in backend.diagnose()]
    folder = JobFolder(Path(path))
    return backend.delete(folder.site, folder.record.request)


def main() -> None:
    with open(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # SDKs print
        json.dump(_perform(*json.load(sys.stdin)), reply)
