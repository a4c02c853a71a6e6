"""Records in a job's folder that a kernel is waiting for the job's variables, or has bound them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os

from ..runtime.system.files import write_atomically
from ..snapshot import Claim
from ..typed_json import read_as
from .heartbeat import ProcessIdentity
from .job_folder import JobFolder

_FILE = "claim.json"


def this_kernel() -> str:
    return f"kernel {os.getpid()}"


def write_claim(job: JobFolder, claim: Claim) -> None:
    with contextlib.suppress(OSError):  # a failed write must not fail the cell
        saved = {"process": vars(ProcessIdentity.of(os.getpid())), "claim": vars(claim)}
        write_atomically(job.path / _FILE, json.dumps(saved))


def read_claim(job: JobFolder) -> Claim | None:
    """Returns the job's claim. If its kernel has ended, only the claim's notes remain."""
    try:
        saved = json.loads((job.path / _FILE).read_bytes())
        process, claim = ProcessIdentity(**saved["process"]), read_as(Claim, saved["claim"])
    except (OSError, ValueError, TypeError, KeyError):
        return None
    is_alive = process == ProcessIdentity.of(process.pid) and _exists(process.pid)
    return claim if is_alive else dataclasses.replace(claim, kernel="", names=())


def _exists(pid: int) -> bool:
    """Returns whether the pid is in use. Without `/proc`, an identity can't tell that its process ended."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
