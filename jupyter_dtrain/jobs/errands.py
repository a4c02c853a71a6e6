"""Backend calls outside a job's life, such as `delete` and `doctor`, made in a short-lived process.

SDKs are slow to import and change process-wide state, so they stay out of the kernel.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import backends
from ..errors import DTrainError, Refused
from .folder import JobFolder

_BOOT = "import sys; sys.path.append(sys.argv[1]); from jupyter_dtrain.jobs.errands import main; main()"


def for_job(folder: JobFolder, method: str, *arguments: Any) -> Any:
    record = folder.record
    return call(record.backend_class, record.options, method, folder.site, record.request, *arguments)


def call(backend_class: str, options: Mapping[str, Any], method: str, *arguments: Any) -> Any:
    if not backends.load(backend_class).remote:
        return _perform(backend_class, options, method, arguments)
    command = [sys.executable, "-P", "-c", _BOOT, str(Path(__file__).parents[2])]
    done = subprocess.run(
        command, input=pickle.dumps((backend_class, options, method, arguments)), capture_output=True
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        raise DTrainError(f"The backend could not {method}: {''.join(said[-1:])}")
    answer = pickle.loads(done.stdout)
    if isinstance(answer, DTrainError):
        raise answer
    return answer


def _perform(backend_class: str, options: Mapping[str, Any], method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(backends.create(backend_class, options), method)(*arguments)


def main() -> None:
    with open(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # SDKs print
        try:
            answer = _perform(*pickle.load(sys.stdin.buffer))
        except DTrainError as error:  # as a plain one, or the caller would import the SDK in order to load it
            answer = (Refused if isinstance(error, Refused) else DTrainError)(str(error))
        pickle.dump(answer, reply)
